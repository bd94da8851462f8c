"""A run's folder: what it was started with, and where everything in it lives."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from ray_ood.config.files import dump_yaml
from ray_ood.data.manifest import Manifest
from ray_ood.errors import UserError
from ray_ood.storage import Folder
from ray_ood.tuning.experiment import Experiment
from ray_ood.tuning.records import RECORDS, best_record, read_records
from ray_ood.tuning.study import Study, parse_studies, slug

FORMAT = 1
RUN = "run.json"


@dataclass(frozen=True)
class Run:
    folder: Folder

    def jobs(self, study: str) -> Folder:
        return self.folder / "jobs" / slug(study)

    def winner(self, study: str) -> Folder:
        return self.folder / "winners" / slug(study)

    @property
    def scratch(self) -> Folder:
        """Ray's own files, and stages that trials share. Nothing in it outlives a finished run."""
        return self.folder / "scratch"

    def check_target(self) -> None:
        if self.folder.names() and not self.folder.has(RUN):
            raise UserError(
                f"{self.folder} already holds other files. Choose a new or empty folder."
            )

    def studies(self) -> dict[str, Study]:
        """Every study of the run, from this command or an earlier one."""
        entries = self._stored().get("studies", {})
        return {name: parse_studies(name, entry, {})[0] for name, entry in entries.items()}

    def _stored(self) -> dict[str, Any]:
        return self.folder.read_json(RUN, FORMAT) if self.folder.has(RUN) else {}

    def _has_trials(self, study: str) -> bool:
        """Whether a trial has ended without failing. Until one has, a study may be changed."""
        jobs = (self.jobs(study) / name for name in self.jobs(study).names())
        return any(best_record(read_records(job)) for job in jobs if job.has(RECORDS))

    @contextlib.contextmanager
    def opened(self, experiment: Experiment, data: Manifest) -> Iterator[None]:
        """Begin the run or continue it, and keep other commands out meanwhile."""
        self.check_target()
        with self._locked():
            identity = {
                "data": data.fingerprint,
                "search.select": experiment.search.select,
                "search.seed": experiment.search.seed,
            }
            stored = self.studies()
            started = {name: study for name, study in stored.items() if self._has_trials(name)}
            same = not stored or self._stored()["identity"] == identity
            if started:
                self._refuse_changes(self._stored()["identity"], identity, "it")
            for study in experiment.studies:
                if study.name in started:
                    self._refuse_changes(started[study.name].space(), study.space(), study.name)
                elif study.name in stored and not (
                    same and stored[study.name].space() == study.space()
                ):
                    self.jobs(study.name).delete()
            studies = (stored if same else {}) | {study.name: study for study in experiment.studies}
            for name in stored.keys() - studies.keys():
                self.jobs(name).delete()
            entries = {name: study.entry() for name, study in studies.items()}
            self.folder.write_json(RUN, FORMAT, {"identity": identity, "studies": entries})
            self.folder.write("experiment.yaml", dump_yaml(experiment.document(entries)))
            yield

    def _refuse_changes(self, before: Mapping[str, Any], now: Mapping[str, Any], what: str) -> None:
        for key in {**before, **now}:
            if before.get(key) != now.get(key):
                change = f"{key} was {before.get(key)}, and is now {now.get(key)}"
                raise UserError(
                    f"{self.folder} holds a run that cannot be continued: for {what}, "
                    f"{'the data was different' if key == 'data' else change}. "
                    "Undo the change, or choose another --out."
                )

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        if not self.folder.is_local:
            yield
            return
        # The system drops this lock with its process, so a dead command never holds it.
        lock = filelock.FileLock(Path(self.folder.uri, ".lock"), blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout as error:
            raise UserError(
                f"Another command is running in {self.folder}. Wait, or choose another --out."
            ) from error
        except OSError as error:
            raise UserError(
                f"Cannot write {self.folder}: {error.strerror}. Choose another."
            ) from error
        try:
            yield
        finally:
            lock.release()
