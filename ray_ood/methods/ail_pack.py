"""Trials of AIL in a pack. They share the pre-trained VAE, and each has its own adversary."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from ray_ood.config.settings import Settings
from ray_ood.methods.ail import AIL
from ray_ood.methods.ail_clusters import Clusters, take_stored_shapes
from ray_ood.methods.base import SplitRunner, Stage, Task
from ray_ood.methods.step import Share, Step
from ray_ood.models.classifier import Classifier, Perceptron

_OF_CLUSTERS = ("centres", "precisions", "biases")
# The encoder's two linear layers, as the VAE names them.
_LAYERS = ("encoder.0", "encoder.2")


class PackedAIL(AIL):
    """`vae` and `clusters` are those of one trial, and serve only to report its findings."""

    PACKED = ("lambda_", "beta", "clusters")

    lambda_: Tensor
    beta: Tensor
    counts: Tensor
    # As in `Clusters`, for each member, and padded to the largest of the `counts`.
    centres: Tensor
    precisions: Tensor
    biases: Tensor

    def __init__(self, configs: Sequence[Settings], task: Task) -> None:
        super().__init__(configs, task)
        # The module `clusters` has taken the name of that setting.
        self.member_buffers.remove("clusters")
        counts, config = [dict(own)["clusters"] for own in configs], self.config
        self.register_member_buffer("counts", torch.tensor(counts))
        self.register_member_buffer("warm_scores", torch.zeros(*task.pack, len(task.labels)))
        self.encoders = Perceptron([self.view.width, config.vae_width, config.latents], task.pack)
        padded = Clusters(len(task.labels.classes), max(counts), config.latents)
        for name, values in padded.named_buffers():
            self.register_member_buffer(name, values.expand(*task.pack, *values.shape).clone())
        # The member with the most clusters may have left the pack before a checkpoint.
        self.register_load_state_dict_pre_hook(take_stored_shapes(_OF_CLUSTERS))  # type: ignore[no-untyped-call]

    @property
    def adversary(self) -> nn.Module:
        return self.encoders

    @property
    def penalty_weight(self) -> Tensor:
        return self.lambda_

    def stages(self) -> list[Stage]:
        vae, *others = super().stages()
        return [replace(vae, packed=False), *others]

    def _encode(self, share: Share, model: Classifier) -> Tensor:
        codes: Tensor = self.encoders(self.view(share, model))
        return codes

    @torch.no_grad()
    def first_split(self, runner: SplitRunner) -> None:
        """What `FindsEnvironments.first_split` does, for each member."""
        trained = self.vae.state_dict()
        for name, own in self._encoder_weights().items():
            offset = self.beta.view(-1, *[1] * (own.ndim - 1))
            own.copy_(trained[name][: own.shape[1]] + offset)
        label = torch.from_numpy(self.task.labels.label).to(self.beta.device)
        codes = runner.map(lambda share: self._encode(share, runner.model)).to(self.warm_scores)
        self.warm_scores.copy_(self.score_rows(runner, label))
        for member, count in enumerate(self.counts.tolist()):
            found = Clusters(len(self.task.labels.classes), count, self.config.latents)
            found.to(codes.device, codes.dtype)
            found.fit(codes[member], label, self.config.clustering, self.task.seed)
            found.align(codes[member], label, self.warm_scores[member])
            for name, values in found.named_buffers():
                self.get_buffer(name)[member, :, :count] = values

    def alpha(self, step: Step) -> Tensor:
        """`Clusters.forward`, with the square multiplied out, so that it is one matrix product."""
        codes: Tensor = step.map(lambda share: self._encode(share, step.model)).mT
        pulls = self.precisions * self.centres
        slots = torch.arange(self.biases.shape[-1], device=codes.device)
        constant = self.biases - (pulls * self.centres).sum(-1)
        constant = constant.masked_fill(slots >= self.counts[:, None, None], -torch.inf)
        weights = torch.cat([2 * pulls, -self.precisions], -1).flatten(1, 2)
        logits: Tensor = torch.baddbmm(
            constant.flatten(1).unsqueeze(-1), weights, torch.cat([codes, codes.square()], 1)
        )
        # [members, classes, clusters, rows], of which each row takes its own class.
        label = step.label.expand(len(codes), 1, len(slots), -1)
        return logits.view(*constant.shape, -1).gather(1, label).squeeze(1).softmax(1).mT

    def _encoder_weights(self) -> dict[str, Tensor]:
        """By their names in the VAE. The last layer lacks the rows that give the variance."""
        kinds = {"weight": self.encoders.weights, "bias": self.encoders.biases}
        return {
            f"{layer}.{kind}": tensors[place].detach()
            for kind, tensors in kinds.items()
            for place, layer in enumerate(_LAYERS)
        }

    def finder_state(self, member: int) -> dict[str, Tensor]:
        vae = {name: values + self.beta[member] for name, values in self.vae.state_dict().items()}
        for name, own in self._encoder_weights().items():
            vae[name][: own.shape[1]] = own[member]
        count = int(self.counts[member])
        clusters = {name: self.get_buffer(name)[member, :, :count] for name in _OF_CLUSTERS}
        parts = {"vae": vae, "clusters": clusters}
        return {f"{part}.{name}": t for part, own in parts.items() for name, t in own.items()}
