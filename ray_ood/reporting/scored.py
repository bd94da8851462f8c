"""The rows behind a winner's headline, from its stored logits. They are large, so none is kept."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_ood.config.sections import DecisionSettings
from ray_ood.data.arrays import entity_codes, from_arrow
from ray_ood.data.labels import Labels
from ray_ood.data.manifest import WEIGHT
from ray_ood.evaluation.anonymity import shareable_names
from ray_ood.evaluation.intervals import Hits
from ray_ood.evaluation.selection import rule_of_study
from ray_ood.evaluation.support import Support
from ray_ood.io.storage import Folder
from ray_ood.models.decision import Decision
from ray_ood.models.description import DESCRIPTION, FORMAT
from ray_ood.runs.records import LOGITS, TRAIN_LOGITS
from ray_ood.search.decision import fit_decision


def _codes(table: pa.Table, name: str) -> np.ndarray:
    return np.asarray(table[name].fill_null(-1).to_numpy(), np.int64)


def _weight(table: pa.Table) -> np.ndarray | None:
    return np.asarray(table[WEIGHT].to_numpy()) if WEIGHT in table.column_names else None


def attribute_support(folder: Folder) -> Support:
    """How many test rows of each class have an attribute."""
    table = folder.read_table(LOGITS, ["split", "saved", "label", "attribute"])
    rows = table.filter(pc.field("saved") & (pc.field("split") == "test"))
    label = _codes(rows, "label")
    return Support(np.bincount(label), np.bincount(label, _codes(rows, "attribute") >= 0))


class Scored:
    """`cell` is what the headline is the worst of, and `rows` are the saved model's."""

    def __init__(self, model: Folder, folder: Folder, entry: Mapping[str, Any], cell: str) -> None:
        self.entry, self.cell = entry, cell
        self.classes: list[str] = model.read_json(DESCRIPTION, FORMAT)["classes"]
        self.table, self.splits = folder.read_table(LOGITS), ["test"]
        if cell == "environment":
            cells = entry["all_environments"]["environments"]
            self.splits = list(dict.fromkeys(cell["split"] for cell in cells))
            if "train" in self.splits:
                self.table = pa.concat_tables([folder.read_table(TRAIN_LOGITS), self.table])
        self.scored = pc.field("split").isin(self.splits)
        self.rows = self.table.filter(self.scored & pc.field("saved"))
        self.saved_seed: int = self.rows["seed"][0].as_py()
        self.label, self.attribute = _codes(self.rows, "label"), _codes(self.rows, "attribute")

    def groups(self) -> list[np.ndarray]:
        """The places of each cell's rows, in the order in which the winner's metrics list them."""
        if self.cell == "identity group":
            marks = self.rows["identity"]
            has = from_arrow(marks, (len(marks[0]),))
            members = ((self.label == k) & mark for k in range(len(self.classes)) for mark in has.T)
            return [np.flatnonzero(member) for member in members if member.any()]
        if self.cell == "environment":
            outer = pc.index_in(self.rows["split"], pa.array(self.splits)).to_numpy()
            inner = _codes(self.rows, "environment")
            # A split without environments counts as one.
            inner = np.where(np.isin(outer, outer[inner >= 0]), inner, 0)
        else:
            outer = self.label
            inner = self.attribute if self.cell == "group" else 0 * outer
        known = np.flatnonzero(inner >= 0)
        code = (outer * (inner.max() + 1) + inner)[known]
        order = np.argsort(code, kind="stable")
        return np.split(known[order], np.flatnonzero(np.diff(code[order])) + 1)

    def labels(self, attributes: Sequence[str]) -> dict[str, Labels]:
        """The labels of each scored split. An attribute with few rows in them has no name."""
        rows = self.table.filter(pc.field("saved"))
        split, label, codes = (
            rows["split"].to_numpy(),
            _codes(rows, "label"),
            _codes(rows, "attribute"),
        )
        names = shareable_names(
            attributes, np.bincount(codes[codes >= 0], minlength=len(attributes))
        )
        labels = {}
        for name in dict.fromkeys(split.tolist()):
            own = codes[split == name]
            attribute = own if names and own.max() >= 0 else None
            labels[name] = Labels(label[split == name], attribute, None, self.classes, names)
        return labels

    def logits(self, seed: int) -> np.ndarray:
        own = self.table.select(["seed", "split", "logits"])
        own = own.filter(self.scored & (pc.field("seed") == seed))
        return from_arrow(own["logits"], (len(self.classes),))

    def decision(self, seed: int) -> Decision:
        """As it was fitted on validation."""
        stored = self.entry.get("decision") or {}
        asked = DecisionSettings.parse(stored.get("asked") or {}, "decision")
        rows = self.table.filter((pc.field("seed") == seed) & (pc.field("split") == "validation"))
        attribute = _codes(rows, "attribute")
        names = [str(code) for code in range(attribute.max() + 1)]
        labels = Labels(
            _codes(rows, "label"),
            attribute if names else None,
            None,
            self.classes,
            names,
            weight=_weight(rows),
        )
        positive = self.classes.index(stored["positive"]) if stored.get("positive") else None
        logits = from_arrow(rows["logits"], (len(self.classes),))
        return fit_decision(
            asked, replace(rule_of_study(self.entry), positive=positive), logits, labels
        )

    def hits(self) -> tuple[Hits, str]:
        """Of the fresh seeds, or else the saved model; and a key to the rows and their cells."""
        seeds = [run["seed"] for run in self.entry["seeds"]] or [self.saved_seed]
        correct = np.stack(
            [self.decision(s).decide(self.logits(s), self.attribute) == self.label for s in seeds]
        )
        entity = np.arange(len(self.rows))
        if "entity" in self.rows.column_names:
            entity = entity_codes(self.rows["entity"].combine_chunks())
        groups = self.groups()
        key = hashlib.sha256("\0".join([self.cell, *self.rows["name"].to_pylist()]).encode())
        for codes in (self.label, entity, np.array([len(rows) for rows in groups]), *groups):
            key.update(codes.tobytes())
        return Hits(correct, groups, entity, _weight(self.rows)), key.hexdigest()
