"""The rows that can be used, with each one's label, attribute, environment, entity and split."""

import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_ood import limits
from ray_ood.data.arrays import entity_codes
from ray_ood.data.image_files import ImageColumn
from ray_ood.data.labels import Labels
from ray_ood.data.manifest import Description, Inputs
from ray_ood.data.preprocessing import Preprocessing
from ray_ood.data.writer import Rows, Source
from ray_ood.errors import UserError
from ray_ood.ingest.options import Options
from ray_ood.ingest.split_names import split_of_file
from ray_ood.ingest.splits import TRAIN, Splits
from ray_ood.tables import Cells, Coded, Coding, label_key, read_attribute, read_label, unlabelled
from ray_ood.tables.names import distinct
from ray_ood.tables.values import class_names, read_weights

# Beyond this many spellings, a column is not worth sorting before it is refused.
_MOST_SPELLINGS = 10 * limits.GROUPS
_BANDS = "Bin its values into a new column, and name that."

_TOTALS = ("total", "totals", "grand total", "sum")
# What a dataset records of the way it was made. Models and reports copy it, so it holds no path
# and no value of a cell but those that mean a gap.
_ROLES = ("label", "attribute", "environment", "entity", "weight", "split")
_RECORDED = {"unknown", *_ROLES, "time", "time_order", "keep", "shares", "seed"}


@dataclass(frozen=True)
class Targets:
    """`given` are the splits before any draw. `notes` count the spellings that were joined."""

    labels: Labels
    splits: Splits
    given: Splits
    entities: pa.Array | None
    entity_codes: np.ndarray
    coding: Coding
    notes: list[str]

    @property
    def train(self) -> np.ndarray:
        return np.flatnonzero(self.splits.codes == TRAIN)

    @property
    def kept(self) -> np.ndarray:
        """The rows that are in a split. The others were left out as copies."""
        return np.flatnonzero(self.splits.codes >= 0)

    def rows(
        self,
        size: int,
        names: Callable[[np.ndarray], list[str]],
        inputs: Callable[[np.ndarray], Mapping[str, Any]],
    ) -> Iterator[Rows]:
        """Each split's rows in the source's order, `size` at a time."""
        labels = self.labels
        for code, split in enumerate(self.splits.names):
            members = np.flatnonzero(self.splits.codes == code)
            for start in range(0, len(members), size):
                part = members[start : start + size]
                yield Rows(
                    split,
                    names(part),
                    inputs(part),
                    labels.label[part],
                    None if labels.attribute is None else labels.attribute[part],
                    None if labels.environment is None else labels.environment[part],
                    None if self.entities is None else self.entities.take(part).to_pylist(),
                    weight=None if labels.weight is None else labels.weight[part],
                )


def read_targets(
    cells: Cells, label: str, options: Options, splits: Splits, contents: np.ndarray | None = None
) -> Targets:
    """`options` spells its columns as `cells` does. Every row has a label.

    `contents` has one code for each row, equal where the model's inputs are equal.
    """
    classes = read_label(cells, label, options.coding)
    names = classes.vocabulary.names
    if len(names) == 1:
        raise UserError(f"The label {label} has one value, '{names[0]}'. It needs two or more.")
    if len(names) > limits.CLASSES:
        raise _too_many_classes(label, len(names))
    attributes, environments = (
        _read_groups(cells, columns, options, label, len(names))
        for columns in (options.attribute, list(filter(None, [options.environment])))
    )
    labels = Labels(
        classes.codes,
        attributes.codes if attributes.vocabulary else None,
        environments.codes if environments.vocabulary else None,
        names,
        attributes.vocabulary.names,
        environments.vocabulary.names,
        weight=read_weights(cells, options.weight) if options.weight else None,
    )
    notes = [*classes.notes, *attributes.notes, *environments.notes]
    entities, entity = _read_entities(cells, options, notes)
    strata = labels.label * (len(attributes.vocabulary) + 1) + attributes.codes + 1
    if options.draw_splits:
        if options.split:
            raise UserError("Give only one of --split and --draw-splits.")
        splits = Splits.undrawn(len(cells))
    done = splits.completed(cells, options, entity, strata, contents)
    untrained = ~np.isin(labels.label, labels.label[done.codes == TRAIN])
    if untrained.any():
        value = cells.text(label)[int(np.argmax(untrained))].as_py()
        fix = (
            "No training row has that label. If it means that the label is unknown, pass "
            f"--unknown '{value[:60]}' to leave those rows out. Otherwise fix it, or add training "
            "rows that have it."
        )
        raise cells.refusal(label, untrained, fix)
    return Targets(
        labels, done, splits, entities, entity, options.coding, list(dict.fromkeys(notes))
    )


def _read_groups(
    cells: Cells, columns: list[str], options: Options, label: str, classes: int
) -> Coded:
    for column in columns:
        _check_grouping(cells, column)
    coded = read_attribute(cells, columns, options.coding)
    if (groups := classes * len(coded.vocabulary)) > limits.GROUPS:
        raise UserError(
            f"{label} and {', '.join(columns)} make {groups:,} groups, and the limit is "
            f"{limits.GROUPS:,}. Merge values, or name fewer columns."
        )
    return coded


def _too_many_classes(label: str, count: int) -> UserError:
    return UserError(
        f"The label {label} has {count:,} values, and the limit is {limits.CLASSES:,} classes. "
        "Merge some, or name another column."
    )


def _numbers(cells: Cells, column: str) -> np.ndarray | None:
    """A column's distinct values, if nearly all of its cells are numbers."""
    parsed = cells.parse_numbers(column)
    found = np.unique(parsed.values[~np.isnan(parsed.values)])
    return found if len(found) and parsed.wrong.mean() < 0.1 else None


def check_label(cells: Cells, label: str, vouched: bool) -> None:
    """Refuse a measurement or a name as the label, unless the user has `vouched` for it."""
    count = len(distinct(cells.text(label))[0])
    vouched = vouched or class_names(cells.data.schema.field(label)) is not None
    if not vouched and (numbers := _numbers(cells, label)) is not None:
        whole = (numbers % 1 == 0).all()
        numbered = whole and numbers[0] in (0, 1) and np.ptp(numbers) == len(numbers) - 1
        crowded = len(numbers) > max(5, len(cells) / 2)
        if crowded or (len(numbers) > (20 if whole else 10) and not numbered):
            raise UserError(
                f"The label {label} is continuous: it has {len(numbers):,} values from "
                f"{numbers[0]:g} to {numbers[-1]:g}, and ray-ood predicts classes. {_BANDS} "
                f"If these are classes, pass --category '{label}'."
            )
    if count > _MOST_SPELLINGS:
        raise _too_many_classes(label, count)
    if not vouched and limits.CLASSES >= count > max(20, 0.9 * len(cells)):
        raise UserError(
            f"The label {label} has {count:,} values in {len(cells):,} rows, so it looks like an "
            "id and not like classes. Name another column."
        )


def _check_grouping(cells: Cells, column: str) -> None:
    count = len(distinct(cells.text(column))[0])
    if count == 0:
        raise UserError(f"The column {column} is empty. Fill in some rows, or leave it out.")
    numbers = _numbers(cells, column) if count > 20 else None
    if numbers is not None and len(numbers) > 20 and (numbers % 1).any():
        edges = ",".join(dict.fromkeys(f"{e:.3g}" for e in np.quantile(numbers, [1 / 3, 2 / 3])))
        raise UserError(
            f"{column} is continuous, so it does not make groups. Bin it by giving the edges, as "
            f"in {shlex.quote(f'{column}:{edges}')}."
        )
    if count > _MOST_SPELLINGS:
        raise UserError(
            f"{column} has {count:,} values, and the limit is {limits.GROUPS:,} groups. {_BANDS}"
        )


def _read_entities(
    cells: Cells, options: Options, notes: list[str]
) -> tuple[pa.Array | None, np.ndarray]:
    """Each row's entity, and its code in the order of first rows. A row without one is its own."""
    if not options.entity:
        return None, np.arange(len(cells))
    names = cells.text(options.entity)
    if not _are_plain_ids(names.drop_null().unique()):
        # `--unknown 9` speaks of labels, and patient 9 is still a patient.
        coded = read_attribute(cells, [options.entity], replace(options.coding, unknown=()))
        notes += coded.notes
        known = pa.array(coded.codes, mask=coded.codes < 0)
        names = pa.array(coded.vocabulary.names, pa.large_string()).take(known)
    return names, entity_codes(names)


def _are_plain_ids(values: pa.Array) -> bool:
    """Such as `P071`. They have no spellings to join, and comparing a million of them is slow."""
    plain = pc.all(pc.match_substring_regex(values, r"^[\w-]*\d[\w-]*$")).as_py()
    return bool(plain) and len(pc.utf8_lower(values).unique()) == len(values)


def usable_rows(cells: Cells, label: str, options: Options, remarks: list[str]) -> Cells:
    """Leave out the rows that cannot be learnt from, and say so in `remarks`."""
    totals = _totals(cells)
    no_label = unlabelled(cells, label, options.coding) | _hidden_labels(cells, label, options)
    unusable = {"that sum up a table": totals, f"without a {label}": no_label}
    if weight := options.weight:
        unusable[f"whose {weight} is 0"] = cells.parse_numbers(weight).values == 0
    if image := options.image:
        unusable[f"without an image in {image}"] = ImageColumn(cells, image, None).empty
    gone = np.zeros(len(cells), bool)
    if not no_label.all():
        for part in np.setdiff1d(cells.parts, cells.parts[~no_label]):
            gone |= (rows := cells.parts == part)
            remarks.append(
                f"{cells.origins[part].name} is unlabelled, so its {rows.sum():,} row(s) are left "
                "out. `ray-ood predict` can score them."
            )
    for what, rows in unusable.items():
        if (new := rows & ~gone).any():
            first = cells.where(int(np.argmax(new)))
            remarks.append(f"Left out {new.sum():,} row(s) {what}; the first is {first}.")
            gone |= new
        if gone.all():
            raise UserError(f"{cells.origins[0].name} has only rows {what}. Name another column.")
    return cells.take(np.flatnonzero(~gone)) if gone.any() else cells


def _hidden_labels(cells: Cells, label: str, options: Options) -> np.ndarray:
    """The rows of test files whose labels are all -1, as a benchmark hides them."""
    text = cells.text(label)
    minus = pc.is_in(text, pa.array(["-1", "-1.0"], text.type)).to_numpy(False)
    parts = np.unique(cells.parts[minus])
    in_tests = all(split_of_file(cells.origins[p].name.split("/")[-2:]) == "test" for p in parts)
    whole_files = minus.sum() == np.isin(cells.parts, parts).sum()
    is_hidden = in_tests and whole_files and not minus.all() and label not in options.exact
    hidden: np.ndarray = minus & is_hidden
    return hidden


def _totals(cells: Cells) -> np.ndarray:
    """A part's last row, where it begins with `Total` and no other kind of row does."""
    last = np.append(np.flatnonzero(np.diff(cells.parts)), len(cells) - 1)
    found = np.zeros(len(cells), bool)
    for field in islice(cells.data.schema, 3):
        if field.type in (pa.string(), pa.large_string()):
            ends = cells.only(field.name).take(last).text(field.name)
            words = [word or "" for word in ends.to_pylist()]
            marked = [label_key(word).rstrip(":") in _TOTALS for word in words]
            if any(marked):
                same = pc.is_in(cells.text(field.name), pa.array(words).filter(marked))
                found[last[marked]] |= same.true_count == sum(marked)
    return found


def make_source(
    name: str,
    inputs: Inputs,
    steps: Preprocessing,
    targets: Targets,
    options: Options,
    rows: Iterator[Rows],
) -> Source:
    origin = options.model_dump(mode="json", include=_RECORDED, exclude_defaults=True)
    if options.holdout:
        origin["holdout"] = list(dict.fromkeys(column for column, _ in options.held_out))
    weighted = [f"Rows are weighted by {options.weight}, in training and in every metric."]
    weighted *= bool(options.weight)
    description = Description(
        name=name,
        inputs=inputs,
        classes=list(targets.labels.classes),
        attributes=list(targets.labels.attributes),
        environments=list(targets.labels.environments),
        preprocessing=steps,
        origin=origin,
        notes=targets.splits.notes + weighted,
    )
    return Source(description, rows)
