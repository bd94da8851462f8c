import subprocess
import sys

import pytest

from ray_ood.backend import fork_client

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Workers are forked only on Linux.")


def test_without_a_server_the_client_runs_the_workers_command_itself(tmp_path):
    line = [sys.executable, "-I", "-S", fork_client.__file__, str(tmp_path / "gone.sock")]
    done = subprocess.run([*line, sys.executable, "-c", "print('ran')"], capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"ran\n")


@pytest.mark.slow
def test_workers_begin_with_torch_and_with_their_own_environment_and_random_numbers(ray_cluster):
    import ray

    @ray.remote(num_cpus=0, max_calls=1)
    def look():
        import os
        import sys

        is_warm = "ray_ood.backend.trainable" in sys.modules
        import numpy as np
        import torch

        asks_for_token = ray._raylet.get_authentication_mode()
        return (
            is_warm,
            os.environ.get("WORD"),
            asks_for_token,
            np.random.rand(),
            torch.rand(()).item(),
        )

    def started_with(**variables):
        return ray.get(look.options(runtime_env={"env_vars": variables}).remote())

    first, second = started_with(WORD="one"), started_with(WORD="two")
    token = ray._raylet.AuthenticationMode.TOKEN
    assert (first[:3], second[:3]) == ((True, "one", token), (True, "two", token))
    assert first[3] != second[3] and first[4] != second[4]
    # Python reads this one as it starts, so that worker is a new process.
    assert started_with(WORD="new", PYTHONHASHSEED="1")[:3] == (False, "new", token)
