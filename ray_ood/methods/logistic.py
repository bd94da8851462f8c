"""Logistic regression on the last layer's inputs: the usual baseline on frozen features."""

import warnings

import numpy as np
import torch

from ray_ood.config.settings import setting
from ray_ood.methods.base import SplitRunner, Stage
from ray_ood.methods.refitting import Refitting


class Logistic(Refitting):
    """Fits the last layer with scikit-learn's logistic regression. It needs no search."""

    class Config(Refitting.Config):
        # scikit-learn's C: the smaller, the stronger the penalty.
        c: float = setting(1.0, gt=0)

    def stages(self) -> list[Stage]:
        erm = self.first_stage(needed=self.task.hidden_learns)
        return [erm, Stage(erm.loss, {}, name="refit", steps=0, moves=(), begin=self.refit)]

    @torch.no_grad()
    def refit(self, runner: SplitRunner) -> None:
        from sklearn.linear_model import LogisticRegression

        labels, head = self.task.labels, runner.model.head
        vectors = self.last_inputs(runner, "train").cpu().double().numpy()
        if not np.isfinite(vectors).all():  # The first stage diverged, which scoring will report.
            return
        fit = LogisticRegression(C=self.config.c, max_iter=1000)
        with warnings.catch_warnings(action="ignore"):  # A large C converges slowly.
            fit.fit(vectors, labels.label, labels.weights())
        # With two classes, the first one's logit stays 0. A class without rows is never predicted.
        fitted = np.zeros((len(labels.classes), vectors.shape[1] + 1))
        fitted[labels.class_counts() == 0, -1] = -1e4
        fitted[fit.classes_[-len(fit.coef_) :]] = np.column_stack([fit.coef_, fit.intercept_])
        layer = torch.from_numpy(fitted).to(head.biases[-1].dtype)
        head.weights[-1].copy_(layer[:, :-1])
        head.biases[-1].copy_(layer[:, -1])
