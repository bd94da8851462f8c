"""The sections of an experiment file. docs/experiments.md describes every key."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from ray_ood.config.plugins import is_plugin
from ray_ood.config.settings import Settings, setting

HEADS = ("linear", "mlp")
TREES = "trees"
OWN_MODELS = (*HEADS, "cnn", TREES)
Precision = Literal["auto", "float32", "float64", "bfloat16"]
# A frozen backbone can also run in integers.
FrozenPrecision = Literal[Precision, "int8"]
Focus = Literal["tokens", "crop"]
ATTENTION_BACKBONE = "facebook/dinov2-small"
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Share = Annotated[float, Field(gt=0, le=1)]
Gap = Literal["equalized_odds", "equal_opportunity", "demographic_parity"]
ThresholdMetric = Literal["worst_group", "group_mean", "worst_class", "class_mean", "accuracy"]
CUTS = ("threshold", "sensitivity", "specificity")


class ModelSettings(Settings):
    name: str = "linear"
    view: str | None = None
    standardize: bool = True
    width: PositiveInt = 64
    depth: PositiveInt = 1
    pretrained: bool = True
    image_size: int | None = setting(None, ge=16)
    max_tokens: int | None = setting(None, ge=4)
    train_layers: PositiveInt | None = None
    lora: PositiveInt | None = None
    # Only trees read these. Their family fills in the defaults.
    leaves: int | None = setting(None, ge=2, le=4096)
    leaf_rows: PositiveInt | None = None
    column_share: Share | None = None
    tune_threshold: bool | None = None

    @model_validator(mode="after")
    def _pretrained_where_frozen(self) -> Self:
        if self.is_partly_tuned and not self.pretrained:
            raise ValueError(
                "train_layers and lora would freeze random weights; leave them out, or set "
                "pretrained to true"
            )
        return self

    @property
    def is_backbone(self) -> bool:
        return self.name not in OWN_MODELS and not is_plugin(self.name)

    @property
    def is_partly_tuned(self) -> bool:
        return self.is_backbone and bool(self.train_layers or self.lora)


class OptimizerSettings(Settings):
    name: Literal["sgd", "adam", "adamw"] = "adam"
    lr: float = setting(1e-3, {"loguniform": [1e-4, 1e-2]}, gt=0)
    weight_decay: float = setting(0.0, ge=0)
    momentum: float = setting(0.9, ge=0, lt=1)
    schedule: Literal["constant", "linear", "cosine"] = "constant"


class TrainingSettings(Settings):
    steps: PositiveInt | None = None
    epochs: float | None = setting(None, gt=0)
    batch_size: PositiveInt | Literal["full"] = 128
    micro_batch: PositiveInt | None = None
    seed: Seed = 0
    evaluations: PositiveInt = 20
    precision: Precision = "auto"
    augment: bool = False
    cache_gb: float = setting(2.0, gt=0)

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        return self

    def rows_per_batch(self, rows: int) -> int:
        return rows if self.batch_size == "full" else self.batch_size

    def total_steps(self, rows: int) -> int:
        if self.epochs:
            return max(1, round(self.epochs * rows / self.rows_per_batch(rows)))
        return self.steps or 1000


class SearchSettings(Settings):
    trials: PositiveInt = 32
    select: str | None = None
    limit: dict[Gap, Annotated[float, Field(ge=0, le=1)]] | None = None
    seeds: int = setting(3, ge=0)
    finalists: PositiveInt | None = None
    average: PositiveInt = 1
    ablation_seeds: int = setting(0, ge=0)
    seed: Seed = 0
    prune: bool = True
    stop_on_ties: bool = True
    pack: bool = True
    hours: float | None = setting(None, gt=0)


class DecisionSettings(Settings):
    positive: bool | int | float | str | None = None
    calibrate: bool = True
    threshold: Share | ThresholdMetric | Literal["per_attribute"] | None = None
    sensitivity: Share | None = None
    specificity: Share | None = None

    @model_validator(mode="after")
    def _one_cut(self) -> Self:
        if sum(getattr(self, name) is not None for name in CUTS) > 1:
            raise ValueError("give one of threshold, sensitivity and specificity")
        return self

    @property
    def reads_attribute(self) -> bool:
        """Whether the threshold is fitted with the validation rows' attributes."""
        return self.threshold in ("worst_group", "group_mean", "per_attribute")

    @property
    def cut(self) -> str | None:
        """The setting that asks for a threshold, if any does."""
        return next((name for name in CUTS if getattr(self, name) is not None), None)


class ResourceSettings(Settings):
    ray: bool = True
    workers: int = setting(0, ge=0)
    cpus: float | None = setting(None, ge=0.01)
    gpus: float | None = setting(None, ge=0)
    max_concurrent: PositiveInt | None = None
    wait_minutes: float = setting(20.0, gt=0)
    checkpoint_seconds: float = setting(60.0, ge=0)
    dashboard: bool = True

    @model_validator(mode="after")
    def _shareable(self) -> Self:
        for name, amount in (("cpus", self.cpus), ("gpus", self.gpus)):
            if amount and amount > 1 and amount % 1:
                raise ValueError(f"{name} above 1 must be a whole number")
        if self.workers and not self.ray:
            raise ValueError("workers run on Ray Train; set workers to 0, or ray to true")
        if self.workers > 1 and self.gpus and self.gpus < 1:
            raise ValueError("the workers of one trial cannot share a GPU; set gpus to 1")
        return self


class TrackingSettings(Settings):
    mlflow: str | None = None
    experiment: str | None = None

    @model_validator(mode="after")
    def _no_credentials(self) -> Self:
        if "@" in (self.mlflow or "") or "?" in (self.mlflow or ""):
            raise ValueError(
                "the address is saved with the run, so it cannot hold credentials or options. Set "
                "MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD"
            )
        return self


class EmbedSettings(Settings):
    backbone: str
    max_tokens: int | None = setting(None, ge=4)
    image_size: int | None = setting(None, ge=16)
    focus: Focus | None = None
    attention_backbone: str | None = None
    precision: Literal["auto", "float32", "bfloat16", "int8"] | None = None

    @model_validator(mode="after")
    def _attends_with_a_focus(self) -> Self:
        if self.attention_backbone and not self.focus:
            raise ValueError("attention_backbone is used only with a focus, tokens or crop")
        return self

    @property
    def attending(self) -> str | None:
        """The backbone whose attention finds the foreground, if there is a focus."""
        return (self.attention_backbone or ATTENTION_BACKBONE) if self.focus else None
