"""Which study is recommended, for each answer of the shortcut test, and what is said of it."""

import pytest

from ray_ood.evaluation.recommendation import recommendation
from ray_ood.reporting.advice import advice


def study(method, rule, score, accuracy=0.8, rows=100, groups=None, **metrics):
    cells = [{"accuracy": score, "n": rows}, {"accuracy": 1.0, "n": rows}]
    names = ("worst_class", "class_mean", "group_mean", "inferred_group_mean", rule)
    validation = dict.fromkeys(names, score) | {"accuracy": accuracy, "groups": cells} | metrics
    config = {"sampler": "uniform", "groups": groups}
    return {"method": method, "selection": rule, "config": config, "validation": validation}


def inferred(answer, likely):
    groups = [{"label": label, "validation": rows} for label in "ab" for rows in (100, 8)]
    probe = {"answer": answer, "likely": likely, "marks_a_shortcut": answer == "yes"}
    return {"probe": probe, "groups": groups}


def decide(studies, groups=None):
    studies = {entry["method"]: entry for entry in studies}
    chosen = recommendation(studies, groups)
    words = " ".join(advice({"recommendation": chosen, "methods": studies}))
    return (chosen["study"], chosen["reason"], chosen["other"]), words


@pytest.mark.parametrize(
    ("lead", "rows", "expected"),
    [(0.005, 100, "ermrs_yz"), (0.02, 100, "rcsv"), (0.005, 100_000, "rcsv")],
)
def test_the_simpler_leader_is_taken_only_where_the_lead_is_small_and_chance(lead, rows, expected):
    scores = {"rcsv": 0.8 + lead, "ermrs_yz": 0.8, "erm": 0.6}
    chosen, words = decide(study(m, "worst_group", s, rows=rows) for m, s in scores.items())
    assert chosen[0] == expected
    assert ("cannot tell ermrs_yz from rcsv" in words) == (expected == "ermrs_yz")


def test_a_simpler_study_over_the_limit_is_never_taken():
    limit, rate = (
        {"limit": {"equalized_odds": 0.03}},
        {"selection_rate": 0.5, "positive_share": 0.5},
    )
    gaps = {"erm": 0.031, "rcsv": 0.02}
    studies = [
        study(m, "accuracy", 0.8, equalized_odds=gap, **rate) | limit for m, gap in gaps.items()
    ]
    assert decide(studies)[0][0] == "rcsv"


@pytest.mark.parametrize(("answer", "reason"), [("yes", "shortcut"), ("too_few_rows", "uncertain")])
def test_a_lucky_erm_does_not_beat_the_model_that_resists_the_shortcut(answer, reason):
    erm = study("erm", "inferred_groups", 0.75, accuracy=0.92)
    rcsv = study("rcsv", "inferred_groups", 0.7, accuracy=0.85, groups="weak_view")
    chosen, words = decide([erm, rcsv], inferred(answer, True))
    assert chosen == ("rcsv", reason, "erm")
    assert ("costs 7.0 points" if answer == "yes" else "rcsv 85.0%, erm 92.0%") in words


@pytest.mark.parametrize(
    ("answer", "worst_class", "expected"),
    [
        ("no", 0.6, ("erm", "no_shortcut", "ermrs_y")),
        ("too_few_rows", 0.6, ("erm", "uncertain", "rcsv")),
        ("no", 0.05, ("ermrs_y", "rare_class", "erm")),
    ],
)
def test_without_a_shortcut_erm_is_taken_unless_it_ignores_a_class(answer, worst_class, expected):
    studies = [
        study("ermrs_y", "worst_class", 0.8),
        study("rcsv", "worst_class", 0.7, groups="weak_view"),
        study("logistic", "worst_class", worst_class),
        study("erm", "worst_class", worst_class, accuracy=0.86),
    ]
    chosen, words = decide(studies, inferred(answer, False))
    assert chosen == expected and f"To use {expected[2]}" in words


def test_an_older_runs_choice_stands_until_its_winners_change():
    studies = {m: study(m, "worst_group", s) for m, s in {"rcsv": 0.801, "erm": 0.8}.items()}
    earlier = {"recommended": "rcsv", "methods": studies}
    for _ in range(2):
        earlier["recommendation"] = recommendation(studies, None, earlier)
        assert earlier["recommendation"]["study"] == "rcsv"
    changed = studies | {"erm": study("erm", "worst_group", 0.7999)}
    assert recommendation(changed, None, earlier)["study"] == "erm"
