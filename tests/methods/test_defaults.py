"""Every method learns at its defaults, and a stored run keeps the defaults that it began with."""

import pytest

import ray_ood
from ray_ood.methods import METHODS
from ray_ood.runs.defaults import FORMER_DEFAULTS
from ray_ood.runs.experiment import Experiment
from ray_ood.search.preflight import open_data
from ray_ood.training.context import JobContext
from tests.support import make_loop

TINY = {"training.steps": 2, "training.evaluations": 1, "resources.ray": False}


class Learned(Exception):
    """Ends the training early, which keeps the test short."""


def stop_once_learned(progress):
    if progress.best and progress.best > 0.54:  # The colour is right on half of these rows.
        raise Learned


@pytest.fixture(scope="module")
def demo():
    return open_data(Experiment.load("demo"))[1]


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_the_defaults_beat_the_colour_alone(method, demo):
    trial = Experiment.load("demo", [method]).studies[0].trial({})
    with pytest.raises(Learned):
        make_loop(trial, demo, context=JobContext(evaluated=stop_once_learned)).run()


@pytest.mark.parametrize("method", FORMER_DEFAULTS)
def test_train_continues_a_run_at_the_former_defaults(method, tmp_path):
    def train(**settings):
        overrides = TINY | {f"methods.{method}.{key}": value for key, value in settings.items()}
        results = ray_ood.train("demo", out=tmp_path, method=method, overrides=overrides)
        return results["methods"][method]

    former = FORMER_DEFAULTS[method]
    begun = train(**former)
    assert former.items() <= begun["config"].items()
    assert train() == begun
    with pytest.raises(ray_ood.UserError, match="cannot be continued"):
        train(**dict.fromkeys(former, 7))
