"""How AIL finds environments: a VAE, clusters of its codes, and an adversary that moves them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ray_ood.config.sections import OptimizerSettings
from ray_ood.config.settings import Settings, setting
from ray_ood.data.labels import Labels, SamplerName
from ray_ood.errors import UserError
from ray_ood.methods.ail_clusters import VAE, Clustering, Clusters
from ray_ood.methods.base import Inferred, Method, Move, SplitRunner, Stage, Task
from ray_ood.methods.refitting import FixedView
from ray_ood.methods.step import Share, Step

AUTO = "auto"
# The views that show more of what surrounds the subject than of the subject, the best first.
_SHORTCUT_VIEWS = ("background", "mean_patch", "mean_token")
# All that the pre-trained VAE depends on.
_PRETRAINING = {"view", "latents", "vae_width", "vae_steps", "vae_lr", "vae_batch_size"}


class EnvironmentSettings(Settings):
    lambda_: float = setting(1.0, {"loguniform": [0.1, 10]}, ge=0)
    clusters: int = setting(2, ge=2)
    beta: float = 0.0
    adversarial: bool = True
    clustering: Clustering = "kmeans"
    # None: what the classifier's head reads.
    view: str | None = AUTO
    latents: int = setting(8, ge=1)
    vae_width: int = setting(64, ge=1)
    vae_steps: int = setting(600, ge=0)
    vae_lr: float = setting(1e-3, gt=0)
    vae_batch_size: int = setting(128, ge=1)
    adversary_steps: int = setting(300, ge=0)
    adversary_lr: float = setting(1e-3, gt=0)
    adversary_batch_size: int = setting(512, ge=1)


class FindsEnvironments(Method):
    """The stages before the learner's. A subclass gives the adversary its opponent and loss."""

    warm_scores: Tensor

    def __init__(self, configs: Sequence[Settings], task: Task) -> None:
        super().__init__(configs, task)
        config, view = self.config, self.config.view
        if view == AUTO:
            view = next((name for name in _SHORTCUT_VIEWS if name in task.views), None)
        self.view = FixedView(task, view)
        torch.manual_seed(task.seed)
        self.vae = VAE(self.view.width, config.vae_width, config.latents, self.view.pixels)
        self.clusters = Clusters(len(task.labels.classes), config.clusters, config.latents)
        self.register_buffer("warm_scores", torch.zeros(len(task.labels)))

    @classmethod
    def view_read(cls, config: Any) -> str | None:
        view: str | None = config.view
        return None if view == AUTO else view

    @classmethod
    def check(cls, config: Any, labels: Labels) -> None:
        counts = labels.class_counts()
        smallest = int(np.where(counts > 0, counts, len(labels) + 1).argmin())
        if config.clusters > (rows := int(counts[smallest])):
            raise UserError(
                f"AIL cannot find {config.clusters} clusters in the class "
                f"'{labels.classes[smallest]}', which has {rows} training row{'s' * (rows > 1)}. "
                + (f"Keep `clusters` at {rows} or below." if rows > 1 else "Add rows to it.")
            )

    @property
    def adversary(self) -> nn.Module:
        """What the adversary moves."""
        return self.vae.encoder

    def score_rows(self, runner: SplitRunner, label: Tensor) -> Tensor:
        """Each training row's score under the model that has learnt the shortcut."""
        raise NotImplementedError

    def adversary_loss(self, step: Step) -> Tensor:
        raise NotImplementedError

    def vae_stage(self) -> Stage:
        config = self.config
        return Stage(
            self.vae_loss,
            {"rows": "uniform"},
            name="vae",
            steps=config.vae_steps,
            batch_size=config.vae_batch_size,
            moves=[Move(self.vae, OptimizerSettings(lr=config.vae_lr))],
            begin=self.view.keep,
            reads_inputs=not self.view.kept,
            selects=False,
            shared_by=config.model_dump(include=_PRETRAINING),
        )

    def adversary_stage(
        self, sampler: SamplerName, shared_by: dict[str, Any] | None = None
    ) -> Stage:
        config = self.config
        return Stage(
            self.adversary_loss,
            {"risk": sampler},
            name="adversary",
            steps=config.adversary_steps if config.adversarial else 0,
            batch_size=config.adversary_batch_size,
            moves=[Move(self.adversary, OptimizerSettings(lr=config.adversary_lr))],
            begin=self.first_split,
            reads_inputs=not self.view.kept,
            selects=False,
            shared_by=shared_by,
        )

    def vae_loss(self, step: Step) -> Tensor:
        noise = step.noise(self.config.latents)

        def losses(share: Share) -> Tensor:
            return self.vae.negative_elbo(self.view(share, step.model), noise[share.slots])[:, None]

        return step.map(losses).mean()

    @torch.no_grad()
    def first_split(self, runner: SplitRunner) -> None:
        """Offset the VAE, cluster its codes, and match the clusters against the warm model."""
        self.vae.offset(self.config.beta)
        codes, label = self._all_codes(runner)
        # The model stands still while the adversary first moves, so its scores are kept.
        self.warm_scores.copy_(self.score_rows(runner, label))
        self.clusters.fit(codes, label, self.config.clustering, self.task.seed)
        self.clusters.align(codes, label, self.warm_scores)

    def codes(self, step: Step) -> Tensor:
        return step.map(lambda share: self.vae.codes(self.view(share, step.model)))

    def _all_codes(self, runner: SplitRunner) -> tuple[Tensor, Tensor]:
        if self.view.kept:
            codes = self.vae.codes(self.view.vectors)
        else:
            codes = runner.map(lambda share: self.vae.codes(self.view(share, runner.model)))
        return codes.to(self.warm_scores), torch.from_numpy(self.task.labels.label).to(codes.device)

    @torch.no_grad()
    def memberships(self, runner: SplitRunner, split: str, label: Tensor) -> Tensor:
        """alpha for the rows of any split, where the classifier's encoder is fixed."""
        alpha: Tensor = self.clusters(self.vae.codes(self.view.read(runner, split)), label)
        return alpha

    def finder(self) -> nn.Module:
        return nn.ModuleDict({"vae": self.vae, "clusters": self.clusters})

    @torch.no_grad()
    def findings(self, whole: SplitRunner) -> Inferred:
        codes, label = self._all_codes(whole)
        weight, environment = self.clusters(codes, label).max(-1)
        # The adversary moves the codes and not the centres, so each cell's middle is found anew.
        count = self.clusters.centres.shape[1]
        cell, distance = label * count + environment, torch.zeros_like(weight)
        for code in cell.unique():
            members = codes[cell == code]
            distance[cell == code] = (members - members.mean(0)).norm(dim=-1)
        return Inferred(count, environment, weight, distance)
