"""AIL's latent codes, and their soft clusters within each class (AIL, section 3.2.1).

The codes come from a variational autoencoder (Kingma and Welling 2014).
"""

import hashlib
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

Clustering = Literal["kmeans", "gaussian_mixture"]
# More rows of a class than this would move its centres little, and cost seconds.
_MOST_ROWS = 10_000
# Keeps the density of a cluster of equal codes finite.
_LEAST_VARIANCE = 1e-3
# A process keeps its fits, since trials that share a VAE often cluster the same codes.
_fits: dict[Hashable, dict[str, np.ndarray]] = {}
_MOST_FITS = 4096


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


def take_stored_shapes(names: Collection[str]) -> Callable[..., None]:
    """A hook that lets a module load these buffers, whatever shapes they were stored with."""
    return partial(_resize, tuple(names))


def _resize(
    names: Collection[str], module: nn.Module, state: Mapping[str, Tensor], prefix: str, *_: object
) -> None:
    for name in names:
        if (stored := state.get(prefix + name)) is not None:
            setattr(module, name, module.get_buffer(name).new_empty(stored.shape))


def _fit(points: np.ndarray, count: int, kind: Clustering, seed: int) -> dict[str, np.ndarray]:
    """One class's part of the buffers of `Clusters`."""
    from sklearn.cluster import KMeans
    from sklearn.mixture import GaussianMixture
    from threadpoolctl import threadpool_limits

    # Threads would add in an order of their own, and ranks must find the same centres.
    # scikit-learn warns where rows coincide, which only leaves a cluster empty.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        if kind == "kmeans":
            means = KMeans(count, n_init=3, random_state=seed).fit(points)
            return {"centres": means.cluster_centers_}
        mixture = GaussianMixture(
            count, covariance_type="diag", reg_covar=_LEAST_VARIANCE, random_state=seed
        ).fit(points)
    variances = mixture.covariances_
    biases = np.log(mixture.weights_) - np.log(variances).sum(-1) / 2
    return {"centres": mixture.means_, "precisions": 0.5 / variances, "biases": biases}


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
        # The members of a pack differ in their number of clusters.
        self.register_load_state_dict_pre_hook(take_stored_shapes(self._buffers))  # type: ignore[no-untyped-call]

    def forward(self, codes: Tensor, label: Tensor | int) -> Tensor:
        """[rows, clusters]. It stays soft, so that a gradient reaches the codes."""
        return self.logits(codes, label).softmax(-1)

    def logits(self, codes: Tensor, label: Tensor | int) -> Tensor:
        offsets = codes.unsqueeze(-2) - self.centres[label]
        return self.biases[label] - (self.precisions[label] * offsets.square()).sum(-1)

    def fit(self, codes: Tensor, label: Tensor, kind: Clustering, seed: int) -> None:
        count = self.centres.shape[1]
        for k in label.unique().tolist():
            # Codes that are not finite fail the trial by its loss, with the usual message.
            points = codes[label == k].nan_to_num(0, 0, 0).cpu().double().numpy()
            points = points[np.random.default_rng(seed).permutation(len(points))[:_MOST_ROWS]]
            key = (hashlib.sha256(points.tobytes()).digest(), points.shape, count, kind, seed)
            if key not in _fits:
                if len(_fits) >= _MOST_FITS:
                    _fits.clear()
                _fits[key] = _fit(points, count, kind, seed)
            for name, values in _fits[key].items():
                self.get_buffer(name)[k] = torch.from_numpy(values).to(self.centres.dtype)

    def align(self, codes: Tensor, label: Tensor, scores: Tensor) -> None:
        """Renumber each class's clusters so as to maximise sum_t (sum_i alpha_it score_i)^2.

        That is a sum of products of two classes' totals, so by the rearrangement inequality it is
        largest when all classes sort their clusters by total. No search is needed.
        """
        for k in range(len(self.centres)):
            own = label == k
            order = (self(codes[own], k) * scores[own, None]).sum(0).argsort(stable=True)
            for values in (self.centres, self.precisions, self.biases):
                values[k] = values[k, order]
