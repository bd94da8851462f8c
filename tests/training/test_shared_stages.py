import pytest

from ray_ood.io.storage import Folder
from ray_ood.training.context import JobContext
from ray_ood.training.loop import Loop
from tests.methods.test_ail import SMALL, stages_run
from tests.support import assert_same, make_loop, make_trial, trace, tune_here

# A method, its first stage, a setting which that does not read, and a change to one that it does.
STAGED = [
    ("jtt", {}, "identify", "weight", {"first": 0.3}),
    ("afr", {"refit_steps": 4}, "erm", "gamma", {"share": 0.4}),
    ("ail", SMALL, "warmup", "lambda", {"warmup": 0.25}),
]


@pytest.mark.parametrize(("method", "entry", "stage", "later", "earlier"), STAGED)
def test_trials_that_agree_on_a_first_stage_train_it_once(
    method, entry, stage, later, earlier, features, tmp_path, monkeypatch
):
    def loop(rates, context=None, **changed):
        trials = [
            make_trial(method, **entry | {later: 2.0 + place} | changed, optimizer={"lr": rate})
            for place, rate in enumerate(rates)
        ]
        return Loop(trials, features, make_loop(trials[0], features).board.rule, context=context)

    def recording(self, own, step, forward, backward=Loop.backward):
        sizes.update([len(self.learner.trials)] * (own.name == stage))
        return backward(self, own, step, forward)

    context = JobContext(shared_stages=Folder.at(tmp_path), shares_classifier=True)
    rates, sizes = [0.1, 0.2, 0.1, 0.1], set()
    unshared = loop(rates).run()
    monkeypatch.setattr(Loop, "backward", recording)
    assert_same(loop(rates, context).run().best_weights, unshared.best_weights, 1e-12)
    assert sizes == {2}
    assert stage not in stages_run(trace(loop([0.2, 0.1], context)))
    assert stage in stages_run(trace(loop([0.3, 0.4], context)))
    for changed in (earlier, {"sampler": "class_balanced"}, {"training": {"steps": 7}}):
        assert stage in stages_run(trace(loop([0.2, 0.1], context, **changed)))


def test_a_shared_stage_reports_leaves_off_and_resumes_like_any_other(features, tmp_path):
    trials = [make_trial("jtt", weight=weight, first=1.0) for weight in (2.0, 3.0)]
    rule, reports, steps = make_loop(trials[0], features).board.rule, [], []
    context = JobContext(
        report=reports.append,
        report_seconds=0,
        checkpoints=Folder.at(tmp_path / "job"),
        stop_at=0,
        shared_stages=Folder.at(tmp_path / "stages"),
        shares_classifier=True,
    )
    while (board := Loop(trials, features, rule, context=context).run()).running:
        steps.append(reports[-1].done)
    assert 0 < steps[0] < 0.5 and steps == sorted(set(steps))
    assert_same(board.best_weights, Loop(trials, features, rule).run().best_weights, 1e-12)


@pytest.mark.parametrize(("rate", "stored"), [(0.01, 1), ({"loguniform": [1e-3, 1e-1]}, 0)])
def test_a_search_stores_a_classifier_only_where_trials_can_agree(
    rate, stored, features, tmp_path, monkeypatch
):
    written, write = [], Folder.write
    monkeypatch.setattr(Folder, "write", lambda *a, **k: (written.append(a[1]), write(*a, **k))[1])
    experiment = {
        "data": features.folder.uri,
        "methods": {"jtt": {"first": 0.5}},
        "optimizer": {"lr": rate},
        "training": {"steps": 4, "evaluations": 1},
        "search": {"trials": 8, "seeds": 1, "stop_on_ties": False},
    }
    tune_here(experiment, tmp_path / "run")
    assert sum(name.startswith("identify-") for name in written) == stored
