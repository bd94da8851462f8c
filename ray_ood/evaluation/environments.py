"""A model's accuracy in every environment, from those that it trained on to the last test.

A model that inverts a shortcut does well in the test and badly in training, so neither figure
means much alone. The lowest of them does.
"""

from collections.abc import Mapping

from ray_ood.evaluation.metrics import Metrics


def across_environments(by_split: Mapping[str, Metrics]) -> Metrics | None:
    """Every environment of the training and test splits, or None where `test` says it all.

    A split without environments counts as one.
    """
    cells = [
        {"split": split, **cell}
        for split in sorted(by_split, key=lambda split: (split != "train", split == "test"))
        if split != "validation"
        for cell in by_split[split].get("environments") or [_as_one(by_split[split])]
    ]
    if len(cells) < 2:
        return None
    return {"worst_environment": min(cell["accuracy"] for cell in cells), "environments": cells}


def _as_one(metrics: Metrics) -> Metrics:
    rows = sum(group["n"] for group in metrics["groups"])
    return {"environment": None, "n": rows, "accuracy": metrics["accuracy"]}
