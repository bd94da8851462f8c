"""The experiment that is chosen for a prepared dataset, and kept in the run for editing."""

import os
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ray_ood.config.files import bundled, dump_yaml, parse_yaml, with_override
from ray_ood.config.folds import folds_of
from ray_ood.config.plugins import is_plugin
from ray_ood.config.sections import TREES
from ray_ood.data.dataset import Dataset
from ray_ood.data.manifest import MANIFEST
from ray_ood.errors import UserError
from ray_ood.io.decoding import decode_text
from ray_ood.io.events import note
from ray_ood.io.storage import Folder, Location
from ray_ood.runs import PLAN
from ray_ood.runs.experiment import FORMAT
from ray_ood.search.choices import (
    Choice,
    can_infer_groups,
    choose_methods,
    choose_model,
    choose_rule,
    is_table,
    suited_to_folds,
    suited_to_trees,
    with_logistic,
)
from ray_ood.search.families import better_model, with_fallbacks

_TABLES = (".csv", ".tsv", ".xlsx", ".xls", ".parquet", ".jsonl")


def named_dataset(experiment: Location | Mapping[str, Any]) -> Dataset | None:
    """The prepared dataset that stands in place of an experiment, if one does."""
    if isinstance(experiment, Mapping) or (name := os.fspath(experiment)) in bundled():
        return None
    folder = Folder.at(name)
    if name.lower().endswith(_TABLES) and not os.path.isdir(folder.uri):
        raise UserError(
            f"{name} is a table. Prepare it first: ray-ood prepare table --source {name} "
            "--label COLUMN --out data/NAME"
        )
    if os.path.isdir(folder.uri) or (not folder.is_local and folder.has(MANIFEST)):
        return Dataset.open(folder)
    return None


def _plugins(value: Any) -> set[str]:
    """The files of code that a document names, as keys or as values."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | set):
        return {name for item in value for name in _plugins(item)}
    return {value} if is_plugin(value) else set()


def _as_asked(rule: Choice, overrides: Mapping[str, Any]) -> Choice:
    """The rule and the limit that the command gives, so that `plan.yaml` repeats the search."""
    document = rule.sections
    for key, value in overrides.items():
        if key.split(".")[:2] in (["search", "select"], ["search", "limit"]) and value is not None:
            document = with_override(document, key, value)
    asked = overrides.get("search.select")
    return Choice(document, f"{asked}, as asked" if asked else rule.reason)


@dataclass(frozen=True)
class Plan:
    """`document` is the experiment to load, and `chosen` what `plan.yaml` holds of it.

    A plan that was read from its file has no `reasons`.
    """

    document: dict[str, Any]
    chosen: dict[str, Any]
    reasons: list[str]
    dataset: Dataset
    overrides: Mapping[str, Any]
    # The network of a table whose model is still open.
    network: Choice | None = None

    @classmethod
    def choose(cls, dataset: Dataset, gpus: int, overrides: Mapping[str, Any]) -> "Plan":
        """A first plan, for which nothing is trained. Call `settled` before running it."""
        model = choose_model(dataset, gpus, overrides)
        is_open = is_table(dataset) and "model.name" not in overrides
        return replace(cls._with(model, dataset, overrides), network=model if is_open else None)

    @classmethod
    def _with(cls, model: Choice, dataset: Dataset, overrides: Mapping[str, Any]) -> "Plan":
        folds = folds_of(overrides)
        by_domain = bool(folds and folds.by)
        infers = can_infer_groups(dataset, model) and not by_domain
        methods = choose_methods(dataset.labels("train"), infers)
        if folds and by_domain:
            methods = suited_to_folds(methods, folds, dataset)
        if model.sections["model"]["name"] == TREES:
            methods = suited_to_trees(methods, overrides)
        infers = any("groups" in study for study in methods.sections["methods"].values())
        if infers:
            methods = with_logistic(methods, model, dataset)
        rule = _as_asked(choose_rule(dataset.labels("validation"), infers, by_domain), overrides)
        choices = {"Model": model, "Methods": methods, "Selection metric": rule}
        document: dict[str, Any] = {"format": FORMAT, "data": dataset.folder.uri}
        for choice in choices.values():
            for key, section in choice.sections.items():
                document[key] = document.get(key, {}) | section
        if folds:
            document["folds"] = folds.model_dump(exclude_defaults=True)
        reasons = [f"{subject}: {choice.reason}." for subject, choice in choices.items()]
        return cls(document, document, reasons, dataset, overrides)

    def settled(self, out: Folder, methods: Sequence[str] | None = None) -> "Plan":
        """The plan that the run keeps, or else this one with the better model for a table."""
        plan, dataset, overrides = self.unless_kept_in(out), self.dataset, self.overrides
        if plan.network:
            plan = self._with(better_model(dataset, plan.network, overrides), dataset, overrides)
        return replace(plan, document=with_fallbacks(plan.chosen, dataset, methods, overrides))

    def unless_kept_in(self, out: Folder) -> "Plan":
        """A run goes on as it began, or as its user edited it, whatever would be chosen now."""
        if PLAN not in out.names():
            return self
        document = parse_yaml(decode_text(out.read(PLAN), out / PLAN), str(out / PLAN))
        if not isinstance(document, dict):
            raise UserError(f"{out / PLAN} is not a YAML mapping. Fix it, or delete it.")
        document |= {"data": self.document["data"]}
        # The run may be someone else's, and the command names neither its plan nor that code.
        if unasked := sorted(_plugins(document) - _plugins(self.document)):
            raise UserError(
                f"{out / PLAN} would run the code of {unasked[0]}. If you wrote that file, or "
                f"have read it and trust it, run: ray-ood tune {out / PLAN} --out {out}"
            )
        note(f"Using the settings in {out / PLAN}. Delete that file to have them chosen again.")
        return Plan(document, document, [], self.dataset, self.overrides)

    def announce(self, running: list[str]) -> None:
        """Give the reasons. `running` names the studies to run, which may be other ones."""
        others = running != list(self.chosen["methods"])
        for reason in self.reasons:
            asked = others and reason.startswith("Methods:")
            note(f"Methods: {', '.join(running)}." if asked else reason)

    def keep(self, out: Folder) -> None:
        """Write the plan down. A file that is there is the user's, and is never written again."""
        if out.has(PLAN):
            return
        comment = "".join(
            f"# {part}\n"
            for line in ["ray-ood chose this experiment for the dataset.", *self.reasons]
            for part in textwrap.wrap("".join(c if c.isprintable() else " " for c in line), 98)
        )
        out.write(PLAN, comment.encode() + dump_yaml(self.chosen))
        note(
            f"These choices are saved in {out / PLAN}. To try others, edit that file and run: "
            f"ray-ood tune {out / PLAN} --out NEW_RUN"
        )
