"""A fall from validation to test is named only where it is large, and chance cannot explain it."""

import numpy as np
import pytest

from ray_ood.evaluation.shift import fall_on_test


def metrics(accuracies, rows):
    groups = [{"label": str(g % 2), "n": rows, "accuracy": a} for g, a in enumerate(accuracies)]
    mean = float(np.mean(accuracies))
    scores = {"worst_group": min(accuracies), "worst_class": mean, "accuracy": mean}
    return scores | {"groups": groups}


def fall(validation, test, selection="worst_group"):
    return fall_on_test({"selection": selection, "validation": validation, "test": test})


@pytest.mark.parametrize(
    ("test", "rows", "named"), [(0.6, 100, True), (0.6, 10, False), (0.87, 100_000, False)]
)
def test_a_fall_must_be_large_and_beyond_noise(test, rows, named):
    assert bool(fall(metrics([0.9] * 4, rows), metrics([test, 0.9, 0.9, 0.9], rows))) == named


def test_a_metric_that_test_lacks_gives_way_to_the_worst_class():
    test = metrics([0.5] * 4, 100) | {"worst_group": None}
    found = fall(metrics([0.9] * 4, 100) | {"inferred_groups": 0.9}, test, "inferred_groups")
    assert (found["metric"], found["validation"], found["test"]) == ("worst_class", 0.9, 0.5)


@pytest.mark.parametrize(("groups", "validation", "test"), [(4, 50, 50), (40, 500, 20)])
def test_splits_that_are_alike_are_seldom_called_different(groups, validation, test):
    generator = np.random.default_rng(0)

    def drawn(rows):
        return metrics((generator.binomial(rows, 0.8, groups) / rows).tolist(), rows)

    assert np.mean([bool(fall(drawn(validation), drawn(test))) for _ in range(400)]) < 0.05
