"""Which of a run's winners to recommend."""

from collections.abc import Mapping
from typing import Any

from ray_ood.evaluation.selection import rule_of_study


def recommend(studies: Mapping[str, Mapping[str, Any]]) -> str | None:
    """The study of `results.json` whose winner does best on validation; the first on a tie.

    It compares the fresh seeds. A saved model's own score is too high, as the best of many trials.
    """

    def rank(name: str) -> tuple[float, float]:
        return rule_of_study(studies[name]).rank(studies[name]["validation"])

    return max((name for name in studies if studies[name]["validation"]), key=rank, default=None)


def is_likely(probe: Mapping[str, Any]) -> bool:
    """Whether to act on a shortcut test. That of a run of format 1 had only two answers."""
    return bool(probe.get("likely", probe["marks_a_shortcut"]))
