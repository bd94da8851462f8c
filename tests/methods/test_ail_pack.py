import pytest

from ray_ood.io.storage import Folder
from ray_ood.training.context import JobContext
from ray_ood.training.family import family_of
from ray_ood.training.loop import Loop
from tests.methods.test_ail import ail
from tests.support import assert_same, make_loop

MEMBERS = [
    {"clusters": 5, "beta": 0.1, "lambda": 0.5, "optimizer": {"lr": 1e200, "weight_decay": 1e200}},
    {"clusters": 2, "beta": 0.0, "lambda": 3.0, "optimizer": {"lr": 0.02}},
    {"clusters": 3, "beta": 0.2, "lambda": 1.0, "optimizer": {"lr": 0.05}},
]


def fit(trials, data, context=None):
    rule = make_loop(trials[0], data).board.rule
    return family_of(trials[0].model).fit(trials, data, rule, None, context or JobContext(), None)


@pytest.mark.parametrize(
    "shared",
    [{}, {"penalty": "vrex", "clustering": "gaussian_mixture"}, {"adversarial": False}],
    ids=str,
)
def test_members_with_their_own_clusters_and_offset_end_as_they_would_alone(shared, features):
    trials = [ail(**shared, **member) for member in MEMBERS]
    assert len({trial.pack_key for trial in trials}) == 1
    pack = fit(trials, features)
    assert [outcome.status for outcome in pack.board.outcomes] == ["failed", *["complete"] * 2]
    for place in (1, 2):
        alone = fit([trials[place]], features)
        assert not alone.loop.learner.packed
        assert_same(pack.board.best_weights[place], alone.board.best_weights[0], 1e-8)
        assert_same(pack.board.outcomes[place].evaluations, alone.board.outcomes[0].evaluations)
        (ours, _), (theirs, _) = pack.findings(place), alone.findings(0)
        assert ours.count == MEMBERS[place]["clusters"]
        assert_same(vars(ours), vars(theirs), 1e-8)


def test_a_pack_resumes_after_its_member_with_the_most_clusters_has_left(features, tmp_path):
    trials = [ail(**member) for member in MEMBERS]
    whole = make_loop(trials[0], features).board.rule
    leaving_off = JobContext(checkpoints=Folder.at(tmp_path), stop_at=0)
    while (board := Loop(trials, features, whole, context=leaving_off).run()).running:
        pass
    assert_same(board.best_weights, Loop(trials, features, whole).run().best_weights, 0)
