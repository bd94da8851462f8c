"""Selection rules. A rule picks the step within a trial, and the trial within a study."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ray_ood.data.labels import Labels
from ray_ood.evaluation.fairness import excess, gap_summary
from ray_ood.evaluation.metrics import Scores, auroc_summary
from ray_ood.evaluation.ties import tie_loss


@dataclass(frozen=True)
class Rule:
    """Maximises the validation metric `name`, and breaks ties by the metric `tie_break`."""

    name: str
    tie_break: str
    # The label that the validation rows must have, besides the class.
    needs: str | None = None
    # Whether it reads AUROC. That sorts every trial's rows, so other rules do not compute it.
    ranks: bool = False
    # Whether it judges by inferred groups, and whether it allows for their noise.
    inferred: bool = False
    expected: bool = False
    # The largest gaps between attributes that a model may have, and the class that they are of.
    limit: Mapping[str, float] = field(default_factory=dict, hash=False)
    positive: int | None = None
    # The evaluation whose weights a trial keeps, counted from 0, if that is settled beforehand.
    evaluation: int | None = None

    def rank(self, metrics: Mapping[str, Any]) -> tuple[float, float]:
        """The score and the tie-break. Over the limit, the score is the excess, below zero."""
        over = float(excess(metrics, self.limit)) if self.limit else 0.0
        return -over if over else metrics[self.name], metrics[self.tie_break]

    def is_within_limit(self, metrics: Mapping[str, Any]) -> bool:
        return not self.limit or not excess(metrics, self.limit)

    def metrics(
        self, logits: np.ndarray, labels: Labels, train_groups: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        """The metrics that a search logs at one evaluation."""
        scores = Scores(logits, labels, train_groups)
        summary = scores.summary | scores.expected_worst() if self.expected else scores.summary
        assert scores.losses is not None
        summary = summary | {"tie_loss": tie_loss(scores.losses, labels, self.needs, self.inferred)}
        if self.positive is not None and labels.attribute is not None:
            summary = summary | gap_summary(scores.prediction, labels, self.positive)
        return summary | auroc_summary(logits, labels) if self.ranks else summary


RULES = {
    rule.name: rule
    for rule in (
        Rule("worst_group", "group_mean", needs="attribute"),
        Rule("group_mean", "worst_group", needs="attribute"),
        Rule("worst_environment", "environment_mean", needs="environment"),
        Rule("worst_identity_group", "identity_group_mean", needs="identity"),
        Rule("worst_class", "class_mean"),
        Rule("accuracy", "worst_class"),
        Rule("class_mean", "worst_class"),
        Rule("worst_auroc", "auroc", needs="attribute", ranks=True),
        Rule("auroc", "worst_class", ranks=True),
        Rule("expected_worst_group", "worst_group", needs="attribute", expected=True),
        Rule("inferred_groups", "inferred_group_mean", inferred=True),
        Rule("expected_inferred_groups", "inferred_groups", inferred=True, expected=True),
    )
}


def rule_of_study(study: Mapping[str, Any]) -> Rule:
    """The rule, with its limit, that ranks the metrics of a study in `results.json`."""
    return replace(RULES[study["selection"]], limit=study.get("limit", {}))
