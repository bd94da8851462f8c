"""Writes the tables of commands and of experiment keys from the code: `python docs/generate.py`.

Commands and their help come from the command line's definition. Keys, their defaults and their
default ranges come from the settings classes, and only their meanings are written here.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from typer.main import get_command

from ray_ood.cli import app
from ray_ood.config import sections
from ray_ood.config.folds import FoldSettings
from ray_ood.config.settings import Settings
from ray_ood.training.study import InferenceSettings

DOCS = Path(__file__).parent
SECTIONS: dict[str, type[Settings]] = {
    "embed": sections.EmbedSettings,
    "model": sections.ModelSettings,
    "optimizer": sections.OptimizerSettings,
    "training": sections.TrainingSettings,
    "search": sections.SearchSettings,
    "folds": FoldSettings,
    "inference": InferenceSettings,
    "decision": sections.DecisionSettings,
    "resources": sections.ResourceSettings,
    "tracking": sections.TrackingSettings,
}
MEANINGS = {
    "embed.backbone": "Train on the features of this frozen [backbone](backbones.md). Data that "
    "already holds features is used as it is.",
    "embed.max_tokens": "Cut texts at this many tokens. If unset, the "
    "[whole text](backbones.md#long-texts) is read.",
    "embed.image_size": "The side, in pixels, at which the backbone reads an image. If unset, "
    "its own.",
    "embed.focus": "Embed each image's [foreground](backbones.md#looking-at-the-foreground): "
    "`tokens` or `crop`.",
    "embed.attention_backbone": "The model whose attention finds the foreground. If unset, "
    "`facebook/dinov2-small`.",
    "embed.precision": "`float32`, `bfloat16` or [`int8`](backbones.md#int8). `auto` is "
    "`bfloat16` where the hardware has it.",
    "model.name": "`linear`, `mlp`, `cnn`, [`trees`](trees.md), "
    "[your own class](extending.md#a-model), or a [backbone](backbones.md) to fine-tune under a "
    "new linear head.",
    "model.view": "Which [view](backbones.md#views) of the backbone's output the head reads. If "
    "unset, the first. `a+b` joins frozen views.",
    "model.standardize": "Scale features by the mean and standard deviation of the training rows.",
    "model.width": "The hidden units of an `mlp`. A `cnn` has four 3x3 convolutions, with 1 to 4 "
    "times this many channels. The RCSV paper's CNN has a width of 200.",
    "model.depth": "The hidden layers of an `mlp`.",
    "model.pretrained": "`false` starts a backbone from random weights, and trains its batch norm.",
    "model.image_size": "Resize a backbone's images to this side. If unset, to the backbone's own.",
    "model.max_tokens": "Cut texts at this many tokens, and count the texts that were cut. If "
    "unset, the [whole text](backbones.md#long-texts) is read.",
    "model.train_layers": "Train only a backbone's [last layers](fine-tuning.md), this many. If "
    "unset, all of it.",
    "model.lora": "Freeze a backbone, and train [LoRA adapters](fine-tuning.md) of this rank.",
    "model.leaves": "The most leaves in one of the [trees](trees.md#settings).",
    "model.leaf_rows": "The fewest training rows in a leaf of the `trees`.",
    "model.column_share": "The share of the columns that each of the `trees` may split on.",
    "model.tune_threshold": "Whether `trees` [move their threshold](trees.md#the-threshold) to "
    "where the selection rule is highest on validation.",
    "optimizer.name": "`sgd`, `adam` or `adamw`.",
    "optimizer.lr": "The learning rate. For a fine-tuned backbone the default is 1e-5, searched "
    "from 1e-6 to 1e-4. It is [higher](fine-tuning.md#the-learning-rate) where only a part trains.",
    "optimizer.weight_decay": "It applies to all parameters.",
    "optimizer.momentum": "SGD's momentum, or Adam's β₁.",
    "optimizer.schedule": "`constant`, or `linear` or `cosine`, which decay the rate to 0.",
    "training.steps": "The length of a trial. If neither this nor `epochs` is set, 1,000 steps.",
    "training.epochs": "The length in epochs, instead of `steps`. An epoch has as many steps as "
    "the training rows divided by `batch_size`.",
    "training.batch_size": "The rows in a batch, summed over all workers, or `full` for the whole "
    "split. RCSV draws two batches for each step.",
    "training.micro_batch": "Save memory by backpropagating at most this many rows at a time. "
    "The gradient stays the same, at the cost of a second forward pass.",
    "training.seed": "Seeds the initial weights and the batches. All trials share it, and the "
    "fresh seeds are the numbers that follow it.",
    "training.evaluations": "How many times a trial is scored on validation. Its best score "
    "counts.",
    "training.precision": "`float32`, `float64` or `bfloat16`. `auto` means bfloat16 for a "
    "backbone on hardware that supports it, float16 on a T4 or V100, and float32 otherwise. "
    "Losses use at least float32.",
    "training.augment": "Crop image files at random, and mirror half of them.",
    "training.cache_gb": "How many GB of decoded inputs each process keeps. See "
    "[data larger than memory](continuing.md#data-larger-than-memory).",
    "search.trials": "The number of trials in each study.",
    "search.select": "The [selection rule](methods.md#choosing-a-model). If unset, the first rule "
    "that the validation rows support.",
    "search.limit": "The largest [gaps between attributes](fairness.md#a-limit-on-the-gap) that a "
    "winner may have on validation, as `{equalized_odds: 0.03}`.",
    "search.seeds": "The number of fresh seeds on which each winner is trained again.",
    "search.finalists": "The most [finalists](judging.md#finalists) to train on more seeds. If "
    "unset, as many as a quarter more steps pay for. 1 takes the best trial.",
    "search.average": "Try the [average of this many best trials]"
    "(methods.md#better-winners-from-the-same-trials) as the winner.",
    "search.ablation_seeds": "[Measure what each setting is worth](effects.md#measuring-them) on "
    "this many seeds.",
    "search.seed": "Seeds Optuna's sampler and the inference of groups.",
    "search.prune": "[Stop weak trials early](speed.md#early-stopping).",
    "search.stop_on_ties": "End a study once [most of its trials tie]"
    "(judging.md#when-validation-cannot-choose) on validation.",
    "search.pack": "Train small trials together in [packs](speed.md#packs).",
    "search.hours": "The [time budget](continuing.md#time) of each command.",
    "folds.by": "`environment` makes each environment the test split of one [fold](folds.md).",
    "folds.count": "Cross-validate with this many folds. With `by`, each has whole environments.",
    "folds.select": "[How a fold chooses its winner](folds.md#selection): `training_domain` or "
    "`leave_one_domain_out`.",
    "folds.validation": "The share of a fold's other rows that it validates on.",
    "inference.view": "The view from which groups are inferred. If unset, `background` or "
    "`mean_patch` where it "
    "exists, and otherwise the first study's view.",
    "inference.backbone": "The frozen backbone that gives those views, if the experiment has no "
    "`embed`. If unset, the backbone that the first study fine-tunes.",
    "inference.select_by": "Which groups the rules `inferred_groups` and "
    "`expected_inferred_groups` use. If unset, the first `groups` in the file, or `weak_view`.",
    "inference.fallback": "The rule to select by if those groups "
    "[mark no shortcut](inferred-groups.md#the-shortcut-test).",
    "inference.decay": "The weight decay of the `weak_view` head. In scikit-learn's terms it is "
    "1 / (C * rows).",
    "inference.xrm": "The settings of [XRM's twins](methods.md#xrm), such as `{twin_steps: 1000}`.",
    "inference.ail": "[AIL's settings](ail.md#ail), with any `model`, `optimizer` and `training`. "
    "By default AIL warms up for 150 steps and trains for 150 more.",
    "decision.positive": "The [positive class](judging.md#rare-positives).",
    "decision.calibrate": "Calibrate the probabilities on validation. `false` keeps the raw "
    "softmax.",
    "decision.threshold": "Predict the positive class from this probability upwards. A metric's "
    "name takes the threshold that maximises it on validation: `worst_group`, `group_mean`, "
    "`worst_class`, `class_mean` (Youden's J) or `accuracy`. `per_attribute` fits "
    "[one for each attribute](fairness.md#a-threshold-for-each-attribute).",
    "decision.sensitivity": "Take the threshold that reaches this sensitivity on validation with "
    "the best specificity.",
    "decision.specificity": "Take the threshold that reaches this specificity on validation with "
    "the best sensitivity.",
    "tracking.mlflow": "The address of an MLflow server to [log the search to](mlflow.md).",
    "tracking.experiment": "The MLflow experiment. If unset, the name of the run's folder.",
    "resources.ray": "`false` runs the search [in this process](ray.md#without-ray), without Ray. "
    "It cannot be combined with `workers`.",
    "resources.workers": "The Ray Train workers that share each trial. With 0, a trial trains in "
    "a single process.",
    "resources.cpus": "The CPUs of each worker, which may be a fraction. If unset, 1; a `cnn` or "
    "a backbone gets an equal share of the cores.",
    "resources.gpus": "The GPUs of each worker: 0.25 puts four trials on one GPU. If unset, a "
    "`cnn` or a backbone gets 1 where there are GPUs, and other models get none.",
    "resources.max_concurrent": "The most jobs that run at once. If unset, as many as fit.",
    "resources.wait_minutes": "Give up if no trial has received its resources for this long.",
    "resources.checkpoint_seconds": "How often a trial saves a checkpoint.",
    "resources.dashboard": "Whether a private Ray starts [its dashboard](watching.md).",
}


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _usage(parameter: Any) -> str:
    """How an argument or an option is typed."""
    if parameter.param_type_name == "argument":
        return parameter.metavar or parameter.name.upper() + "..." * (parameter.nargs == -1)
    flag = " / ".join([*parameter.opts, *parameter.secondary_opts])
    if parameter.is_flag:
        return flag
    return f"{flag} {parameter.metavar or parameter.name.upper()}"


def _help(parameter: Any) -> str:
    text = parameter.help or ""
    if parameter.required and parameter.param_type_name == "option":
        return f"{text} Required."
    default = parameter.default
    shown = default is not None and default is not False and "default" not in text.lower()
    return f"{text} Default: `{default}`." if shown else text


def commands() -> str:
    program: Any = get_command(app)
    summaries, details = [], []
    for name, command in program.commands.items():
        summary, _, more = re.sub(r"(?m)^ +", "", command.help).partition("\n\n")
        summaries.append([f"[`{name}`](#{name})", summary])
        parameters = [one for one in command.params if not getattr(one, "hidden", False)]
        words = [_usage(one) for one in parameters if one.param_type_name == "argument"]
        words += ["[OPTIONS]"] * (len(words) < len(parameters))
        details += [f"## {name}", f"`{' '.join(['ray-ood', name, *words])}`", summary]
        details += [more.replace("\b\n", "")] if more else []
        if parameters:
            rows = ([f"`{_usage(one)}`", _help(one)] for one in parameters)
            details.append(_table(["argument", "meaning"], rows))
    return "\n\n".join([_table(["command", "what it does"], summaries), *details])


def _default(settings: type[Settings], key: str) -> str:
    field = settings.model_fields[key]
    if field.is_required():
        return "required"
    if field.default in (None, {}):
        return "unset"
    text = f"{field.default:g}" if isinstance(field.default, float) else str(field.default).lower()
    if span := settings.default_ranges().get(key):
        [(low, high)] = span.values()
        return f"`{text}`, searched from {low:g} to {high:g}"
    return f"`{text}`"


def keys() -> str:
    known = {f"{name}.{key}" for name, settings in SECTIONS.items() for key in settings.names()}
    if odd := known ^ set(MEANINGS):
        raise SystemExit(f"Add or remove the meaning of {', '.join(sorted(odd))} in {__file__}.")
    parts = []
    for name, settings in SECTIONS.items():
        rows = (
            [f"`{key}`", _default(settings, key), MEANINGS[f"{name}.{key}"]]
            for key in settings.names()
        )
        parts += [f"### `{name}`", _table(["key", "default", "meaning"], rows)]
    return "\n\n".join(parts)


def pages() -> dict[Path, str]:
    """Each page as it should be, with the text between its two markers made anew."""
    start, end = "<!-- generated by docs/generate.py -->", "<!-- end -->"
    made = {}
    for page, block in ((DOCS / "commands.md", commands()), (DOCS / "experiments.md", keys())):
        before, rest = page.read_text("utf-8").split(start)
        made[page] = f"{before}{start}\n\n{block}\n\n{end}{rest.split(end)[1]}"
    return made


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
