"""The recipe that Colored MNIST and Punctuated SST-2 share: a noisy label, and a mark for it."""

from collections.abc import Sequence

import numpy as np

SELECTION_NOTE = (
    "Validation holds rows of the test environment, as is the custom on this benchmark, so the "
    "settings and the step were chosen with its help."
)


def environment_name(flip: float) -> str:
    return f"e={flip:g}"


def mark_rows(
    truth: np.ndarray,
    label_noise: float,
    flips: Sequence[float],
    environments: Sequence[float],
    generator: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's label, mark and environment, the last as a place in `environments`.

    The rows are cut into one equal run for each e in `flips`. The label is `truth`, flipped with
    probability `label_noise`; the mark is that label, flipped with probability e.
    """
    run = np.arange(len(truth)) * len(flips) // len(truth)
    label = truth ^ (generator.random(len(truth)) < label_noise)
    mark = label ^ (generator.random(len(truth)) < np.array(flips)[run])
    return label, mark, np.array([environments.index(flip) for flip in flips])[run]
