"""What a study has asked for and what came of it, as its jobs' folders say."""

import contextlib
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from ray_ood.errors import UserError
from ray_ood.io.checksums import DamagedFile
from ray_ood.io.events import note
from ray_ood.io.storage import Folder
from ray_ood.runs import own_files as own
from ray_ood.runs.changes import Space
from ray_ood.runs.records import (
    ASKED,
    FAILURE,
    FORMAT,
    MODEL,
    RECORDS,
    Record,
    best_record,
    member_model,
    ranked,
    read_records,
)
from ray_ood.training.checkpoint import FILE as CHECKPOINT
from ray_ood.training.study import Params, Study
from ray_ood.training.trial import TrialResult

# An object store takes tens of milliseconds for each file.
_READERS = 32


@dataclass(frozen=True)
class Entry:
    """One job of the search. `rungs` are the scores that it is pruned against, if it is."""

    folder: Folder
    numbers: list[int]
    params: list[dict[str, Any]]
    rungs: list[list[float]] | None

    def write(self) -> None:
        asked = {"numbers": self.numbers, "params": self.params, "rungs": self.rungs}
        self.folder.write_json(ASKED, FORMAT, asked, indent=None)

    def failed(self, cause: str) -> list[Record]:
        pairs = zip(self.numbers, self.params, strict=True)
        return [Record(number, params, TrialResult("failed", cause)) for number, params in pairs]


def _read(study: Folder, files: set[str]) -> list[tuple[Entry, list[Record] | None]]:
    """Each job that was asked for, in order, with its records if it has ended."""

    def read(name: str) -> tuple[Entry, list[Record] | None]:
        asked = (study / name).read_json(ASKED, FORMAT)
        entry = Entry(study / name, asked["numbers"], asked["params"], asked["rungs"])
        return entry, read_records(entry.folder) if f"{name}/{RECORDS}" in files else None

    with ThreadPoolExecutor(1 if study.is_local else _READERS) as pool:
        return list(pool.map(read, _jobs(files)))


def _jobs(files: set[str]) -> list[str]:
    asked = (file for file in files if re.fullmatch(f"{own.SEARCH_JOB}/{ASKED}", file))
    return sorted((file.partition("/")[0] for file in asked), key=int)


def _repair(study: Folder, files: set[str]) -> None:
    """A job with damaged records is run again, and one whose request is damaged is asked again."""
    names = _jobs(files)
    for place, name in enumerate(names):
        job, records = study / name, None
        try:
            records = read_records(job) if job.has(RECORDS) else None
        except DamagedFile as error:
            note(f"{error.fault} Its trials will be trained again.")
            job.delete(RECORDS)
        try:
            job.read_json(ASKED, FORMAT)
        except DamagedFile as error:
            if records:
                Entry(job, [r.number for r in records], [r.params for r in records], None).write()
            elif any((study / later).has(RECORDS) for later in names[place + 1 :]):
                fix = "Restore it from a copy, or start that study again with --restart."
                raise DamagedFile(error.fault, fix) from error
            else:
                job.delete_matching(own.IN_JOB)
            note(f"{error.fault} It will be made again.")


def _failed(entry: Entry, files: set[str]) -> list[Record] | None:
    """The records that stand for a job which raised or died."""
    if f"{entry.numbers[0]:05d}/{FAILURE}" not in files:
        return None
    return entry.failed(entry.folder.read_json(FAILURE, FORMAT)["cause"])


def stored_records(jobs: Folder, study: Study | None = None) -> list[Record]:
    """The records of a study's trials, in order, with those of jobs that raised or died.

    Only with `study` do they say whether they lie inside its present ranges.
    """
    files, found = set(jobs.files()), []
    for entry, records in _read(jobs, files):
        found += records or _failed(entry, files) or []
    return list(map(Space(study).judged, found)) if study else found


def stored_requests(jobs: Folder) -> list[Params]:
    """The settings of every trial that was asked for, as far as they can be read."""
    found = []
    for name in _jobs(set(jobs.files())):
        with contextlib.suppress(DamagedFile):  # `TrialLog` repairs it, under the lease.
            found += (jobs / name).read_json(ASKED, FORMAT)["params"]
    return found


class TrialLog:
    """Keeps the model of the best trial inside the study's ranges, and deletes every other."""

    def __init__(self, folder: Folder, study: Study | None = None) -> None:
        self.folder, self._space = folder, study and Space(study)
        # The job of each trial that was asked for, by the trial's number.
        self.entries: list[Entry] = []
        self.unfinished: list[Entry] = []
        self.best: Record | None = None
        self.statuses: Counter[str] = Counter()
        self._records: list[Record] = []
        # The best trial of each job, which is the one whose model the job saved.
        self._leaders: set[int] = set()
        try:
            jobs = _read(folder, files := set(folder.files()))
        except DamagedFile:
            _repair(folder, files)
            jobs = _read(folder, files := set(folder.files()))
        for entry, records in jobs:
            if entry.numbers[0] != len(self.entries):
                if records is not None:
                    lost = folder / f"{len(self.entries):05d}"
                    raise UserError(f"{lost} is missing. Put it back, or --restart that study.")
                own.delete_job(entry.folder)  # Of a wave that was cut short; see `ask`.
                continue
            if space := self._space:
                entry = replace(entry, params=list(map(space.completed, entry.params)))
                # The ranges may have been narrowed just to be rid of a job that raised.
                if records is None and not any(map(space.holds, entry.params)):
                    records = _failed(entry, files)
            self.entries += [entry] * len(entry.numbers)
            if records is None:
                self.unfinished.append(entry)
            else:
                self._count(records)
        self._tidy(files)

    @property
    def records(self) -> list[Record]:
        self._records.sort(key=lambda record: record.number)
        return self._records

    @property
    def asked(self) -> list[Params]:
        """The settings of every trial, by its number, whether or not it has ended."""
        return [entry.params[n - entry.numbers[0]] for n, entry in enumerate(self.entries)]

    @property
    def best_model(self) -> Folder | None:
        """Where the best trial's model is, if it was kept. With a changed range it may not be."""
        if self.best is None:
            return None
        number = self.best.number
        name = MODEL if number in self._leaders else member_model(number)
        return self.entries[number].folder / name

    def ask(
        self, packs: list[list[dict[str, Any]]], rungs: list[list[float]] | None
    ) -> list[Entry]:
        """Give a wave's trials their numbers, and each pack its folder."""
        wave = []
        for params in packs:
            first = len(self.entries)
            numbers = list(range(first, first + len(params)))
            wave.append(Entry(self.folder / f"{first:05d}", numbers, params, rungs))
            self.entries += [wave[-1]] * len(params)
        # The first is written last, so a wave counts whole or not at all.
        for entry in reversed(wave):
            entry.write()
        return wave

    def take(self, records: list[Record]) -> None:
        """Add a job's records."""
        models = {self.best_model, self.entries[records[0].number].folder / MODEL}
        self._count(records)
        for model in filter(None, models - {self.best_model}):
            own.delete_model(model)

    def _count(self, records: list[Record]) -> None:
        records = list(map(self._space.judged, records)) if self._space else records
        self._leaders.update(record.number for record in ranked(records, outside=True)[:1])
        self._records += records
        self.statuses.update(record.outcome.status for record in records)
        self.best = best_record([*records, *filter(None, [self.best])])

    def _tidy(self, files: set[str]) -> None:
        """Delete what a command was killed before it could."""
        for file in files:
            job, _, name = file.partition("/")
            spare = (
                re.fullmatch(f"{MODEL}/{own.IN_MODEL}", name)
                and self.folder / job / MODEL != self.best_model
            )
            if job.isdigit() and f"{job}/{RECORDS}" in files and (spare or name == CHECKPOINT):
                self.folder.delete(file)
