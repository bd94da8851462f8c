"""The first trials of a search: methods' settings that did well across our benchmarks.

`make bench ONLY=priors` found them, on digits, the toy problem, Adult and Colored MNIST.
"""

from ray_ood.training.study import Params, Study

PRIORS: dict[str, list[Params]] = {
    "rcsv": [
        {"lambda": 0.56, "rho": 0.00085, "gamma": 0.95},
        {"lambda": 2.2, "rho": 7.4e-05, "gamma": 0.35},
        {"lambda": 2.9, "rho": 0.017, "gamma": 0.82},
    ],
    "rcsv_u": [
        {"lambda": 4.7, "rho": 1.6e-05, "gamma": 0.86},
        {"lambda": 0.018, "rho": 0.00035, "gamma": 0.27},
        {"lambda": 2.2, "rho": 7.4e-05, "gamma": 0.35},
    ],
    "group_dro": [
        {"eta": 0.006, "adjustment": 0.36},
        {"eta": 0.07, "adjustment": 1.9},
        {"eta": 0.019, "adjustment": 3.3},
    ],
}
_MOST_ROUNDS = 3


def prior_points(study: Study, most: int) -> list[Params]:
    """Up to `most` points, with the values that lie inside the study's ranges.

    The sampler fills in the other ranges, so a point that leaves some open is tried several times.
    """
    ranges = study.ranges
    points = [
        {key: value for key, value in prior.items() if key in ranges and value in ranges[key]}
        for prior in PRIORS.get(study.method, ())
    ]
    again = [point for point in points if point.keys() < ranges.keys()] * (_MOST_ROUNDS - 1)
    return [point for point in [*points, *again] if point][:most]
