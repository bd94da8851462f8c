"""The last step of a study, and the only one that reads test rows: scoring its winner."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from ray_ood.config.sections import DecisionSettings
from ray_ood.data.arrays import from_arrow, to_arrow
from ray_ood.data.dataset import Dataset
from ray_ood.data.manifest import IDENTITY, WEIGHT
from ray_ood.data.pins import without_paths
from ray_ood.evaluation.selection import Rule
from ray_ood.io.storage import Folder
from ray_ood.models.description import DESCRIPTION, WEIGHTS
from ray_ood.models.saving import load_weights, pack_tensors, save_decision
from ray_ood.runs import WINNER, WINNER_FORMAT
from ray_ood.runs.experiment import paths_file, read_own, write_for_winner, write_own
from ray_ood.runs.own_files import (
    BEST_ALONE,
    MODEL_FILES,
    ROW_FILES,
    TRAINED_ROWS,
    one_of,
)
from ray_ood.runs.records import HELD_OUT_LOGITS, LOGITS, ROWS_FORMAT, TRAIN_LOGITS, Record, ranked
from ray_ood.runs.winners import mark_unfinished, read_winner
from ray_ood.search.decision import Logits, fit_and_score
from ray_ood.search.findings import summarise_findings
from ray_ood.search.jobs import Job
from ray_ood.training.context import JobContext, Progress
from ray_ood.training.family import family_of
from ray_ood.training.learner import HELD_OUT
from ray_ood.training.study import Study
from ray_ood.training.trial import TrialConfig


def is_same_model(winner: Mapping[str, Any], number: int, trial: TrialConfig) -> bool:
    """Whether a `winner.json` is of that trial on that seed. A finalist is saved from another."""
    seed = winner["config"]["training"]["seed"]
    return bool(winner["trial"] == number and seed == trial.training.seed)


def partners(study: Study, best: Record, records: list[Record], count: int) -> list[Record]:
    """The trials that make up `count` with the best. They share its first weights and labels."""
    if count == 1:
        return []
    others = [record for record in ranked(records) if record.number != best.number]
    first = study.trial(best.params)
    if first.method.fitted_on_validation():  # No held-out rows are left to judge an average by.
        return []

    def kind(trial: TrialConfig) -> object:
        return trial.model, trial.training.seed, trial.groups, trial.needs("train")

    alike = (record for record in others if kind(study.trial(record.params)) == kind(first))
    return list(itertools.islice(alike, count - 1))


@dataclass(frozen=True, eq=False)
class ScoreJob(Job):
    """Scores the saved model and the fresh seeds' models, as they load from their files."""

    trial: TrialConfig
    saved: Folder
    # Where the saved model's `TRAINED_ROWS` are.
    saved_rows: Folder
    seeds: dict[int, Folder]
    # The models that may be averaged with those, by trial and then by seed.
    partners: dict[int, dict[int, Folder]]
    rule: Rule
    # What `winner.json` says beside the scores, and the experiment that reproduces the model.
    facts: dict[str, Any]
    experiment: dict[str, Any]
    target: Folder
    target_rows: Folder

    @property
    def models(self) -> dict[int, Folder]:
        return {self.trial.training.seed: self.saved, **self.seeds}

    def run(self, context: JobContext) -> None:
        context.report(Progress(0.0))
        winner = dict(self.facts)
        averaged = False
        if "average" in winner:
            winner["average"] = winner["average"] | self._try_average(context)
            averaged = winner["average"]["kept"]
        # The training rows cost a pass, and say something only where they have environments.
        with_train = self.dataset.manifest.splits["train"].known["environment"]
        splits = [split for split in self.dataset.manifest.splits if with_train or split != "train"]
        logits = {seed: self._logits(seed, averaged, splits, context) for seed in self.models}
        if context.distributed.rank != 0:
            return
        self._check_permit()
        asked = DecisionSettings.parse(self.experiment.get("decision", {}), "decision")
        decision, metrics = fit_and_score(asked, logits, self.dataset, self.rule)
        # The folder counts as a winner's only by this file, so it is written last.
        if self.target.has(WINNER):
            before = self.target.read_json(WINNER, WINNER_FORMAT)
            if is_same_model(before, winner["trial"], self.trial):
                mark_unfinished(self.target)
            else:
                self.target.delete(WINNER)
        self._save_rows(logits, splits)
        self._save_model(averaged)
        save_decision(self.target, decision)
        write_for_winner(self.target, self.experiment)
        if findings := summarise_findings(self.target_rows, self.dataset):
            winner["findings"] = findings
        self.target.write_json(WINNER, WINNER_FORMAT, without_paths(winner)[0] | metrics)

    def _weights(self, seed: int, averaged: bool) -> dict[str, Tensor]:
        others = [models[seed] for models in self.partners.values()] if averaged else []
        return family_of(self.trial.model).average(
            load_weights(model, BEST_ALONE if model.has(BEST_ALONE) else WEIGHTS)
            for model in (self.models[seed], *others)
        )

    def _try_average(self, context: JobContext) -> dict[str, Any]:
        """Judge by the fresh seeds, since on its own seed the best trial was also the luckiest."""
        labels, scores = self.dataset.labels("validation"), {}
        for name, averaged in (("best_alone", False), ("average", True)):
            each = [
                self._logits(seed, averaged, ["validation"], context)["validation"]
                for seed in self.seeds or self.models
            ]
            metrics = self.rule.metrics(np.stack(each), labels, None)
            scores[name] = self.rule.rank({k: float(v.mean()) for k, v in metrics.items()})[0]
        kept = bool(self.partners) and scores["average"] >= scores["best_alone"]
        return {"trials": [self.facts["trial"], *self.partners], "validation": scores, "kept": kept}

    def _save_rows(self, logits: Logits, splits: Sequence[str]) -> None:
        rows = self.target_rows
        if self.saved_rows != rows:
            _copy(self.saved_rows, rows, TRAINED_ROWS)
        rows.write_table(
            LOGITS, ROWS_FORMAT, self._table(logits, [s for s in splits if s != "train"])
        )
        if "train" in splits:
            rows.write_table(TRAIN_LOGITS, ROWS_FORMAT, self._table(logits, ["train"]))
        # A winner from a run of format 1 has its rows beside it, and no file of paths.
        if self.target.has(WEIGHTS) and not paths_file(self.target).has():
            self.target.delete_matching(one_of(*ROW_FILES))

    def _save_model(self, averaged: bool) -> None:
        if self.saved != self.target:
            self.target.delete(DESCRIPTION)
            _copy(self.saved, self.target, MODEL_FILES)
        if averaged and not self.target.has(BEST_ALONE):
            self.target.write(BEST_ALONE, self.target.read(WEIGHTS))
        if self.target.has(BEST_ALONE):
            weights = self._weights(self.trial.training.seed, averaged)
            self.target.write(WEIGHTS, pack_tensors(weights))

    def _logits(
        self, seed: int, averaged: bool, splits: Sequence[str], context: JobContext
    ) -> dict[str, np.ndarray]:
        folder, family = self.models[seed], family_of(self.trial.model)
        weights = self._weights(seed, averaged) if averaged or folder.has(BEST_ALONE) else None
        logits = family.logits(self.trial, folder, self.dataset, splits, context, weights)
        if self.trial.method.fitted_on_validation():
            rows = self.saved_rows if folder == self.saved else folder
            logits["validation"] = load_weights(rows, HELD_OUT_LOGITS)[HELD_OUT].numpy()
        return logits

    def _table(self, logits: Logits, splits: Sequence[str]) -> pa.Table:
        names = ["row_id", "name", "label", "attribute", "environment", "entity"]
        names += [IDENTITY] * bool(self.dataset.manifest.identities)
        names += [WEIGHT] * (WEIGHT in self.dataset.manifest.splits["test"].known)
        rows, tables = {split: self.dataset.columns(split, names) for split in splits}, []
        for seed, by_split in logits.items():
            for split in splits:
                values = by_split[split]
                columns = {
                    "split": pa.repeat(split, len(values)),
                    "seed": pa.repeat(seed, len(values)),
                    "saved": pa.repeat(seed not in self.seeds, len(values)),
                    **{name: rows[split][name] for name in rows[split].column_names},
                    "logits": to_arrow(np.ascontiguousarray(values, np.float32)),
                }
                tables.append(pa.table(columns))
        return pa.concat_tables(tables, promote_options="default")


def _copy(source: Folder, target: Folder, names: Sequence[str]) -> None:
    for name in names:
        if source.has(name):
            target.write(name, source.read(name))
        else:
            target.delete(name)


def decide_again(
    folder: Folder, rows: Folder, asked: DecisionSettings, dataset: Dataset, rule: Rule
) -> None:
    """Bring a winner in line with `asked`. Its stored logits suffice, so nothing is trained."""
    winner, wanted = read_winner(folder), asked.model_dump(exclude_defaults=True)
    if winner is None or winner.get("decision", {"asked": {}})["asked"] == wanted:
        return
    decision, metrics = fit_and_score(asked, _stored_logits(rows, dataset), dataset, rule)
    # Until the last write, the metrics are marked as fitting no request.
    folder.write_json(WINNER, WINNER_FORMAT, winner | {"decision": {"asked": None}})
    save_decision(folder, decision)
    if experiment := read_own(folder):
        write_own(folder, experiment | {"decision": wanted})
    facts = {key: value for key, value in winner.items() if key not in winner["saved"]}
    folder.write_json(WINNER, WINNER_FORMAT, facts | metrics)


def _stored_logits(folder: Folder, dataset: Dataset) -> Logits:
    files = [TRAIN_LOGITS, LOGITS] if folder.has(TRAIN_LOGITS) else [LOGITS]
    table = pa.concat_tables(folder.read_table(n, ["seed", "split", "logits"]) for n in files)
    seeds, splits = table["seed"].to_numpy(), table["split"].to_numpy()
    values = from_arrow(table["logits"], (len(dataset.manifest.classes),))
    return {
        seed: {
            split: values[(seeds == seed) & (splits == split)] for split in dict.fromkeys(splits)
        }
        for seed in dict.fromkeys(seeds.tolist())
    }
