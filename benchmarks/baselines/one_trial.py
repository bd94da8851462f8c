"""One RCSV trial of a linear head: `python -m benchmarks.baselines.one_trial FEATURES SEED`."""

import random
import sys

import torch
from safetensors.torch import load_file

STEPS, BATCH, EVALUATIONS = 1500, 128, 20


def train(path: str, seed: int) -> float:
    torch.set_num_threads(1)
    draw = random.Random(seed).uniform
    weight, rho, gamma = 10 ** draw(-1, 1.5), 10 ** draw(-5, 0), draw(0.1, 1)
    data = load_file(path)
    mean, std = data["train.x"].mean(0), data["train.x"].std(0)
    x, y, group = (data["train.x"] - mean) / std, data["train.y"], data["train.group"]
    held_out = (data["validation.x"] - mean) / std
    model = torch.nn.Linear(x.shape[1], 2)
    optimizer = torch.optim.SGD(
        model.parameters(), 10 ** draw(-4.5, -2), momentum=0.9, weight_decay=10 ** draw(-3, 1)
    )
    uniform = torch.randint(len(x), (STEPS, BATCH))
    balanced = torch.multinomial(1 / group.bincount()[group], STEPS * BATCH, replacement=True)
    shares, average, best = (y.bincount() / len(y)).unsqueeze(1), None, 0.0
    for step, rows in enumerate(torch.cat([uniform, balanced.view(STEPS, BATCH)], 1), 1):
        losses = torch.nn.functional.cross_entropy(model(x[rows]), y[rows], reduction="none")
        means = group_means(losses[BATCH:], group[rows[BATCH:]]).view(2, 2)
        average = means.detach() if average is None else average.lerp(means.detach(), gamma)
        spread = (average / rho).softmax(1) - (-average / rho).softmax(1)
        optimizer.zero_grad()
        (losses[:BATCH].mean() + weight * (shares * spread * means).sum()).backward()
        optimizer.step()
        if step % (STEPS // EVALUATIONS) == 0:
            with torch.no_grad():
                right = (model(held_out).argmax(1) == data["validation.y"]).float()
            best = max(best, group_means(right, data["validation.group"]).min().item())
    return best


def group_means(values: torch.Tensor, group: torch.Tensor) -> torch.Tensor:
    return torch.zeros(4).index_add(0, group, values) / group.bincount(minlength=4).clamp_min(1)


if __name__ == "__main__":
    print(train(sys.argv[1], int(sys.argv[2])))
