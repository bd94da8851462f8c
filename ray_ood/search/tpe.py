"""Optuna's TPE sampler, which can draw several points from one fit of its densities."""

from collections import deque
from typing import Any

import numpy as np
import optuna
from optuna.samplers._tpe import _truncnorm

from ray_ood.io.process_state import replaced

# For each point. Optuna's default of 24 is cheaper, and 64 did better in our searches.
_CANDIDATES, _CANDIDATES_IN_A_BATCH = 64, 24


class BatchTPE(optuna.samplers.TPESampler):
    """Each of `together` points is the best of its own candidates, as one point of TPE is.

    It uses names that are private to Optuna 5.1.
    """

    def __init__(self, together: int, random_trials: int, seed: int) -> None:
        self.candidates = _CANDIDATES if together == 1 else _CANDIDATES_IN_A_BATCH
        super().__init__(
            n_startup_trials=random_trials,
            n_ei_candidates=self.candidates * together,
            multivariate=True,
            constant_liar=True,
            seed=seed,
        )
        self.drawn: deque[dict[str, float]] = deque()

    def _compute_acquisition_func(
        self, samples: dict[str, np.ndarray], *densities: Any, **named: Any
    ) -> np.ndarray:
        values = super()._compute_acquisition_func(samples, *densities, **named)
        firsts = np.arange(0, len(values), self.candidates)
        best = firsts + values.reshape(len(firsts), -1).argmax(1)
        # Optuna itself takes the best of all.
        others = (place for place in best if place != values.argmax())
        self.drawn = deque({key: own[at].item() for key, own in samples.items()} for at in others)
        return values

    def _sample(self, study: Any, trial: Any, search_space: dict[str, Any]) -> dict[str, Any]:
        if not self.drawn or self.drawn[0].keys() != search_space.keys():
            from scipy.special import log_ndtr

            # To do without SciPy, Optuna has this in pure Python, and spends half its time there.
            with replaced(_truncnorm, "_log_ndtr", log_ndtr):
                return super()._sample(study, trial, search_space)
        point = self.drawn.popleft()
        return {key: search_space[key].to_external_repr(value) for key, value in point.items()}
