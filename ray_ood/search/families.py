"""Whether a table's plan takes trees or a network, and which of its studies need the network."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ray_ood.config.files import merge_section
from ray_ood.config.folds import folds_of
from ray_ood.config.plugins import is_plugin
from ray_ood.config.sections import TREES, ModelSettings
from ray_ood.data.dataset import Dataset
from ray_ood.errors import UserError
from ray_ood.evaluation.selection import RULES
from ray_ood.io.events import note
from ray_ood.methods import METHODS
from ray_ood.models.hardware import own_threads
from ray_ood.runs.experiment import Experiment
from ray_ood.search.choices import Choice, on_a_table, on_trees
from ray_ood.search.preflight import preflight
from ray_ood.training.boosting.family import OWN_KEYS, needs_network
from ray_ood.training.boosting.growing import lightgbm_fault
from ray_ood.training.boosting.table import fits_in_cache
from ray_ood.training.context import JobContext
from ray_ood.training.family import family_of
from ray_ood.training.study import Study
from ray_ood.training.study_parsing import parse_studies
from ray_ood.training.trial import SECTIONS

# Each round grows a tree for every class.
_MOST_CLASSES = 20


def _keys(values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """The dotted keys of nested settings, down to a section's own."""
    for key, value in values.items():
        if isinstance(value, Mapping) and _setting(prefix + key) is None:
            yield from _keys(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}"


def _setting(key: str) -> str | None:
    """`model.width` of that key, and of `methods.erm.model.width`."""
    *_, section, name = ["", *key.split(".")]
    return f"{section}.{name}" if section in SECTIONS else None


def _only_for_networks() -> set[str]:
    trees = ModelSettings(name=TREES)
    return family_of(trees).unread(trees)


def better_model(dataset: Dataset, network: Choice, overrides: Mapping[str, Any]) -> Choice:
    """Train each family once, and take the better. A setting of one family decides by itself."""
    asked = set(filter(None, map(_setting, _keys(overrides))))
    trees = on_trees(dataset, overrides)
    if asked & OWN_KEYS:
        return Choice(trees, f"{TREES}, since {min(asked & OWN_KEYS)} is a setting of theirs")
    # A rate or a number of epochs that suits a network would not suit trees.
    meant = _only_for_networks() | {"model.name", "training.epochs"}
    if any(key in meant or key.startswith("optimizer.") for key in asked):
        return network
    counts = dataset.labels("validation").class_counts()
    if len(counts) > _MOST_CLASSES or (counts > 0).sum() < 2 or not fits_in_cache(dataset):
        return network
    if fault := lightgbm_fault():
        return Choice(network.sections, f"{network.reason}. Trees were not tried: {fault}")
    if folds_of(overrides):  # A trial of each would let every fold's test labels have a say.
        return Choice(trees, f"{TREES}, the default with folds. Set model.name to choose another")
    name, steps = network.sections["model"]["name"], overrides.get("training.steps")
    with own_threads(1):
        theirs, ours = (_auroc(sections, dataset, steps) for sections in (network.sections, trees))
    if ours > theirs:
        return Choice(trees, _won(TREES, ours, name, theirs))
    return Choice(network.sections, _won(name, theirs, TREES, ours))


def _won(winner: str, auroc: float, loser: str, lower: float) -> str:
    return (
        f"{winner}, since one trial reached a validation AUROC of {auroc:.1%}, against "
        f"{lower:.1%} for {loser}. Set model.name to choose another"
    )


def _auroc(sections: Mapping[str, Any], dataset: Dataset, steps: object) -> float:
    """Of one trial at the defaults, on class-balanced batches. One that fails has 0.

    Balanced by group, the trial would show how a family copes with one small group's few rows.
    """
    entry = {"training": {"steps": steps}} if isinstance(steps, int) else {}
    (study,) = parse_studies("ermrs_y", entry, sections)
    trial = study.trial(study.defaults())
    fitted = family_of(trial.model).fit([trial], dataset, RULES["auroc"], None, JobContext(), None)
    return rank[0] if (rank := fitted.board.outcomes[0].rank) else 0.0


def with_fallbacks(
    document: dict[str, Any],
    dataset: Dataset,
    methods: Sequence[str] | None,
    overrides: Mapping[str, Any],
) -> dict[str, Any]:
    """The plan, with an MLP in each study that trees cannot train, unless they were asked for."""
    model, entries = document.get("model"), document.get("methods")
    on_trees = isinstance(model, Mapping) and model.get("name") == TREES
    if not on_trees or not isinstance(entries, Mapping) or overrides.get("model.name") == TREES:
        return document
    moved = _needing_networks(document, dataset, methods, overrides)
    if not moved:
        return document
    network = on_a_table(dataset.rows("train"), "mlp", len(dataset.manifest.classes))
    studies = {}
    # The shared sections move into the studies, so those that only the command names need one too.
    added = [name for name in methods or () if name in METHODS or is_plugin(name)]
    for name in dict.fromkeys([*entries, *added]):
        entry, shared = dict(entries.get(name) or {}), network if name in moved else document
        for section in SECTIONS:
            own = entry.get(section) or {}
            own = {
                k: v
                for k, v in own.items()
                if name not in moved or f"{section}.{k}" not in OWN_KEYS
            }
            entry[section] = merge_section(shared.get(section) or {}, own)
        studies[name] = entry
    for name, reason in moved.items():
        note(f"{name} trains a network in place of the plan's trees, since {reason}.")
    return {k: v for k, v in document.items() if k not in SECTIONS} | {"methods": studies}


def _needing_networks(
    document: dict[str, Any],
    dataset: Dataset,
    methods: Sequence[str] | None,
    overrides: Mapping[str, Any],
) -> dict[str, str]:
    """The reason for each, by its name under `methods`."""
    reasons, given = {}, list(_keys(overrides))
    for study in Experiment.load(document, methods, overrides).studies:
        name = study.name.partition("[")[0]
        own = [key for key in given if key.count(".") == 1 or key.startswith(f"methods.{name}.")]
        asked = set(map(_setting, own))
        trials = list(study.extremes())
        if any(trial.model.name != TREES for trial in trials):
            if "model.name" in asked:
                reasons[name] = "model.name asks for one"
        elif "model.name" in asked:
            continue
        elif unread := sorted(_only_for_networks() & asked):
            reasons[name] = f"trees have no {unread[0]}"
        elif need := next(filter(None, map(needs_network, trials)), None):
            reasons[name] = f"it {need}"
            if study.start and study.start in document["methods"]:
                reasons[study.start] = f"{name} starts from it"
        elif study.plugins and not _begins_to_train(study, dataset):
            reasons[name] = "its code fails on trees"
    return reasons


def _begins_to_train(study: Study, dataset: Dataset) -> bool:
    """If it fails on the network too, the search's own checks say why."""
    try:
        preflight(study, dataset)
    except UserError:
        return False
    return True
