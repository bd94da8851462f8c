"""S3 as it really behaves, against SeaweedFS in a namespace that has no route out."""

import json
import sys

import pytest

from tests.lab import BUCKET, lacks, open_lab, until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def s3_lab():
    """A lab with S3 and no Ray."""
    if reason := lacks("weed"):
        pytest.skip(reason)
    with open_lab() as lab:
        lab.start_s3()
        yield lab


@pytest.fixture
def client(s3_lab):
    """Runs one check of s3_client.py, and returns its output."""
    line = [sys.executable, "-m", "tests.io.s3_client"]
    return lambda check, *more: s3_lab.hub.run(*line, check, BUCKET, *more)


@pytest.mark.parametrize(
    "check",
    [
        "interrupted_writes_are_whole",
        "a_write_may_be_interrupted_anywhere",
        "replaced_objects_are_read_again",
        "an_expired_token_is_refused_at_once",
    ],
)
def test_reads_and_writes(client, check):
    assert "Traceback" not in client(check)


def test_sigterm_at_50_seeded_moments_leaves_a_run_that_continues(client, features):
    output = client("a_search_continues_after_sigterm", features.folder.uri)
    assert json.loads(output.splitlines()[-1])["stopped"] == 50
    assert "Traceback" not in output and "Error" not in output and "damaged" not in output


def test_s3_may_be_away_for_a_while_but_must_let_us_in(s3_lab):
    script = (
        "import sys; from ray_ood.io.storage import Folder; import os, time\n"
        f"folder = Folder.at('{BUCKET}/away'); folder.has('x'); print('reached', flush=True)\n"
        f"while not os.path.exists('{s3_lab.folder}/away'): time.sleep(0.05)\n"
        "print('writing', flush=True); folder.write('x', b'kept'); print(folder.read('x'))"
    )
    writer = s3_lab.hub.start(sys.executable, "-c", script)
    until(lambda: "reached" in writer.output, "a first answer")
    s3_lab.stop_s3()
    (s3_lab.folder / "away").touch()
    with pytest.raises(TimeoutError):  # Longer than the client's own retries last.
        until(lambda: writer.process.poll() is not None, "the writer to give up", seconds=7)
    s3_lab.start_s3()
    assert "b'kept'" in writer.check()
    refused = s3_lab.hub.ray_ood("status", f"{BUCKET}/away", AWS_SECRET_ACCESS_KEY="hunter2")
    assert refused.wait() == 2
    assert "credentials" in refused.output and "hunter2" not in refused.output
