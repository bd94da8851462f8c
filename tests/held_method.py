"""A method that waits in mid-course, so that a test can take its node away at a known step."""

import os
import time
from pathlib import Path

from ray_ood.methods.erm import ERM

HELD_AT_STEP = 7


class Held(ERM):
    """ERM that logs its steps in the folder $STEPS, and waits at one until that has a file `go`."""

    PACKED = ()

    def loss(self, step):
        if folder := os.environ.get("STEPS"):
            with Path(folder, f"{os.getpid()}.log").open("a") as log:
                print(step.index, file=log)
            while step.index == HELD_AT_STEP and not Path(folder, "go").exists():
                time.sleep(0.1)
        return super().loss(step)
