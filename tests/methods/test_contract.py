"""Every method keeps the contract, and each check catches a method that does not.

The check on workers is in tests/backend/test_workers.py, which starts Ray already.
"""

import pytest
from typer.testing import CliRunner

import ray_ood
from ray_ood.cli import app
from ray_ood.io.storage import Folder
from ray_ood.methods import METHODS
from ray_ood.training.contract.checks import CHECKS
from ray_ood.training.contract.subject import CheckFailed, Subject
from tests.methods.faulty import faulty
from tests.support import ROOT


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return Folder.at(tmp_path_factory.mktemp("contract"))


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("method", METHODS)
def test_every_method_keeps_the_contract(method, check, home):
    applies = check != "packs without change" or METHODS[method].for_packs().PACKED is not None
    assert CHECKS[check](Subject.of(method, {}, home)) == applies


@pytest.mark.parametrize(
    ("check", "loss", "message"),
    [
        ("learns", "-losses.mean(-1)", "and needs 80%"),
        ("learns", "losses.mean(-1) / 0", "NaN or infinity"),
        ("handles three classes", "(losses * (step.label < 2)).mean(-1)", "the worst has 0%"),
        (
            "reads only declared labels",
            "losses.mean(-1) * (1 + len(self.task.labels.attributes))",
            "gradient.train.0 differs. List every label that it reads in `needs`",
        ),
        ("resumes exactly", "losses.mean(-1) / self.calls", "step 3 of the stage 'train'"),
        (
            "allows micro-batches",
            "step.map(lambda share: step.model(share.inputs).softmax(-2)).square().mean((-2, -1))",
            "must depend on no other row",
        ),
        ("packs without change", "losses.mean(-1) ** self.config.power", "not `self.config`"),
        ("packs without change", "losses.mean(-1) / losses.detach().mean()", "NaN"),
    ],
)
def test_a_check_catches_a_method_that_breaks_it(check, loss, message, home, tmp_path):
    with pytest.raises(CheckFailed, match=message):
        CHECKS[check](Subject.of(faulty(tmp_path, loss), {}, home))


@pytest.mark.slow
def test_the_command_passes_the_example_and_names_what_another_method_breaks(tmp_path):
    example = f"{ROOT}/examples/own_method.py:SpectralDecoupling"
    results = ray_ood.check(example, ["strength=0.01"], workers=0)
    assert list(results.values()) == ["yes"] * 5 + ["does not apply", "yes"]
    result = CliRunner().invoke(app, ["check", faulty(tmp_path, "losses.mean(-1) / self.calls")])
    assert "failed these checks: resumes exactly." in str(result.exception)
    assert "agrees on 2 workers: not tried" in result.output
