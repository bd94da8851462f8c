"""Risks and penalties over environments, which IRM, V-REx and AIL share.

`member` is [rows, environments]: each row's weight in each environment, hard or soft. Values for
each row are [..., rows], and results have their leading shape. `member` may have that shape in
front too.
"""

import torch
from torch import Tensor


def slopes(logits: Tensor, label: Tensor) -> Tensor:
    """Each row's d/dw loss(w * logits) at w = 1, which is sum_k (p_k - [k = y]) logit_k."""
    by_class = logits.mT
    true = by_class.gather(-2, label.expand(*logits.shape[:-2], 1, -1))
    return (by_class.softmax(-2) * (by_class - true)).sum(-2)


def weighted_sums(values: Tensor, member: Tensor) -> Tensor:
    """The sum of each environment's rows, [..., environments]."""
    return values @ member if member.ndim == 2 else (member.mT * values.unsqueeze(-2)).sum(-1)


def _sizes(member: Tensor) -> Tensor:
    """The rows that belong most to each environment. Soft weights alone do not fill one."""
    weight, home = member.mT.max(-2)
    sizes = home.new_zeros(*member.shape[:-2], member.shape[-1])
    return sizes.scatter_add_(-1, home, (weight > 0).long())


def _mean_over(values: Tensor, present: Tensor) -> Tensor:
    return (values * present).sum(-1) / present.sum(-1).clamp_min(1)


def _means(values: Tensor, member: Tensor) -> tuple[Tensor, Tensor]:
    """Each environment's weighted mean, and which environments are not empty."""
    present = _sizes(member) > 0
    return weighted_sums(values, member) / torch.where(present, member.sum(-2), 1), present


def mean_risk(losses: Tensor, member: Tensor) -> Tensor:
    """The mean over environments of each one's mean loss."""
    return _mean_over(*_means(losses, member))


def risk_variance(losses: Tensor, member: Tensor) -> Tensor:
    """Krueger et al. 2021: the variance of the environments' risks."""
    risks, present = _means(losses, member)
    return _mean_over((risks - _mean_over(risks, present).unsqueeze(-1)).square(), present)


def squared_gradient(slope: Tensor, member: Tensor, whole_split: bool) -> Tensor:
    """IRMv1: the mean over environments of (d/dw risk(w * logits))^2, from the rows' `slopes`.

    The square of a minibatch's mean is too large by its variance. The product of two half-batches'
    means is not, and this takes that product over every pair of distinct rows, not one halving.
    It may be negative. An environment without such a pair sits out.
    """
    if whole_split:
        means, present = _means(slope, member)
        return _mean_over(means.square(), present)
    squares = member.square()
    pairs = member.sum(-2).square() - squares.sum(-2)
    present = _sizes(member) > 1
    products = weighted_sums(slope, member).square() - weighted_sums(slope.square(), squares)
    return _mean_over(products / torch.where(present, pairs, 1), present)
