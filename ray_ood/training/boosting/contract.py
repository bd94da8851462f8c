"""The check that a method which can train trees does so correctly."""

import uuid

from ray_ood.evaluation.selection import RULES
from ray_ood.training.boosting.family import TreesFamily
from ray_ood.training.boosting.loop import Boosting
from ray_ood.training.context import JobContext
from ray_ood.training.contract.subject import (
    INPUTS,
    LABELS,
    CheckFailed,
    Subject,
    require_same,
    tiny_dataset,
)

_SHORT = {
    "model.name": "trees",
    "model.column_share": 1.0,
    "optimizer.lr": 0.3,
    "training.steps": 20,
    "training.evaluations": 2,
}
_LEAST_ACCURACY = 0.8


def trains_trees(subject: Subject) -> bool:
    """Learn three classes, and end the same when stopped and resumed at every evaluation."""
    trial, rule = subject.study.trial(_SHORT), RULES["worst_class"]
    if TreesFamily().objection(trial, INPUTS["features"]):
        return False
    data = tiny_dataset(subject.home, "features", 3, LABELS)
    whole = Boosting(trial, data, rule)
    rank = whole.run().outcomes[0].rank
    if rank is None or rank[0] < _LEAST_ACCURACY:
        raise CheckFailed(
            f"on 3 classes that are easy to tell apart, trees do not reach {_LEAST_ACCURACY:.0%} "
            "in the worst. Check the loss, or have the method's `objection` refuse trees"
        )
    folder = subject.home / f"checkpoints-{uuid.uuid4().hex}"
    while (
        (part := Boosting(trial, data, rule, None, JobContext(checkpoints=folder, stop_at=0)))
        .run()
        .running
    ):
        pass
    fix = "Keep all state in buffers or submodules, and take randomness from `step.noise`"
    require_same(part.state(), whole.state(), "on trees, resumed", fix, exact=True)
    return True
