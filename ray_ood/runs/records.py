"""The record of a trial: written once, and the truth from which a search is rebuilt."""

import time
from dataclasses import dataclass, field
from typing import Any

from ray_ood.io.storage import Folder
from ray_ood.training.trial import TrialResult

FORMAT = ROWS_FORMAT = 1
ASKED, RECORDS, FAILURE = "asked.json", "records.json", "failure.json"
MODEL = "model"
# The trainings that a job has finished, of those that each leave one domain out.
LEFT_OUT = "left-out.json"
# Beside a model that was fitted on validation rows: see `Method.held_out`.
HELD_OUT_LOGITS = "held-out.safetensors"
LOGITS, TRAIN_LOGITS = "logits.parquet", "train-logits.parquet"


@dataclass(frozen=True)
class Record:
    number: int
    params: dict[str, Any]
    outcome: TrialResult
    # The job's time, shared equally among the trials of a pack.
    seconds: float = 0.0
    ended: float = field(default_factory=time.time)
    # Whether it lies inside its study's present ranges, and so can win. This is not stored.
    eligible: bool = field(default=True, kw_only=True)


def member_model(number: int) -> str:
    return f"{MODEL}-{number:05d}"


def write_records(folder: Folder, records: list[Record]) -> None:
    documents = [vars(record) | {"outcome": vars(record.outcome)} for record in records]
    for document in documents:
        del document["eligible"]
    folder.write_json(RECORDS, FORMAT, {"trials": documents}, indent=None)


def read_records(folder: Folder) -> list[Record]:
    document = folder.read_json(RECORDS, FORMAT)
    try:
        return [Record(**e | {"outcome": TrialResult(**e["outcome"])}) for e in document["trials"]]
    except (KeyError, TypeError) as error:  # Only a file without a checksum gets this far.
        raise folder.damaged(RECORDS, "it does not list trials") from error


def ranked(records: list[Record], outside: bool = False) -> list[Record]:
    """The highest rank first; the earliest trial on a tie.

    A failed trial has no place. One outside the present ranges has one only with `outside`.
    """
    scored = [r for r in records if r.outcome.rank is not None and (r.eligible or outside)]
    return sorted(scored, key=lambda record: (record.outcome.rank, -record.number), reverse=True)


def best_record(records: list[Record]) -> Record | None:
    return next(iter(ranked(records)), None)
