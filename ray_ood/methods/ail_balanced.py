"""Our variant of AIL, which settles the environments first. docs/ail.md says how it differs."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from ray_ood.config.sections import OptimizerSettings
from ray_ood.config.settings import Settings, setting
from ray_ood.data.labels import Labels
from ray_ood.methods.ail_environments import EnvironmentSettings, FindsEnvironments
from ray_ood.methods.base import Move, SplitRunner, Stage, Task
from ray_ood.methods.invariance import slopes, squared_gradient
from ray_ood.methods.step import RowFunction, Share, Step, cell_means, cell_sizes, cross_entropy
from ray_ood.models.classifier import Classifier

# Added to a group's size where it divides, so that a few stray rows cannot take half of a class.
_FEW_ROWS = 10
_PROBE_BATCH_SIZE, _PROBE_LR = 256, 1e-2


def group_shares(sizes: Tensor, balance: Tensor) -> Tensor:
    """Each group's share of its class, [..., classes, clusters], from the groups' `sizes`.

    A row's weight is its group's size to the power of -balance.
    """
    log_shares = sizes.log() - balance[..., None, None] * (sizes + _FEW_ROWS).log()
    return log_shares.softmax(-1).nan_to_num(0)  # A class may have no rows.


def with_label_noise(logits: Tensor, rate: Tensor) -> Tensor:
    """The log-probabilities of a label that is changed, at this `rate`, to any other class.

    It is the forward correction of Patrini et al. 2017.
    """
    classes = logits.shape[-1]
    redrawn = rate[..., None, None] * classes / max(1, classes - 1)
    kept = logits.mT.log_softmax(-2) + (-redrawn).log1p()
    return torch.logaddexp(kept, (redrawn / classes).log()).mT


class BalancedAIL(FindsEnvironments):
    """Finds environments against a weak linear probe, and trains on batches balanced over them."""

    class Config(EnvironmentSettings):
        lambda_: float = setting(0.3, {"loguniform": [0.03, 3]}, ge=0)
        balance: float = setting(1.0, {"uniform": [0.8, 1.6]})
        label_noise: float = setting(0.1, {"uniform": [0, 0.25]}, ge=0, lt=0.5)
        feature_noise: float = setting(0.0, ge=0)
        probe_steps: int = setting(200, ge=1)
        probe_decay: float = setting(0.1, {"choice": [0.1, 1]}, ge=0)

    PACKED = ("lambda_", "balance", "label_noise")

    lambda_: Tensor
    balance: Tensor
    label_noise: Tensor
    found: Tensor
    shares: Tensor

    def __init__(self, configs: Sequence[Settings], task: Task) -> None:
        super().__init__(configs, task)
        classes = len(task.labels.classes)
        self.probe = nn.Linear(self.view.width, classes)
        for parameter in self.probe.parameters():
            nn.init.zeros_(parameter)
        self.register_buffer("found", torch.zeros(len(task.labels), dtype=torch.int64))
        groups = classes * self.config.clusters
        self.register_member_buffer("shares", torch.zeros(*task.pack, groups))

    def stages(self) -> list[Stage]:
        config = self.config
        descent = OptimizerSettings(
            lr=_PROBE_LR, weight_decay=config.probe_decay, schedule="linear"
        )
        probe = Stage(
            lambda step: cross_entropy(step.map(self._probed(step.model)), step.label).mean(),
            {"risk": "class_balanced"},
            name="probe",
            steps=config.probe_steps,
            batch_size=_PROBE_BATCH_SIZE,
            moves=[Move(self.probe, descent)],
            reads_inputs=not self.view.kept,
            selects=False,
            shared_by=config.model_dump(include={"view", "probe_steps", "probe_decay"}),
        )
        finding = config.model_dump(exclude={*self.PACKED, "feature_noise"})
        first = [self.vae_stage(), probe, self.adversary_stage("class_balanced", finding)]
        return [
            *(replace(stage, packed=False) for stage in first),
            Stage(self.loss, {"risk": "group_balanced"}, begin=self.settle, relabel=self.grouped),
        ]

    def _probed(self, model: Classifier) -> RowFunction:
        return lambda share: self.probe(self.view(share, model))

    def score_rows(self, runner: SplitRunner, label: Tensor) -> Tensor:
        return slopes(runner.map(self._probed(runner.model)), label)

    def adversary_loss(self, step: Step) -> Tensor:
        """AIL's objective is highest where the sign of its score decides each row's environment.

        This is the log-loss of that split, whose gradient does not vanish as alpha nears 0 or 1.
        The clusters are sorted by score, so the positive rows belong in the last.
        """
        scores = self.warm_scores[step.rows]
        wanted = (scores > 0) * (self.config.clusters - 1)
        losses = cross_entropy(self.clusters.logits(self.codes(step), step.label), wanted)
        return (scores.abs() * losses).mean()

    def settle(self, runner: SplitRunner) -> None:
        """Put each row into its likeliest environment for good."""
        self.found.copy_(self.findings(runner).environment)
        label = torch.from_numpy(self.task.labels.label).to(self.found)
        sizes = cell_sizes(label * self.config.clusters + self.found, self.shares.shape[-1])
        sizes = sizes.view(-1, self.config.clusters).to(self.shares)
        self.shares.copy_(group_shares(sizes, self.balance).flatten(-2))

    def grouped(self, labels: Labels) -> Labels:
        names = [f"cluster {t}" for t in range(self.config.clusters)]
        return replace(labels, attribute=self.found.cpu().numpy(), attributes=names)

    def loss(self, step: Step) -> Tensor:
        """AIL's eq. 8, with the groups' risks weighted by their `shares`."""
        logits = with_label_noise(self._noisy_logits(step), self.label_noise)
        clusters, environment = self.config.clusters, step.attribute
        group, losses = step.label * clusters + environment, cross_entropy(logits, step.label)
        risks, sizes = cell_means(losses, group, self.shares.shape[-1])
        shares = self.shares * (sizes > 0)
        member = environment[:, None] == torch.arange(clusters, device=environment.device)
        penalty = squared_gradient(slopes(logits, step.label), member.to(logits), whole_split=False)
        return (shares * risks).sum(-1) / shares.sum(-1) + self.lambda_ * penalty

    def _noisy_logits(self, step: Step) -> Tensor:
        if not self.config.feature_noise:
            return step.logits()
        noise = self.config.feature_noise * step.noise(self.task.width)

        def logits(share: Share) -> Tensor:
            features = step.model.encoder(share.inputs)
            values: Tensor = step.model.head(features + noise[share.slots].to(features))
            return values

        return step.map(logits)
