"""The bounds that an audit enforces: a least worst-group accuracy, and the largest gaps."""

from collections.abc import Mapping
from dataclasses import dataclass

from ray_ood.errors import UserError
from ray_ood.evaluation.fairness import GAP_NAMES, ROUNDING
from ray_ood.evaluation.metrics import Metrics


def _flag(gap: str) -> str:
    return f"--max-{gap.replace('_', '-')}"


def _share(asked: float) -> float:
    return asked if asked <= 1 else round(asked / 100, 12)


@dataclass(frozen=True)
class Gates:
    worst_group: float | None
    gaps: dict[str, float]

    @classmethod
    def asked(cls, worst_group: float | None, gaps: Mapping[str, float | None]) -> "Gates":
        """Each bound is a share, or above 1 a percentage."""
        if worst_group is not None and not 0 <= worst_group <= 100:
            raise UserError(
                f"--min-worst-group cannot be {worst_group:g}. Write 0.8, or 80, for 80%."
            )
        given = {gap: most for gap, most in gaps.items() if most is not None}
        for gap, most in given.items():
            if most == 1:  # Read as 100%, it would pass every model.
                raise UserError(f"{_flag(gap)} 1 could mean 1% or 100%. Write 0.01 for 1%.")
            if not 0 <= most <= 100:
                raise UserError(f"{_flag(gap)} cannot be {most:g}. Write 0.05, or 5, for 5%.")
        least = None if worst_group is None else _share(worst_group)
        return cls(least, {gap: _share(most) for gap, most in given.items()})

    @property
    def flags(self) -> list[str]:
        return ["--min-worst-group"] * (self.worst_group is not None) + [*map(_flag, self.gaps)]

    def judge(self, metrics: Metrics) -> Metrics:
        """The bounds, the names of those that the model breaks, and `passed`."""
        bounds, failed = {}, []
        if self.worst_group is not None:
            bounds["min_worst_group"] = self.worst_group
            failed += ["min_worst_group"] * (metrics["worst"]["accuracy"] < self.worst_group)
        for gap, most in self.gaps.items():
            if metrics[gap] is None:
                raise UserError(f"{_flag(gap)} cannot be checked. {_lack(gap, metrics)}")
            bounds[f"max_{gap}"] = most
            failed += [f"max_{gap}"] * (metrics[gap] > most + ROUNDING)
        return {**bounds, "failed": failed, "passed": not failed} if bounds else {}


def _lack(gap: str, metrics: Metrics) -> str:
    if not metrics["attributes"]:
        return "It compares the values of an attribute. Name one with --attribute."
    if metrics["positive"] is None:
        return "The label has more than two classes. Name the one that matters with --positive."
    return f"Fewer than two values of the attribute have the rows that {GAP_NAMES[gap]} needs."
