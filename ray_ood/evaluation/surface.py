"""A Gaussian process of a study's scores over its settings, from which their effects are read.

A score is seen at each rung of early stopping that its trial reached, and at the end. Each of
these levels has its own mean, so a stopped trial is only ever compared with others at its rung.
The covariance of two scores, at settings x and x' and at levels that lie d apart, is

    r^d (s^2 Matern(x, x') + a^2 sum_j RBF(x_j, x'_j)) + n^2 q^d [if they are of one trial].

The Matern term has a length for each setting, and finds those that matter much. The sum has one
fixed size for all settings, so that a setting is never taken to do nothing for want of trials.
"""

from collections.abc import Sequence

import numpy as np

# In points. Further than this below the top, scores are taken on a logarithmic scale: a trial that
# collapsed then says little about differences of a point or two near the winner.
_KNEE = 4.0
_ADDED_SIZE, _ADDED_LENGTH = 1.5, 0.6
_LEVEL_VARIANCE = 100.0
# Of Student's t for the noise, since a few trials always land far from their neighbours.
_FREEDOM = 4.0
_LEAST_NOISE = 0.15
# The normal priors of log s, log n, logit r and logit q, and of each log length.
_PRIORS = [(1.0, 1.0), (0.0, 1.0), (2.5, 1.0), (0.5, 1.0)]
_LENGTH_PRIOR = (1.0, 1.5)
_ROUNDS, _STEPS = 2, 25


def _compressed(points: np.ndarray) -> np.ndarray:
    return np.asarray(np.where(points < 0, -_KNEE * np.log1p(np.abs(points) / _KNEE), points))


def _expanded(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.where(values < 0, -_KNEE * np.expm1(np.abs(values) / _KNEE), values))


class Surface:
    """`places` is [trials, settings]: from 0 to 1 in a range, or the index of an unordered option.

    `scores` has each trial's scores in points, by level. The last level is the end of training.
    """

    def __init__(
        self, places: np.ndarray, unordered: np.ndarray, scores: Sequence[dict[int, float]]
    ) -> None:
        self.unordered = unordered
        seen = np.array([(t, *pair) for t, own in enumerate(scores) for pair in own.items()])
        self._trial, self._level, points = seen[:, 0].astype(int), seen[:, 1], seen[:, 2]
        self._places = places[self._trial]
        self._is_same_level = self._level[:, None] == self._level
        self._values = _compressed(points - np.where(self._is_same_level, points, -np.inf).max(1))
        self._apart = np.abs(self._level[:, None] - self._level)
        self._squares = self._distances(self._places, self._places)
        self._added = self._sum_kernel(self._squares)
        self._noise_scale = np.ones(len(points))
        self._fit()

    def _distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Squared, as [settings, first, second]."""
        gaps = first.T[:, :, None] - second.T[:, None, :]
        return np.asarray(np.where(self.unordered[:, None, None], gaps != 0, gaps**2))

    @staticmethod
    def _sum_kernel(squares: np.ndarray) -> np.ndarray:
        return np.asarray(_ADDED_SIZE**2 * np.exp(-squares / (2 * _ADDED_LENGTH**2)).sum(0))

    def _matern(self, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The kernel, and the factor that its derivatives by the log lengths share."""
        reach = np.sqrt(5 * np.tensordot(np.exp(-2 * self._logs[4:]), squares, 1))
        decay = np.exp(2 * self._logs[0] - reach)
        return (1 + reach + reach**2 / 3) * decay, 5 / 3 * (1 + reach) * decay

    def _cost(self, logs: np.ndarray) -> tuple[float, np.ndarray]:
        """Minus the log posterior of the kernel's parameters, and its gradient."""
        from scipy.linalg import cho_factor, cho_solve

        self._logs = logs
        r, q = 1 / (1 + np.exp(-logs[2:4]))
        (matern, slope), fading = self._matern(self._squares), r**self._apart
        signal, scale = fading * (matern + self._added), np.exp(logs[1]) * self._noise_scale
        noise = (self._trial[:, None] == self._trial) * np.outer(scale, scale) * q**self._apart
        floor = _LEAST_NOISE**2 * np.eye(len(scale))
        factor = cho_factor(signal + noise + floor + _LEVEL_VARIANCE * self._is_same_level)
        self._inverse = cho_solve(factor, np.eye(len(scale)))
        self._weights = self._inverse @ self._values
        change = (self._inverse - np.outer(self._weights, self._weights)) / 2
        parts = [2 * fading * matern, 2 * noise]
        parts += [signal * self._apart * (1 - r), noise * self._apart * (1 - q)]
        lengths = np.tensordot(self._squares, change * fading * slope) * np.exp(-2 * logs[4:])
        gradient = np.array([*((change * part).sum() for part in parts), *lengths])
        mean, spread = self._priors.T
        cost = self._values @ self._weights / 2 + np.log(factor[0].diagonal()).sum()
        prior = np.square((logs - mean) / spread).sum() / 2
        return float(cost + prior), gradient + (logs - mean) / spread**2

    def _fit(self) -> None:
        from scipy.optimize import minimize

        self._priors = np.array([*_PRIORS, *[_LENGTH_PRIOR] * len(self.unordered)])
        logs, bounds = self._priors[:, 0], [(-3, 6)] * len(self._priors)
        for turn in range(_ROUNDS):
            if turn:
                self._discount_outliers()
            options = {"maxfun": _STEPS, "ftol": 1e-4}
            logs = minimize(self._cost, logs, jac=True, bounds=bounds, options=options).x
            self._cost(logs)

    def _discount_outliers(self) -> None:
        """A score that the others predict badly gets more noise, as under Student's t."""
        squared_errors = self._weights**2 / self._inverse.diagonal()
        self._noise_scale = np.sqrt((_FREEDOM + squared_errors) / (_FREEDOM + 1))

    def draws(self, places: np.ndarray, count: int) -> np.ndarray:
        """Likely final scores at `places`, as [count, places], in points from the best one seen."""
        squares, own = self._distances(places, self._places), self._distances(places, places)
        apart = self._level.max() - self._level
        cross = self._matern(squares)[0] + self._sum_kernel(squares)
        cross = cross / (1 + np.exp(-self._logs[2])) ** apart + _LEVEL_VARIANCE * (apart == 0)
        prior = self._matern(own)[0] + self._sum_kernel(own) + _LEVEL_VARIANCE
        covariance = prior - cross @ self._inverse @ cross.T
        values = np.random.default_rng(0).multivariate_normal(
            cross @ self._weights, covariance, count, check_valid="ignore", method="eigh"
        )
        return _expanded(values)
