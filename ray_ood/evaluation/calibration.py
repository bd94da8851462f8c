"""Calibrates logits into probabilities, and measures how well they are calibrated."""

import numpy as np

BINS = 10
# The fit has a Gaussian prior. Without it, a model that makes no mistake would get infinite logits.
_PRIOR_VARIANCE = 25.0
# Above zero, so that calibration never reverses a ranking.
_LEAST_SLOPE = 1e-3


def fit_calibration(
    logits: np.ndarray, label: np.ndarray, weight: np.ndarray | None = None
) -> tuple[float, tuple[float, ...]]:
    """The scale s and biases b that make softmax(s * logits + b) most likely.

    With two classes this is Platt's scaling. A temperature alone could not undo the shift in the
    classes' shares that balanced batches cause.
    """
    from scipy import optimize, special

    centred = logits - logits.mean(-1, keepdims=True, dtype=np.float64)
    centres = centred.mean(0)
    spread = float((centred - centres).std()) or 1.0
    standard, rows = (centred - centres) / spread, np.arange(len(label))
    weight = np.ones(len(label)) if weight is None else weight / weight.mean()

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        logs = special.log_softmax(point[0] * standard + point[1:], axis=-1)
        residual = np.exp(logs)
        residual[rows, label] -= 1
        residual *= weight[:, None]
        value = point @ point / (2 * _PRIOR_VARIANCE) - (weight * logs[rows, label]).sum()
        gradient = np.append(np.vdot(residual, standard), residual.sum(0)) + point / _PRIOR_VARIANCE
        return value / len(label), gradient / len(label)

    start = np.append(1.0, np.zeros(len(centres)))
    bounds = [(_LEAST_SLOPE, None)] + [(None, None)] * len(centres)
    point = optimize.minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds).x
    scale = float(point[0] / spread)
    return scale, tuple((point[1:] - scale * centres).tolist())


def calibration_error(
    probability: np.ndarray, happened: np.ndarray, weight: np.ndarray | None = None
) -> float:
    """The mean gap between probability and frequency, in bins of equally many rows (ECE).

    Bins of equal width would put nearly every row of a rare class into the first.
    """
    edges = np.quantile(probability, np.arange(1, BINS) / BINS, method="lower")
    weight = np.ones(len(probability)) if weight is None else weight
    gaps = np.bincount(edges.searchsorted(probability), weights=weight * (probability - happened))
    return float(np.abs(gaps).sum() / weight.sum())
