"""The section `folds` of an experiment. docs/folds.md describes it."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import model_validator

from ray_ood.config.settings import Settings, setting

MOST_FOLDS = 30


class FoldSettings(Settings):
    by: Literal["environment"] | None = None
    count: int | None = setting(None, ge=2, le=MOST_FOLDS)
    select: Literal["training_domain", "leave_one_domain_out"] = "training_domain"
    validation: float = setting(0.2, gt=0, lt=1)

    @model_validator(mode="after")
    def _says_how(self) -> Self:
        if not self.by and not self.count:
            raise ValueError("give by: environment, or a count")
        if self.leaves_one_out and not self.by:
            raise ValueError("leave_one_domain_out needs by: environment")
        return self

    @property
    def leaves_one_out(self) -> bool:
        return self.select == "leave_one_domain_out"


def folds_of(overrides: Mapping[str, Any]) -> FoldSettings | None:
    """The folds that a command's dotted keys ask for."""
    given = {k.partition(".")[2]: v for k, v in overrides.items() if k.startswith("folds.")}
    return FoldSettings.parse(given, "folds") if given else None
