"""One configuration to train, and what came of training it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ray_ood.config.plugins import Plugin
from ray_ood.config.sections import HEADS, ModelSettings, OptimizerSettings, TrainingSettings
from ray_ood.config.settings import Settings
from ray_ood.data.dataset import Dataset
from ray_ood.data.labels import Labels
from ray_ood.methods import METHODS
from ray_ood.methods.base import Method

SECTIONS: dict[str, type[Settings]] = {
    "model": ModelSettings,
    "optimizer": OptimizerSettings,
    "training": TrainingSettings,
}
PACKED_OPTIMIZER = ("lr", "weight_decay", "momentum")
# The score, the rule's tie-break, and minus the mean loss of the groups. Compared in that order.
Rank = tuple[float, float, float]


@dataclass(frozen=True)
class TrialConfig:
    """Plain values, so that a user's own class need not be pickled to reach a worker."""

    method_name: str
    # The method's settings, as an experiment writes them.
    settings: Mapping[str, Any]
    model: ModelSettings
    optimizer: OptimizerSettings
    training: TrainingSettings
    # The user's files, by pinned name. A trial read from a run has none, and so can run none.
    plugins: Mapping[str, Plugin] = field(default_factory=dict)
    # The way of inferring groups that stands in for the attribute, if one does.
    groups: str | None = None

    @property
    def method(self) -> type[Method]:
        return METHODS.get(self.method_name) or self.plugins[self.method_name].load()

    @property
    def config(self) -> Settings:
        return self.method.Config.model_validate(self.settings)

    @property
    def model_plugin(self) -> Plugin | None:
        return self.plugins.get(self.model.name)

    def needs(self, split: str) -> set[str]:
        """The labels of a split that the method reads, beside the class."""
        fitted = split == "validation" and self.method.fitted_on_validation()
        return {"attribute"} if fitted else self.method.needs(self.config)

    def labels(self, dataset: Dataset, split: str) -> Labels:
        """All that the method is handed of a split's labels."""
        labels = dataset.regrouped(split, self.groups) if self.groups else dataset.labels(split)
        return replace(labels.keeping(self.needs(split)), inferred=None)

    def entry(self) -> dict[str, Any]:
        """Every value, in the form of an entry under an experiment's `methods`."""
        sections = {name: getattr(self, name).model_dump(exclude_none=True) for name in SECTIONS}
        groups = {"groups": self.groups} if self.groups else {}
        return {"method": self.method_name, **groups, **self.settings, **sections}

    @property
    def packs(self) -> bool:
        return self.method.for_packs().PACKED is not None and self.model.name in HEADS

    def packs_among(self, trials: int) -> bool:
        """Whether a job of so many trials is a pack. Most methods train even one trial as one."""
        return self.packs and (trials > 1 or self.method.PACKED is not None)

    @property
    def pack_key(self) -> str:
        """Trials that pack, and agree in this, can share every batch and forward pass."""
        entry = self.entry()
        for name in self.method.for_packs().PACKED or ():
            del entry[name.removesuffix("_")]
        for name in PACKED_OPTIMIZER:
            del entry["optimizer"][name]
        return json.dumps(entry, sort_keys=True)


@dataclass
class TrialResult:
    """`evaluations` has a list for each metric, and `best` is the chosen place in those lists."""

    status: Literal["running", "complete", "pruned", "failed"] = "running"
    cause: str | None = None
    evaluations: dict[str, list[float]] = field(default_factory=dict)
    best: int | None = None
    # The best score up to each rung of early stopping.
    rungs: list[float] = field(default_factory=list)
    # Steps taken, in all stages.
    steps: int = 0
    # See `Method.remark`.
    remark: str | None = None

    def at_best(self, metric: str) -> float:
        assert self.best is not None
        return self.evaluations[metric][self.best]

    @property
    def rank(self) -> Rank | None:
        """Higher is better. A failed trial has none, whatever it scored before it failed."""
        if self.best is None or self.status == "failed":
            return None
        return self.rank_at(self.best)

    def rank_at(self, place: int) -> Rank:
        """A trial of release 1e17204 logged no `tie_loss`, and keeps its place in any tie."""
        logged = self.evaluations
        loss = logged["tie_loss"][place] if "tie_loss" in logged else 0.0
        return logged["score"][place], logged["tie_break"][place], -loss
