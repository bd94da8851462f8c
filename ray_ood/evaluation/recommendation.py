"""Which of a run's winners to recommend, and how sure that is. Only validation is read."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from ray_ood.evaluation.selection import rule_of_study
from ray_ood.evaluation.ties import standard_error

# The studies of `results.json`, by name.
Studies = Mapping[str, Mapping[str, Any]]
Reason = Literal[
    "leads", "tie", "shortcut", "uncertain", "no_shortcut", "rare_class", "too_easy", "earlier"
]

# A larger lead is kept even where it may be chance, since it is more often real than not.
_WIDEST_TIE = 0.01
# The simplest first. Every other method has a setting of its own to tune, and counts as equal.
_SIMPLE = ("logistic", "erm", "ermrs_y", "ermrs_yz")
# With fewer mistakes on validation, or so high a score, the best of many trials is the luckiest.
_FEWEST_MISTAKES, _SATURATED = 10, 0.98
# Below this accuracy on some class, ERM owes its average to ignoring that class.
_IGNORED = 0.25


@dataclass(frozen=True)
class Recommendation:
    study: str | None
    reason: Reason = "leads"
    # The study to take instead, in the case that `reason` leaves open.
    other: str | None = None
    # The studies that validation cannot tell from `study`.
    tied: list[str] = field(default_factory=list)
    # How much lower its validation accuracy is than that of `other`, or else ERM's.
    accuracy_cost: float | None = None


def is_likely(probe: Mapping[str, Any]) -> bool:
    """Whether to act on a shortcut test. That of an older run had only two answers."""
    return bool(probe.get("likely", probe["marks_a_shortcut"]))


def recommend(studies: Studies) -> str | None:
    """The study whose winner does best on validation; the first on a tie.

    It compares the fresh seeds. A saved model's own score is too high, as the best of many trials.
    """
    won = (name for name, study in studies.items() if study["validation"])
    return max(won, key=lambda name: _rank(studies[name]), default=None)


def recommendation(
    studies: Studies, groups: Mapping[str, Any] | None = None, earlier: Mapping[str, Any] = {}
) -> dict[str, Any]:
    """The `recommendation` of `results.json`.

    `groups` is the `groups.json` that the search was asked to select by, and `earlier` the run's
    last `results.json`. An older ray-ood's choice stands for as long as the winners do.
    """
    won = {name: study for name, study in studies.items() if study["validation"]}
    if not won:
        return asdict(Recommendation(None))
    if _is_unchanged_and_older(won, earlier):
        return asdict(Recommendation(earlier.get("recommended") or recommend(won), "earlier"))
    within = {n: s for n, s in won.items() if rule_of_study(s).is_within_limit(s["validation"])}
    if not within:
        return asdict(Recommendation(recommend(won)))
    if groups is None or "answer" not in groups["probe"]:
        return asdict(_simplest_leader(within, None))
    choose = _against_shortcut if is_likely(groups["probe"]) else _without_shortcut
    return asdict(choose(within, groups))


def _is_unchanged_and_older(won: Studies, earlier: Mapping[str, Any]) -> bool:
    if earlier.get("recommendation", {"reason": "earlier"})["reason"] != "earlier":
        return False
    then = {n: s for n, s in earlier.get("methods", {}).items() if s.get("validation")}
    return then.keys() == won.keys() and all(_rank(then[n]) == _rank(won[n]) for n in won)


def _rank(study: Mapping[str, Any]) -> tuple[float, float]:
    return rule_of_study(study).rank(study["validation"])


def _noise(study: Mapping[str, Any], groups: Mapping[str, Any] | None) -> float:
    """The standard error of a study's score. A worst group's is that of its own rows."""
    rule, metrics = rule_of_study(study), study["validation"]
    listed = {"environment": "environments", "identity": "identity_groups"}
    cells = metrics.get(listed.get(rule.needs or "", "groups")) or metrics["groups"]
    rows = sum(cell["n"] for cell in cells)
    if rule.inferred and groups:
        sizes = defaultdict(list)
        for group in groups["groups"]:
            sizes[group["label"]].append(group["validation"])
        rows = sum(sum(own) - max(own) for own in sizes.values()) // len(sizes)
    elif "worst" in rule.name:
        rows = min(cells, key=lambda cell: cell["accuracy"])["n"]
    return standard_error(_rank(study)[0], rows)


def _complexity(study: Mapping[str, Any]) -> int:
    return _SIMPLE.index(study["method"]) if study["method"] in _SIMPLE else len(_SIMPLE)


def _simplest_leader(studies: Studies, groups: Mapping[str, Any] | None) -> Recommendation:
    ranked = sorted(studies, key=lambda name: _rank(studies[name]), reverse=True)
    leader = studies[ranked[0]]
    least = _rank(leader)[0] - min(_WIDEST_TIE, _noise(leader, groups))
    tied = [name for name in ranked if _rank(studies[name])[0] >= least]
    name = min(tied, key=lambda name: _complexity(studies[name]))
    tied.remove(name)
    return Recommendation(name, "tie" if tied else "leads", tied=tied)


def _of_method(studies: Studies, method: str) -> str | None:
    """The best study of a method that draws its rows uniformly."""
    own = {name: study for name, study in studies.items() if study["method"] == method}
    return recommend({n: s for n, s in own.items() if s["config"]["sampler"] == "uniform"})


def _given_groups(studies: Studies) -> Studies:
    return {name: study for name, study in studies.items() if study["config"].get("groups")}


def _cost(studies: Studies, name: str | None, other: str | None) -> float | None:
    if name is None or other is None or name == other:
        return None
    return float(studies[other]["validation"]["accuracy"] - studies[name]["validation"]["accuracy"])


def _close(studies: Studies, names: Sequence[str], groups: Mapping[str, Any]) -> Studies:
    """Those of `names` that the best study does not clearly beat."""
    leader = max(studies.values(), key=_rank)
    least = _rank(leader)[0] - 2 * _noise(leader, groups)
    return {name: studies[name] for name in names if _rank(studies[name])[0] >= least}


def _against_shortcut(studies: Studies, groups: Mapping[str, Any]) -> Recommendation:
    """Few validation rows contradict a shortcut, so a model that takes it may lead by luck."""
    robust = _close(studies, list(_given_groups(studies)), groups)
    others = [name for name, s in studies.items() if s["method"] not in ("erm", "logistic")]
    best = _simplest_leader(robust or _close(studies, others, groups) or studies, groups)
    # ERM was selected by the groups too, so another study may do better where the shortcut holds.
    plain = [name for name, study in studies.items() if not study["config"].get("groups")]
    other = max(plain, key=lambda name: studies[name]["validation"]["accuracy"], default=None)
    cost = _cost(studies, best.study, other)
    reason: Reason = "shortcut" if groups["probe"]["answer"] == "yes" else "uncertain"
    return Recommendation(best.study, reason, None if cost is None else other, best.tied, cost)


def _without_shortcut(studies: Studies, groups: Mapping[str, Any]) -> Recommendation:
    """With nothing to be robust against, a method's lead over ERM is luck, or costs accuracy."""
    best, erm = _simplest_leader(studies, groups), _of_method(studies, "erm")
    if erm is None or rule_of_study(studies[erm]).inferred:
        return best
    metrics = studies[erm]["validation"]
    if metrics["worst_class"] < _IGNORED and best.study != erm:
        cost = _cost(studies, best.study, erm)
        return Recommendation(best.study, "rare_class", erm, best.tied, cost)
    if (head := _of_method(studies, "logistic")) and _is_too_easy(metrics, studies[head]):
        return Recommendation(head, "too_easy", accuracy_cost=_cost(studies, head, erm))
    if groups["probe"]["answer"] == "too_few_rows":
        return Recommendation(erm, "uncertain", recommend(_given_groups(studies)))
    balanced = best.study if best.study != erm and erm not in best.tied else None
    return Recommendation(erm, "no_shortcut", balanced)


def _is_too_easy(erm: Mapping[str, Any], head: Mapping[str, Any]) -> bool:
    """Whether validation holds too few hard rows to show that a search beat the fixed head."""
    score, rows = erm["class_mean"], sum(cell["n"] for cell in erm["groups"])
    saturated = score >= _SATURATED or (score >= 0.9 and (1 - score) * rows < _FEWEST_MISTAKES)
    lead = score - head["validation"]["class_mean"]
    return bool(saturated and lead <= 3 * standard_error(score, rows))
