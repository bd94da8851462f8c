"""The files that we write in a run's folders. Nothing else there is ever deleted."""

import re

from ray_ood.io.storage import Folder
from ray_ood.models.description import DESCRIPTION, WEIGHTS
from ray_ood.models.plugged import CODE
from ray_ood.runs.records import (
    ASKED,
    FAILURE,
    HELD_OUT_LOGITS,
    LEFT_OUT,
    LOGITS,
    MODEL,
    RECORDS,
    TRAIN_LOGITS,
)
from ray_ood.training.checkpoint import FILE as CHECKPOINT

START, START_FORMAT = "start.json", 1
TRACKING = "tracking.json"
# The best trial's own weights, which a winner keeps once it has been an average.
BEST_ALONE = "best-alone.safetensors"
ENVIRONMENTS, FINDER = "environments.parquet", "finder.safetensors"
# A model is whole only while it has its description, so that is written last and deleted first.
MODEL_FILES = (WEIGHTS, BEST_ALONE, FINDER, CODE, DESCRIPTION)
# What training says about single rows, and what scoring does.
TRAINED_ROWS = (HELD_OUT_LOGITS, ENVIRONMENTS)
ROW_FILES = (LOGITS, TRAIN_LOGITS, *TRAINED_ROWS)

SEARCH_JOB = r"\d{5,}"
FINAL_JOB = r"(seed-\d+|(partners|finalists)-\d+-[0-9a-f]{12}|best)"
ABLATION, ABLATION_JOB = "ablation", r"\d+-[0-9a-f]{12}"
FINALS = r"(winner-\d{5,}|finalists)"


def one_of(*names: str) -> str:
    return f"({'|'.join(map(re.escape, names))})"


# Patterns for `Folder.delete_matching`.
IN_MODEL = one_of(*MODEL_FILES, *ROW_FILES)
IN_JOB = rf"({one_of(ASKED, RECORDS, FAILURE, CHECKPOINT, LEFT_OUT)}|{MODEL}(-\d+)?/{IN_MODEL})"
IN_FINALS = rf"({FAILURE}|{FINAL_JOB}/{IN_JOB})"
_JOBS = f"({SEARCH_JOB}|{ABLATION}/{ABLATION_JOB})"
IN_STUDY = f"({one_of(TRACKING)}|{_JOBS}/{IN_JOB}|{FINALS}/{IN_FINALS})"


def has_model(folder: Folder) -> bool:
    return folder.has(DESCRIPTION) and folder.has(WEIGHTS)


def delete_model(folder: Folder) -> None:
    folder.delete(DESCRIPTION)
    folder.delete_matching(IN_MODEL)


def delete_job(folder: Folder) -> None:
    """Its records go first, since a job that has them is taken to have its model."""
    folder.delete(RECORDS)
    folder.delete_matching(IN_JOB)
