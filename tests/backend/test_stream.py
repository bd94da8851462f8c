"""Ray Data: as the reader of a trial's rows, and as a user's source."""

import numpy as np
import pytest

import ray_ood
from ray_ood.data.feed import Feed
from ray_ood.data.sampling import Plan
from tests.own_data import make_loans, prepare
from tests.support import make_text

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def loans(tmp_path_factory):
    """A dataset and a run on it. Made before Ray starts, the run needs no worker."""
    folder = tmp_path_factory.mktemp("loans")
    dataset = prepare(make_loans(), folder / "data")
    ray_ood.train(dataset.folder.uri, out=folder / "run", overrides={"training.steps": 20})
    return dataset, folder / "run"


def test_a_ray_dataset_is_prepared_scored_and_audited_as_a_frame_is(loans, ray_cluster, tmp_path):
    import ray.data

    (dataset, run), frame = loans, make_loans()
    rows = ray.data.from_pandas([frame[:50], frame[50:70], frame[70:]])
    assert prepare(rows, tmp_path).manifest.fingerprint == dataset.manifest.fingerprint
    scored, expected = ray_ood.predict(run, rows).materialize(), ray_ood.predict(run, frame)
    found = scored.to_pandas()
    assert list(found) == list(expected)
    assert list(found["loan_id"]) == list(frame["loan_id"])
    assert list(found["probability_Yes"]) == pytest.approx(
        list(expected["probability_Yes"]), abs=1e-6
    )
    audits = [ray_ood.audit(s, label="repaid", attribute="region") for s in (scored, expected)]
    assert audits[0]["groups"] == audits[1]["groups"]


@pytest.mark.parametrize("start", [0, 137])
def test_ray_data_streams_exactly_the_planned_rows(features, ray_cluster, start):
    from ray_ood.backend.stream import read_streamed

    plan = Plan(["uniform", "group_balanced"], features.labels("train"), 7, seed=3, stage=1)
    feed = Feed(features, lambda data, blocks: read_streamed(data, blocks, 2), rank=2, world=3)
    stored = features.inputs("train", np.arange(features.rows("train")))
    expected = [stored[plan.rows(step)[[10, 11, 12, 13, 13]]] for step in range(start, 450)]
    streamed = list(feed.steps(plan, "train", range(start, 450), augment=False))
    np.testing.assert_array_equal(streamed, expected)


def test_ray_data_streams_pairs_of_texts(ray_cluster, tmp_path):
    from ray_ood.backend.stream import read_streamed

    dataset, block = make_text(tmp_path, pairs=True), ("train", np.array([5, 0, 5]), None)
    (streamed,) = read_streamed(dataset, [block])
    np.testing.assert_array_equal(streamed, dataset.inputs(*block))
