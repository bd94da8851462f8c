"""The gaps between attributes, thresholds under a limit on them, and rows' weights."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from fairlearn import metrics as fairlearn

from ray_ood.data.labels import Labels
from ray_ood.evaluation.calibration import fit_calibration
from ray_ood.evaluation.fairness import fairness, gap_summary
from ray_ood.evaluation.metrics import Scores
from ray_ood.evaluation.positives import Detection
from ray_ood.evaluation.selection import RULES
from ray_ood.evaluation.thresholds import best_threshold, thresholds_by_attribute

FAIRLEARN = {
    "equalized_odds": fairlearn.equalized_odds_difference,
    "equal_opportunity": fairlearn.equal_opportunity_difference,
    "demographic_parity": fairlearn.demographic_parity_difference,
}


def case(seed, rows=300, attributes=3, classes=2):
    """Labels, and a probability of class 1 that is higher for later attributes."""
    generator = np.random.default_rng(seed)
    label, attribute = (
        generator.integers(classes, size=rows),
        generator.integers(attributes, size=rows),
    )
    score = 2 * (label == 1) + 0.6 * attribute + generator.normal(-1.5, 1, rows)
    names = list("abc")[:classes], list("wxyz")[:attributes]
    return Labels(label, attribute, None, *names), 1 / (1 + np.exp(-score))


@pytest.mark.parametrize(
    ("classes", "attributes", "positive", "weighted"),
    [(2, 2, 1, False), (2, 4, 0, False), (2, 3, 1, True), (3, 3, 1, False)],
)
def test_the_gaps_equal_fairlearns(classes, attributes, positive, weighted):
    labels, probability = case(attributes, attributes=attributes, classes=classes)
    if weighted:
        labels = replace(labels, weight=np.random.default_rng(1).lognormal(size=len(labels)))
    prediction = (probability > 0.5).astype(int)
    metrics = fairness(prediction, labels, positive)
    for gap, reference in FAIRLEARN.items():
        expected = reference(
            (labels.label == positive).astype(int),
            (prediction == positive).astype(int),
            sensitive_features=labels.attribute,
            sample_weight=labels.weight,
        )
        assert metrics[gap] == pytest.approx(expected, abs=1e-12)
        low, high = metrics[f"{gap}_interval"]
        assert 0 <= low <= expected < high <= 1


def test_an_attribute_without_positives_is_named_and_gives_a_perfect_model_no_gap():
    label = np.array([0, 1, 0, 1, 0, 0])
    labels = Labels(label, np.array([0, 0, 1, 1, 2, 2]), None, ["no", "yes"], ["x", "y", "z"])
    metrics = fairness(label, labels, 1)
    assert (metrics["equalized_odds"], metrics["demographic_parity"]) == (0, 0.5)
    assert (metrics["without_positives"], metrics["without_negatives"]) == (["z"], [])
    alone = fairness(label[2:], labels.take(np.arange(2, 6)), 1)
    assert (alone["equalized_odds"], alone["equal_opportunity_interval"]) == (None, None)


def test_the_interval_of_two_attributes_is_newcombes():
    """His first example: 56 of 70 against 48 of 80 gives 0.0524 to 0.3339."""
    prediction = np.repeat([1, 0, 1, 0], [56, 14, 48, 32])
    labels = Labels(np.ones(150, int), np.repeat([0, 1], [70, 80]), None, "ny", "ab")
    interval = fairness(prediction, labels, 1)["equal_opportunity_interval"]
    assert interval == pytest.approx([0.0524, 0.3339], abs=1e-4)
    # Five copies of each row, all of one entity, tell no more.
    copies = np.repeat(np.arange(150), 5)
    again = fairness(prediction[copies], labels.take(copies), 1, entity=copies)
    assert again["equal_opportunity_interval"] == pytest.approx(interval, abs=0.003)


def test_a_fair_models_interval_holds_zero_however_many_attributes_there_are():
    generator, held = np.random.default_rng(0), 0
    labels = Labels(np.arange(1200) % 2, np.arange(1200) // 150, None, "ny", "abcdefgh")
    for _ in range(100):
        prediction = labels.label ^ (generator.random(1200) < 0.25)
        held += fairness(prediction, labels, 1)["equalized_odds_interval"][0] == 0
    assert held >= 92


def test_a_model_within_the_limit_outranks_one_over_it_unless_it_gives_one_answer():
    rule = replace(RULES["accuracy"], limit={"equalized_odds": 0.03})

    def rank(accuracy, gap, selected=0.4):
        row = dict.fromkeys(["worst_class", "loss"], 0.5) | {
            "selection_rate": selected,
            "positive_share": 0.5,
        }
        return rule.rank(row | {"accuracy": accuracy, "equalized_odds": gap})[0]

    assert rank(0.8, 0.33 - 0.3) == 0.8
    assert rank(0.6, 0.01) > rank(0.7, 0.04) > rank(0.9, 0.2) > rank(0.76, 0, selected=0)
    assert rank(0.76, 0, selected=0.04) == rank(0.76, 0, selected=0.96) == rank(0.76, 0, selected=0)


@pytest.mark.parametrize("gap", FAIRLEARN)
def test_thresholds_under_a_limit_are_nearly_the_best_of_all_that_keep_it(gap):
    labels, probability = case(0, rows=120, attributes=2)
    limit = {gap: 0.08}

    def accuracies(predictions):
        summary = gap_summary(predictions, labels, 1)
        within = (summary[gap] <= 0.08) & (summary["selection_rate"] % 1 > 0)
        return np.where(within, (predictions == labels.label).mean(-1), 0)

    one = best_threshold(probability, labels, 1, "accuracy", limit)
    assert accuracies(probability >= one) == accuracies(probability >= probability[:, None]).max()

    own = thresholds_by_attribute(probability, labels, 1, "accuracy", limit)
    fitted = accuracies(probability >= np.array([own[0], own[1]])[labels.attribute])
    pairs = np.array([*itertools.product(*(probability[labels.attribute == z] for z in (0, 1)))])
    assert fitted >= accuracies(probability >= pairs[:, labels.attribute]).max() - 0.01
    assert fitted > accuracies(probability >= one)


def test_an_attribute_with_few_rows_gets_no_threshold_of_its_own():
    labels, probability = case(0, attributes=2)
    labels = replace(labels, attribute=np.where(np.arange(300) < 12, 2, labels.attribute))
    labels = replace(labels, attributes="xyz")
    assert list(thresholds_by_attribute(probability, labels, 1, "worst_group", {})) == [0, 1]


def test_a_weight_counts_as_that_many_copies_of_the_row():
    labels, probability = case(0)
    weight = np.random.default_rng(1).integers(1, 5, len(labels))
    copies = np.repeat(np.arange(len(labels)), weight)

    def measured(labels, probability):
        both = np.stack([1 - probability, probability], 1)
        scores = Scores(np.log(both), labels, labels.group_counts(weighted=True))
        metrics = scores.metrics() | Detection(labels, scores.prediction, 1, both).metrics()
        metrics["threshold"] = best_threshold(probability, labels, 1, "worst_group")
        # The calibration error's bins, and the noise of a group, follow the number of rows.
        del metrics["calibration_error"], metrics["expected_worst_group"]
        fit = fit_calibration(np.log(both), labels.label, labels.weight)[0]
        return {name: value for name, value in metrics.items() if isinstance(value, float)}, fit

    weighted, scale = measured(replace(labels, weight=weight * 0.37), probability)
    copied, copied_scale = measured(labels.take(copies), probability[copies])
    assert {"worst_group", "auroc", "brier", "csv", "equalized_odds"} < weighted.keys()
    assert weighted == pytest.approx(copied)
    assert scale == pytest.approx(copied_scale, rel=0.01)
