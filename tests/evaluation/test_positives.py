import numpy as np
import pytest
from scipy import special
from sklearn import metrics as reference
from sklearn.linear_model import LogisticRegression

from ray_ood import UserError
from ray_ood.data.labels import Labels
from ray_ood.evaluation.calibration import calibration_error, fit_calibration
from ray_ood.evaluation.metrics import Scores
from ray_ood.evaluation.positives import Detection, _average_precision, positive_class
from ray_ood.evaluation.selection import RULES
from ray_ood.evaluation.thresholds import best_threshold, threshold_reaching
from ray_ood.models.decision import Decision


def sample(shares, rows=600):
    """Labels, and logits that have many ties and know nothing of the classes' shares."""
    generator = np.random.default_rng(0)
    label = generator.choice(len(shares), rows, p=shares)
    logits = (generator.standard_normal((rows, len(shares))) + np.eye(len(shares))[label]).round()
    attribute = generator.integers(-1, 2, rows)
    return Labels(label, attribute, None, list("abc")[: len(shares)], ["x", "y", "unused"]), logits


def average_precision(truth, score):
    """The mean, over the positives, of the precision among the rows that score at least as high."""
    return np.mean([truth[score >= own].mean() for own in score[truth]])


def test_two_classes_agree_with_independent_values_overall_and_by_attribute():
    labels, logits = sample([0.1, 0.9])
    scores, prediction = Decision().probabilities(logits), logits.argmax(1)
    metrics = Detection(labels, prediction, 0, scores).metrics()
    parts = [labels.attribute >= -1, labels.attribute == 0, labels.attribute == 1]
    for found, rows in zip([metrics, *metrics["attributes"]], parts, strict=True):
        truth, score, said = labels.label[rows] == 0, scores[rows, 0], prediction[rows] == 0
        expected = {
            "auroc": reference.roc_auc_score(truth, score),
            "average_precision": average_precision(truth, score),
            "sensitivity": reference.recall_score(truth, said),
            "specificity": reference.recall_score(~truth, ~said),
            "brier": np.square(score - truth).mean(),
        }
        assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert metrics["worst_auroc"] == min(entry["auroc"] for entry in metrics["attributes"])


def test_more_classes_are_each_judged_against_the_rest():
    labels, logits = sample([0.1, 0.3, 0.6])
    scores, prediction = Decision().probabilities(logits), logits.argmax(1)
    metrics = Detection(labels, prediction, None, scores).metrics()
    expected = {
        "auroc": reference.roc_auc_score(labels.label, scores, multi_class="ovr"),
        "average_precision": np.mean(
            [average_precision(labels.label == k, scores[:, k]) for k in range(3)]
        ),
        "sensitivity": reference.balanced_accuracy_score(labels.label, prediction),
        "brier": np.square(scores - np.eye(3)[labels.label]).sum(1).mean(),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def test_an_attribute_of_one_class_has_no_auroc():
    labels = Labels(np.array([0, 1, 0, 0]), np.array([0, 0, 1, 1]), None, "ab", "xy")
    metrics = Detection(labels, np.array([0, 1, 1, 0]), 1, np.eye(2)[[0, 1, 1, 0]]).metrics()
    lacking = metrics["attributes"][1]
    assert (lacking["auroc"], lacking["sensitivity"], lacking["specificity"]) == (None, None, 0.5)
    assert metrics["worst_auroc"] == 1


def test_an_attribute_of_one_class_or_one_row_has_a_brier_score():
    labels = Labels(np.array([0, 0, 1, 1, 1]), np.array([0, 0, 1, 1, 2]), None, "ab", "xyz")
    score = np.array([0.1, 0.3, 0.8, 0.4, 0.5])
    metrics = Detection(labels, score.round(), 1, np.column_stack([1 - score, score])).metrics()
    assert [entry["brier"] for entry in metrics["attributes"]] == pytest.approx([0.05, 0.2, 0.25])


@pytest.mark.parametrize("shares", [[0.9, 0.1], [0.1, 0.3, 0.6]])
def test_a_pack_is_ranked_member_by_member_and_only_for_a_rule_that_asks(shares):
    labels, _ = sample(shares)
    pack = np.random.default_rng(1).standard_normal((3, len(labels), len(shares)))
    metrics = RULES["worst_auroc"].metrics(pack, labels, labels.group_counts())
    for member, logits in enumerate(pack):
        alone = Detection(labels, logits.argmax(1), None, special.softmax(logits, 1)).metrics()
        for name in ("auroc", "worst_auroc"):
            assert metrics[name][member] == pytest.approx(alone[name])
    assert "auroc" not in RULES["worst_group"].metrics(pack, labels, labels.group_counts())


@pytest.mark.parametrize(
    ("classes", "counts", "named", "expected"),
    [
        (["0", "1"], [3, 97], None, 1),
        (["Yes", "No"], [97, 3], None, 0),
        (["fraud", "honest"], [3, 97], None, 0),
        (["no", "unsure"], [3, 97], None, 0),
        (["a", "b", "c"], [1, 2, 3], None, None),
        (["a", "B", "c"], [1, 2, 3], " b", 1),
        (["no", "yes"], [3, 97], False, 0),
        (["0", "1"], [97, 3], 0.0, 0),
    ],
)
def test_the_positive_class(classes, counts, named, expected):
    assert positive_class(classes, np.array(counts), named) == expected


def test_a_misspelt_positive_class_gets_the_nearest():
    with pytest.raises(UserError, match="Did you mean 'fraud'"):
        positive_class(["fraud", "honest"], np.array([1, 1]), "frawd")


@pytest.mark.parametrize("size", [1e-4, 1, 100])
def test_calibration_is_platts_and_deflates_a_rare_class(size):
    labels, logits = sample([0.97, 0.03], rows=5000)
    scale, bias = fit_calibration(size * logits, labels.label)
    fitted = Decision(scale=scale, bias=bias).probabilities(size * logits)
    gap = np.diff(logits)
    platt = LogisticRegression(C=1e9, tol=1e-8).fit(gap, labels.label).predict_proba(gap)
    np.testing.assert_allclose(fitted, platt, atol=5e-3)
    assert fitted[:, 1].mean() == pytest.approx(labels.label.mean(), abs=1e-3)


@pytest.mark.parametrize(
    "logits", [np.eye(3)[[0, 1, 0, 1]], -np.eye(3)[[0, 1, 0, 1]], np.ones((4, 3))]
)
def test_calibration_stays_finite_and_keeps_the_ranking(logits):
    scale, bias = fit_calibration(logits, np.array([0, 1, 0, 1]))
    assert 0 < scale < 100
    assert np.abs(bias).max() < 100


def test_calibration_error_on_a_worked_example():
    # Of ten rows at 0.1, three happen; of ten at 0.8, seven do.
    happened = np.concatenate([np.arange(10) < 3, np.arange(10) < 7])
    assert calibration_error(np.repeat([0.1, 0.8], 10), happened) == pytest.approx(0.15)


@pytest.mark.parametrize("positive", [0, 1])
@pytest.mark.parametrize(
    "metric", ["worst_group", "group_mean", "worst_class", "class_mean", "accuracy"]
)
def test_no_threshold_beats_the_fitted_one(metric, positive):
    labels, logits = sample([0.8, 0.2])
    probability = Decision().probabilities(logits)[:, positive]

    def score(threshold):
        prediction = Decision(positive=positive, threshold=threshold).decide(logits)
        return Scores(None, labels, prediction=prediction).summary[metric]

    best = max(map(score, np.linspace(0, 1, 51)))
    assert score(best_threshold(probability, labels, positive, metric)) == pytest.approx(best)


def test_a_threshold_for_a_sensitivity_or_a_specificity():
    probability, truth = np.arange(1, 9) / 10, np.array([0, 1, 0, 0, 1, 0, 1, 1])
    rows = probability, Labels(truth, None, None, ["no", "yes"]), 1
    assert threshold_reaching(*rows, "sensitivity", 0.75) == pytest.approx(0.45)
    assert threshold_reaching(*rows, "sensitivity", 1) == pytest.approx(0.15)
    assert threshold_reaching(*rows, "specificity", 1) == pytest.approx(0.65)


def test_average_precision_with_weights_and_ties_is_scikit_learns():
    draws = np.random.default_rng(0)
    score, weight = draws.integers(8, size=60) / 8, draws.integers(4, size=60) / 2
    truth = draws.random(60) < score
    expected = reference.average_precision_score(truth, score, sample_weight=weight)
    assert _average_precision(score, truth, weight) == pytest.approx(expected, abs=1e-12)
