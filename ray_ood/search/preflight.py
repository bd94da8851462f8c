"""Finds or makes an experiment's dataset, and refuses what cannot be trained on it."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

from ray_ood.config.plugins import explained
from ray_ood.data.dataset import Dataset, open_cached
from ray_ood.data.manifest import JOIN, MANIFEST, Inputs
from ray_ood.data.pins import without_path
from ray_ood.data.writer import write_dataset
from ray_ood.datasets import BENCHMARKS, read_benchmark
from ray_ood.errors import UserError, summary, unknown
from ray_ood.io.events import note
from ray_ood.io.storage import Folder, cache_folder
from ray_ood.methods import METHODS
from ray_ood.runs.experiment import Experiment
from ray_ood.training.family import family_of
from ray_ood.training.study import Study
from ray_ood.training.trial import TrialConfig


def preflight(study: Study, dataset: Dataset) -> None:
    """Try each of the study's pairings of method and model that has a user's own code in it."""
    trials = [study.trial(study.defaults()), *study.extremes()] if study.plugins else []
    for name in dict.fromkeys(trial.model.name for trial in trials if trial.plugins):
        trial = next(trial for trial in trials if trial.model.name == name)
        try:
            with explained():
                family_of(trial.model).preflight(study.name, trial, dataset)
        except (UserError, OSError):
            raise
        except Exception as error:
            files = " and ".join(dict.fromkeys(plugin.path for plugin in trial.plugins.values()))
            raise UserError(
                f"{study.name} cannot train ({summary(error)}). Check {files}."
            ) from error


def open_data(experiment: Experiment) -> tuple[Experiment, Dataset]:
    """The dataset before any embedding, and the experiment with its paths made absolute."""
    folder = Folder.at(experiment.data)
    if experiment.data in BENCHMARKS and not folder.has(MANIFEST):
        source = experiment.source and str(Path(experiment.source).expanduser().absolute())
        experiment = replace(experiment, source=source)
        return experiment, _prepared_once(experiment)
    if "/" not in experiment.data and not folder.has():
        raise unknown("benchmark or dataset", experiment.data, BENCHMARKS)
    dataset = Dataset.open(folder)
    if experiment.source or experiment.prepare:
        note(f"{folder} is prepared already, so `source` and `prepare` do not apply.")
    embed = experiment.embed
    if embed and dataset.manifest.inputs.kind == "features":
        made_by = dataset.manifest.origin.get("backbone")
        if made_by not in (embed.backbone, without_path(embed.backbone)):
            note(f"{folder} holds features already, so {embed.backbone} is not used.")
        elif made := dataset.manifest.embedded:
            asked = embed.model_dump(include=set(made.SETTINGS), exclude_none=True)
            if unused := [f"embed.{key}" for key in asked if getattr(made, key) != asked[key]]:
                note(
                    f"{folder} holds features already, which were made without {', '.join(unused)}."
                )
        embed = None
    return replace(experiment, data=folder.uri, source=None, prepare={}, embed=embed), dataset


def _prepared_once(experiment: Experiment) -> Dataset:
    source = read_benchmark(experiment.data, experiment.source, experiment.prepare)
    request = [source.description.model_dump(mode="json"), _signature(experiment.source)]
    key = hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()[:16]
    folder = cache_folder() / "datasets" / f"{experiment.data}-{key}"
    folder = folder.as_private_as(*filter(None, [experiment.source]))
    if dataset := open_cached(folder):
        return dataset
    note(f"Preparing {experiment.data}.")
    return write_dataset(source, folder)


def _signature(source: str | None) -> list[tuple[str, int, int]] | None:
    """Enough of a source to notice that it has changed, without reading it."""
    if source is None:
        return None
    top = Path(source)
    files = [path for path in [top, *sorted(top.rglob("*"))] if path.is_file()]
    return [(str(file), (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files]


def _check_labels(study: str, trial: TrialConfig, dataset: Dataset) -> None:
    trial.method.check(trial.config, trial.labels(dataset, "train"))
    if trial.method.fitted_on_validation():
        labels = trial.labels(dataset, "validation")
        if labels.attribute is None:
            raise UserError(
                f"{study} needs the attribute of validation rows, which {dataset.manifest.name} "
                f"lacks. To infer groups, set methods.{study}.groups=weak_view."
            )
        trial.method.check_validation(labels)


@explained()
def check_studies(experiment: Experiment, dataset: Dataset) -> None:
    """Refuse a method that lacks its labels, and a model that cannot read the inputs."""
    known = {name for name, rows in dataset.manifest.splits["train"].known.items() if rows}
    if known & {"attribute", "environment"}:
        known |= {"attribute", "environment"}  # See `Labels.keeping`.
    inputs, checked = dataset.manifest.inputs, set()
    for study in experiment.studies:
        grouped = [trial for trial in study.extremes() if trial.groups]
        if grouped and not any(trial.needs("validation") for trial in grouped):
            raise UserError(
                f"{study.name} does not use groups, so `groups` would change nothing. Leave it "
                "out, or use a method such as rcsv, ermrs_yz or group_dro."
            )
        if study.method == "logit_adjustment" and {t.groups for t in grouped} - {"weak_view"}:
            raise UserError(
                f"{study.name} needs an attribute that means the same in every class, which xrm "
                "and ail do not give. Use groups: weak_view, or another method."
            )
        for trial in study.extremes():
            given, family = inputs, family_of(trial.model)
            if experiment.embed:  # The views are not known until the backbone has run.
                views = (trial.model.view or "features").split(JOIN)
                given = Inputs(kind="features", views=dict.fromkeys(views, (1,)))
            if objection := family.objection(trial, given):
                raise UserError(f"{study.name} cannot run here: {objection}.")
            if not trial.groups and (lacking := sorted(trial.needs("train") - known)):
                usable = [
                    name
                    for name, other in METHODS.items()
                    if other.needs(other.Config()) <= known
                    and not other.fitted_on_validation()
                    and not family.objection(replace(trial, method_name=name, settings={}), given)
                ]
                raise UserError(
                    f"{study.name} needs the {lacking[0]} of training rows, which "
                    f"{dataset.manifest.name} lacks. To infer groups, set "
                    f"methods.{study.name}.groups=weak_view. These methods do not need it: "
                    f"{', '.join(usable)}."
                )
            if not trial.groups or dataset.found:
                _check_labels(study.name, trial, dataset)
            if trial.training.augment and (experiment.embed or inputs.kind != "images"):
                raise UserError("training.augment is for image files. Leave it out for this data.")
            # Checking a backbone loads it, so each pairing of model and view is checked once.
            if (pairing := (trial.model, trial.method.view_read(trial.config))) not in checked:
                checked.add(pairing)
                family.check(study.name, trial, dataset, given if experiment.embed else None)
        if not experiment.embed:
            preflight(study, dataset)
