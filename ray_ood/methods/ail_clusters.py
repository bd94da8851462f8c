"""AIL's latent codes, and their soft clusters within each class (AIL, section 3.2.1).

The codes come from a variational autoencoder (Kingma and Welling 2014).
"""

import warnings
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

Clustering = Literal["kmeans", "gaussian_mixture"]
# More rows of a class than this would move its centres little, and cost seconds.
_MOST_ROWS = 10_000
# Keeps the density of a cluster of equal codes finite.
_LEAST_VARIANCE = 1e-3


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


class Clusters(nn.Module):
    """alpha(t|x) = softmax_t(bias_t - sum_j precision_tj (code_j - centre_tj)^2), in x's class.

    For k-means every precision is 1 and every bias 0, which is eq. 5 with its sign corrected.
    """

    centres: Tensor
    precisions: Tensor
    biases: Tensor

    def __init__(self, classes: int, count: int, latents: int) -> None:
        super().__init__()
        self.register_buffer("centres", torch.zeros(classes, count, latents))
        self.register_buffer("precisions", torch.ones(classes, count, latents))
        self.register_buffer("biases", torch.zeros(classes, count))

    def forward(self, codes: Tensor, label: Tensor) -> Tensor:
        """[rows, clusters]. It stays soft, so that a gradient reaches the codes."""
        return self.logits(codes, label).softmax(-1)

    def logits(self, codes: Tensor, label: Tensor) -> Tensor:
        offsets = codes.unsqueeze(-2) - self.centres[label]
        return self.biases[label] - (self.precisions[label] * offsets.square()).sum(-1)

    def fit(self, codes: Tensor, label: Tensor, kind: Clustering, seed: int) -> None:
        from sklearn.cluster import KMeans
        from sklearn.mixture import GaussianMixture
        from threadpoolctl import threadpool_limits

        count, dtype = self.centres.shape[1], self.centres.dtype
        # Threads would add in an order of their own, and ranks must find the same centres.
        # scikit-learn warns where rows coincide, which only leaves a cluster empty.
        with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
            for k in label.unique().tolist():
                # Codes that are not finite fail the trial by its loss, with the usual message.
                points = codes[label == k].nan_to_num(0, 0, 0).cpu().double().numpy()
                chosen = np.random.default_rng(seed).permutation(len(points))[:_MOST_ROWS]
                if kind == "kmeans":
                    means = KMeans(count, n_init=3, random_state=seed).fit(points[chosen])
                    self.centres[k] = torch.from_numpy(means.cluster_centers_).to(dtype)
                    continue
                mixture = GaussianMixture(
                    count, covariance_type="diag", reg_covar=_LEAST_VARIANCE, random_state=seed
                ).fit(points[chosen])
                variances = torch.from_numpy(mixture.covariances_)
                self.centres[k] = torch.from_numpy(mixture.means_).to(dtype)
                self.precisions[k] = (0.5 / variances).to(dtype)
                log_weights = torch.from_numpy(mixture.weights_).log().to(dtype)
                self.biases[k] = log_weights - variances.log().sum(-1).to(dtype) / 2

    def align(self, codes: Tensor, label: Tensor, scores: Tensor) -> None:
        """Renumber each class's clusters so as to maximise sum_t (sum_i alpha_it score_i)^2.

        That is a sum of products of two classes' totals, so by the rearrangement inequality it is
        largest when all classes sort their clusters by total. No search is needed.
        """
        weighted = self(codes, label) * scores.unsqueeze(-1)
        for k in range(len(self.centres)):
            order = weighted[label == k].sum(0).argsort(stable=True)
            for values in (self.centres, self.precisions, self.biases):
                values[k] = values[k, order]
