"""The variational autoencoder (Kingma and Welling 2014) whose codes AIL clusters."""

import torch
from torch import Tensor, nn


def _network(inputs: int, width: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


class VAE(nn.Module):
    """Models `pixels` in [0, 1] as Bernoulli, and other inputs as Gaussian with unit variance."""

    def __init__(self, inputs: int, width: int, latents: int, pixels: bool) -> None:
        super().__init__()
        self.latents, self.pixels = latents, pixels
        self.encoder = _network(inputs, width, 2 * latents)
        self.decoder = _network(latents, width, inputs)

    def codes(self, rows: Tensor) -> Tensor:
        """The mean of q(g|x)."""
        posterior: Tensor = self.encoder(rows)
        return posterior[:, : self.latents]

    def negative_elbo(self, rows: Tensor, noise: Tensor) -> Tensor:
        """AIL's eq. 4 for each row, negated: KL(q(g|x) || N(0, I)) - log p(x|g), at one draw."""
        mean, log_variance = self.encoder(rows).to(rows.dtype).chunk(2, -1)
        log_variance = log_variance.clamp_max(20)
        decoded = self.decoder(mean + noise.to(rows.dtype) * (log_variance / 2).exp())
        decoded = decoded.to(rows.dtype)
        if self.pixels:
            errors = nn.functional.binary_cross_entropy_with_logits(decoded, rows, reduction="none")
        else:
            errors = (decoded - rows).square() / 2
        divergence: Tensor = (mean.square() + log_variance.exp() - 1 - log_variance) / 2
        return errors.sum(-1) + divergence.sum(-1)

    @torch.no_grad()
    def offset(self, beta: float) -> None:
        """The offset of AIL's Table 3: a constant added to every parameter."""
        for parameter in self.parameters():
            parameter.add_(beta)
