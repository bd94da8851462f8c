"""The last step of a study, and the only one that reads test rows: scoring its winner."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ray_ood.config.files import dump_yaml
from ray_ood.data.arrays import to_arrow
from ray_ood.evaluation.environments import across_environments
from ray_ood.evaluation.metrics import Metrics, Scores, average
from ray_ood.models.saving import load_model
from ray_ood.storage import Folder
from ray_ood.training.forward import SplitForward, resolve_precision
from ray_ood.training.loop import Surroundings
from ray_ood.training.trial import Trial
from ray_ood.tuning.findings import summarise_findings
from ray_ood.tuning.jobs import Job

FORMAT = 1
WINNER = "winner.json"


@dataclass(frozen=True, eq=False)
class ScoreJob(Job):
    """Scores the saved model and the fresh seeds' models, as they load from their files."""

    trial: Trial
    saved: Folder
    seeds: dict[int, Folder]
    # What `winner.json` says beside the scores, and the experiment that reproduces the model.
    facts: dict[str, Any]
    experiment: dict[str, Any]
    target: Folder

    def run(self, around: Surroundings) -> None:
        around.report(0.0, None)
        models = {self.trial.training.seed: self.saved, **self.seeds}
        logits = {seed: self._logits(folder, around) for seed, folder in models.items()}
        if around.team.rank != 0:
            return
        saved, *fresh = (self._metrics(by_split) for by_split in logits.values())
        outer = {split: average([run[split] for run in fresh or [saved]]) for split in saved}
        seeds = [{"seed": seed, **run} for seed, run in zip(self.seeds, fresh, strict=True)]
        # The folder counts as a winner's only while it holds this file, so it is written last.
        self.target.delete(WINNER)
        if self.saved != self.target:
            for name in self.saved.names():
                self.target.write(name, self.saved.read(name))
        self.target.write("experiment.yaml", dump_yaml(self.experiment))
        self.target.write_table("logits.parquet", FORMAT, self._table(logits))
        winner = self.facts | outer | {"seeds": seeds, "saved": saved}
        if findings := summarise_findings(self.target, self.dataset):
            winner["findings"] = findings
        self.target.write_json(WINNER, FORMAT, winner)

    def _logits(self, folder: Folder, around: Surroundings) -> dict[str, np.ndarray]:
        team, settings = around.team, self.trial.model
        model = load_model(folder).classifier.to(team.device)
        dataset = self.dataset.viewed(None if settings.is_backbone else settings.view)
        precision = resolve_precision(self.trial.training.precision, settings)
        forward = SplitForward(model, around.feed(dataset), team, precision)
        # The training rows cost a pass, and say something only where they have environments.
        with_train = dataset.manifest.splits["train"].known["environment"]
        splits = [split for split in dataset.manifest.splits if with_train or split != "train"]
        return {split: forward.logits(split) for split in splits}

    def _metrics(self, logits: dict[str, np.ndarray]) -> dict[str, Metrics]:
        train_groups = self.dataset.labels("train").group_counts()
        metrics = {
            split: Scores(values, self.dataset.labels(split), train_groups).metrics()
            for split, values in logits.items()
        }
        if across := across_environments(metrics):
            metrics["all_environments"] = across
        return metrics

    def _table(self, logits: dict[int, dict[str, np.ndarray]]) -> pa.Table:
        tables = []
        for seed, by_split in logits.items():
            for split, values in by_split.items():
                if split == "train":
                    continue
                rows = self.dataset.columns(split, ["row_id", "name", "label", "attribute"])
                columns = {
                    "split": pa.repeat(split, len(values)),
                    "seed": pa.repeat(seed, len(values)),
                    "saved": pa.repeat(seed not in self.seeds, len(values)),
                    **{name: rows[name] for name in rows.column_names},
                    "logits": to_arrow(np.ascontiguousarray(values, np.float32)),
                }
                tables.append(pa.table(columns))
        return pa.concat_tables(tables)
