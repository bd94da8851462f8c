"""The gradient of a `WeightedLoss` for a pack of heads, in closed form.

A head's step is a few small matrix products. Beside those, each of torch's other operations and
autograd's own work count, so there are as few of them here as can be.
"""

import torch
from torch import Tensor, nn

from ray_ood.methods.step import Step, WeightedLoss
from ray_ood.models.classifier import Classifier, shared_product


class HeadGradients:
    """It holds views of the model's parameters, so a pack that is narrowed needs a new one."""

    def __init__(self, model: Classifier) -> None:
        self.encoder, self.parameters = model.encoder, model.head.layers()
        self.layers = [(w.detach(), b.detach().unsqueeze(-1)) for w, b in self.parameters]
        last = self.layers[-1]
        # With two classes only the gap between their logits matters, at half the cost.
        self.by_class = [values.split(1, -2) for values in last] if last[0].shape[-2] == 2 else []
        self.signs = last[0].new_tensor([-1, 1])

    def backward(self, loss: WeightedLoss, step: Step, inputs: Tensor) -> Tensor:
        """Leave the gradients in the parameters, and return each member's loss."""
        *hidden, last = self.layers
        # Each layer's inputs, with the rows along the last axis.
        read = [self.encoder(inputs).T]
        for weight, bias in hidden:
            read.append(_times(weight, read[-1]).add_(bias).relu_())
        weight, bias = [second - first for first, second in self.by_class] or last
        logits = _times(weight, read[-1]).add_(bias)
        if self.by_class:
            losses, slopes = _logistic(logits, self.signs.index_select(0, step.label))
        else:
            losses, slopes = _softmax(logits, step.label)
        weights = loss.row_weights(losses, step)
        slopes *= weights.unsqueeze(-2)

        for index in reversed(range(len(self.layers))):
            is_gap = bool(self.by_class) and index == len(hidden)
            of_weight, of_bias = _times(slopes, read[index].mT), slopes.sum(-1)
            if is_gap:
                of_weight, of_bias = of_weight * self.signs.unsqueeze(-1), of_bias * self.signs
            self.parameters[index][0].grad, self.parameters[index][1].grad = of_weight, of_bias
            if index:
                earlier = weight.mT * slopes if is_gap else self.layers[index][0].mT @ slopes
                slopes = torch.ops.aten.threshold_backward.default(earlier, read[index], 0)
        return (weights * losses).sum(-1)


def _times(own: Tensor, other: Tensor) -> Tensor:
    """The matrix product, where `other` is each member's own or is shared by all."""
    return shared_product(own, other) if other.ndim == 2 else torch.bmm(own, other)


def _logistic(gaps: Tensor, sign: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its derivative by the gap between two logits [members, 1, rows]."""
    log_probability = nn.functional.logsigmoid(gaps.mul_(sign))
    slopes = log_probability.expm1().mul_(sign)
    return log_probability.squeeze(-2).neg_(), slopes


def _softmax(logits: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its derivatives by the logits [members, classes, rows]."""
    log_probabilities, true = logits.log_softmax(-2), label.expand(len(logits), 1, -1)
    losses = log_probabilities.gather(-2, true).squeeze(-2).neg_()
    slopes = log_probabilities.exp_()
    return losses, slopes.scatter_add_(-2, true, slopes.new_full(true.shape, -1))
