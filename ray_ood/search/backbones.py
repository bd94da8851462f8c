"""`backbones.json`: the revision or files of each backbone, so that a run keeps its features."""

import os
from collections.abc import Collection
from dataclasses import replace

from ray_ood.config.sections import ModelSettings
from ray_ood.data.dataset import Dataset
from ray_ood.data.pins import VERSION, Pin, RunPins, folder_sha256
from ray_ood.errors import UserError
from ray_ood.io.events import note
from ray_ood.models.backbones import pin_backbone
from ray_ood.models.classifier import Pretrained, build_classifier
from ray_ood.models.default_precision import takes_int8
from ray_ood.models.embedding import Embedding
from ray_ood.runs.experiment import Experiment
from ray_ood.runs.run import Run


def _key(name: str) -> str:
    return os.path.abspath(name) if os.path.isdir(name) else name


def _fine_tuned(experiment: Experiment) -> list[ModelSettings]:
    models = (trial.model for study in experiment.studies for trial in study.extremes())
    return [] if experiment.embed else list(dict.fromkeys(m for m in models if m.is_backbone))


def pin_backbones(
    experiment: Experiment, dataset: Dataset, run: Run, restart: Collection[str] = ()
) -> tuple[Dataset, RunPins | None]:
    """The dataset with each backbone's pin, and what the run is to store once it is open."""
    kind, embedded = dataset.manifest.inputs.kind, dataset.manifest.embedded
    if kind == "features":
        made_by = {e.backbone: e.pin for e in (embedded, embedded and embedded.attending) if e}
        return dataset, RunPins(version=VERSION, backbones=made_by) if made_by else None
    stored = RunPins(version=VERSION)
    if _has_jobs(run, restart):
        stored = RunPins.read(run.folder)
    models = _fine_tuned(experiment)
    frozen = [experiment.embed.backbone, experiment.embed.attending] if experiment.embed else []
    if experiment.kinds_of_groups and not experiment.embed:
        lead = experiment.lead_model
        frozen += [experiment.inference.backbone or (lead.name if lead.is_backbone else None)]
    trained = {model.name for model in models}
    weights = {*filter(None, frozen), *(model.name for model in models if model.pretrained)}
    pins = {}
    for name in sorted(trained | weights):
        before = stored.backbones.get(_key(name))
        if os.path.isdir(name):
            pins[name] = Pin(version=stored.version, sha256=folder_sha256(name, stored.version))
            # Frozen features are checked by the data's fingerprint.
            if name in trained and before not in (None, pins[name]):
                raise UserError(
                    f"{run.folder} holds a run that cannot be continued: the files in {name} have "
                    "changed. Undo the change, or choose another --out."
                )
        elif before or stored.version == 1:
            pins[name] = before or Pin()
        else:
            pins[name] = pin_backbone(name, kind, name in weights)
    backbones = stored.backbones | {_key(name): pin for name, pin in pins.items()}
    dataset = _with_cut_notes(replace(dataset, pins=pins), models)
    return dataset, RunPins(version=stored.version, backbones=backbones)


def with_precision(
    experiment: Experiment, dataset: Dataset, run: Run, restart: Collection[str], is_remote: bool
) -> Experiment:
    """Settle an unset `embed.precision`. A run keeps its own, whatever machine continues it."""
    if (embed := experiment.embed) is None or embed.precision:
        return experiment
    before = None
    if _has_jobs(run, restart):
        before = run.stored().get("data", {}).get("precision") or "auto"
    if not takes_int8(Embedding.of(dataset, embed), before, is_remote):
        return experiment
    return replace(experiment, embed=embed.model_copy(update={"precision": "int8"}))


def _has_jobs(run: Run, restart: Collection[str]) -> bool:
    return any(run.jobs(study).names() for study in run.studies() if study not in restart)


def _with_cut_notes(dataset: Dataset, models: list[ModelSettings]) -> Dataset:
    """Say how many texts each fine-tuned model cuts, here and beside every result."""
    if dataset.manifest.inputs.kind != "text":
        return dataset
    notes = []
    for model in {(model.name, model.max_tokens): model for model in models}.values():
        if model.max_tokens or dataset.pins[model.name].version == 1:
            encoder = build_classifier(model, dataset, 0).encoder
            assert isinstance(encoder, Pretrained)
            notes += encoder.backbone.cut_notes(dataset)
    note(*notes)
    manifest = dataset.manifest.model_copy(update={"notes": [*dataset.manifest.notes, *notes]})
    return replace(dataset, manifest=manifest)
