"""Copies a search to MLflow: a run for each study, with a child run for each of its trials.

MLflow itself says what it holds already, so a run that is continued adds only what is missing.
"""

import hashlib
import importlib.util
import json
import math
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ray_ood.config.sections import TrackingSettings
from ray_ood.data.pins import without_paths
from ray_ood.errors import UserError
from ray_ood.io.events import Event, note
from ray_ood.io.storage import Folder
from ray_ood.reporting.html.files import PAGE
from ray_ood.reporting.report_data import ReportData
from ray_ood.runs import RESULTS, WINNER
from ray_ood.runs.own_files import MODEL_FILES
from ray_ood.runs.records import Record
from ray_ood.runs.run import Run
from ray_ood.search.scheduler import Scheduler, StatusChanged
from ray_ood.search.steps import SearchStarted
from ray_ood.training.study import Study

if TYPE_CHECKING:
    from mlflow import MlflowClient

_SEND_SECONDS = 5
# The command stops waiting for a server that has taken nothing for this long.
_STALLED_SECONDS = 60
# By default MLflow would try an unreachable server for minutes, at every call.
_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "4",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
_STUDY, _TRIAL, _STATE, _SENT = (f"ray_ood.{tag}" for tag in ("study", "trial", "state", "sent"))
_PARENT = "mlflow.parentRunId"
_SHARED = (*MODEL_FILES, WINNER)


@dataclass(frozen=True)
class Reported(Event):
    """The results and the page are written."""

    report_data: ReportData


class Tracker:
    """A listener. It sends from a thread of its own, so that no server can hold the search up."""

    def __init__(self, settings: TrackingSettings, out: Folder) -> None:
        if importlib.util.find_spec("mlflow") is None:
            raise UserError("tracking.mlflow needs MLflow. Run: pip install 'ray-ood[mlflow]'")
        # `tune` puts the caller's environment back when it ends.
        os.environ.update(_DEFAULTS | dict(os.environ) | {"MLFLOW_DISABLE_TELEMETRY": "true"})
        name = settings.experiment or out.uri.rpartition("/")[2]
        self.server = _Server(settings.mlflow or "", name)
        self.scheduler: Scheduler | None = None
        self._thread: threading.Thread | None = None
        self._fault: str | None = None
        self._due, self._has_warned = 0.0, False

    def __call__(self, event: Event) -> None:
        match event:
            case SearchStarted():
                self.scheduler = event.scheduler
            case StatusChanged() if self.scheduler and time.monotonic() >= self._due:
                self._follow(self.scheduler)
            case Reported(report_data):
                self._finish(report_data)

    def _follow(self, scheduler: Scheduler) -> None:
        """After a failure, nothing more is sent until the search has ended."""
        self._due = time.monotonic() + _SEND_SECONDS
        if self._fault:
            self._warn()
        elif not (self._thread and self._thread.is_alive()):
            own = (runner for runner in scheduler.runners.values() if runner.fold is None)
            studies = [(runner.study, list(runner.trial_log.records)) for runner in own]
            self._start(self._trials(scheduler.run, studies))

    def _finish(self, report_data: ReportData) -> None:
        if self._wait():
            self._fault, run = None, report_data.run
            winners = [
                partial(self.server.send_winner, run.tracking_id(name), name, report_data)
                for name in report_data.studies
            ]
            self._start([*self._trials(run, list(report_data.studies.values())), *winners])
            self._wait()
        if self._fault:
            self._warn()
        else:
            note(f"The run is logged to MLflow, in the experiment '{self.server.experiment}'.")

    def _trials(
        self, run: Run, studies: Sequence[tuple[Study, list[Record]]]
    ) -> list[Callable[[], None]]:
        return [partial(self.server.send_trials, run.tracking_id(s.name), s, r) for s, r in studies]

    def _start(self, steps: Sequence[Callable[[], None]]) -> None:
        def send() -> None:
            try:
                for step in steps:
                    step()
            except Exception as error:  # Whatever MLflow or its store of files may raise.
                self._fault = _cause(error)

        self.server.answered = time.monotonic()
        self._thread = threading.Thread(target=send, name="mlflow", daemon=True)
        self._thread.start()

    def _wait(self) -> bool:
        """Whether the thread has ended."""
        while self._thread and self._thread.is_alive():
            if time.monotonic() - self.server.answered > _STALLED_SECONDS:
                self._fault = "it stopped answering"
                return False
            self._thread.join(0.2)
        return True

    def _warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            note(
                f"Warning: cannot log to MLflow at {self.server.uri}: {self._fault}. The run is "
                "not affected. The same command logs whatever is missing, once MLflow is back."
            )


def _cause(error: BaseException) -> str:
    """The innermost error says it best, such as `Connection refused`."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200].rstrip(".")


class _Server:
    """Each step may be cut short anywhere. The tag that makes it count is set last."""

    def __init__(self, uri: str, experiment: str) -> None:
        self.uri, self.experiment, self.answered = uri, experiment, 0.0
        self._connection: tuple[MlflowClient, str] | None = None
        # By a study's id: its run in MLflow, and the run and the state of each of its trials.
        self._known: dict[str, tuple[str, dict[int, tuple[str, str | None]]]] = {}

    def _connect(self) -> "tuple[MlflowClient, str]":
        if self._connection is None:
            from mlflow import MlflowClient

            client = MlflowClient(self.uri)
            found = client.get_experiment_by_name(self.experiment)
            key = found.experiment_id if found else client.create_experiment(self.experiment)
            self._connection = client, key
        return self._connection

    def _search(self, tag: str, value: str) -> Iterator[Any]:
        (client, experiment), token = self._connect(), None
        while True:
            page = client.search_runs([experiment], f"tags.`{tag}` = '{value}'", page_token=token)
            self.answered = time.monotonic()
            yield from page
            if not (token := page.token):
                return

    def _study(self, key: str, name: str) -> tuple[str, dict[int, tuple[str, str | None]]]:
        if key not in self._known:
            client, experiment = self._connect()
            run = next(self._search(_STUDY, key), None) or client.create_run(
                experiment, tags={_STUDY: key}, run_name=name
            )
            trials = {
                int(child.data.tags[_TRIAL]): (child.info.run_id, child.data.tags.get(_STATE))
                for child in self._search(_PARENT, run.info.run_id)
                if _TRIAL in child.data.tags
            }
            self._known[key] = run.info.run_id, trials
        return self._known[key]

    def send_trials(self, key: str, study: Study, records: Sequence[Record]) -> None:
        client, experiment = self._connect()
        parent, trials = self._study(key, study.name)
        # A request that timed out may yet have made its run, so after a failure MLflow is asked.
        known = self._known.pop(key)
        for record in records:
            outcome, (run, sent) = record.outcome, trials.get(record.number, (None, None))
            state = outcome.status + ("" if record.eligible else ", outside the ranges")
            if state == sent:
                continue
            if run is None:
                tags = {_PARENT: parent, _TRIAL: str(record.number)}
                began = int(1000 * (record.ended - record.seconds))
                name = f"{study.name} trial {record.number}"
                run = client.create_run(experiment, began, tags, name).info.run_id
            if (sent or "").partition(",")[0] != outcome.status:
                self._send_trial(run, study, record)
            client.set_tag(run, _STATE, state)
            trials[record.number], self.answered = (run, state), time.monotonic()
        self._known[key] = known

    def _send_trial(self, run: str, study: Study, record: Record) -> None:
        from mlflow.entities import Param

        client, outcome, ended = self._connect()[0], record.outcome, int(1000 * record.ended)
        curves = dict(outcome.evaluations)
        steps = curves.pop("step", [])
        points = [
            (f"validation_{name}", value, int(step))
            for name, values in curves.items()
            for step, value in zip(steps, values, strict=False)
        ]
        if outcome.rank is not None:
            points.append(("score", outcome.at_best("score"), 0))
        settings = _flat(without_paths(study.trial(record.params).entry())[0])
        params = [Param(key, str(value)) for key, value in settings.items()]
        client.log_batch(run, _metrics(points, ended), params)
        client.set_terminated(run, "FAILED" if outcome.status == "failed" else "FINISHED", ended)

    def send_winner(self, key: str, name: str, report_data: ReportData) -> None:
        """The winner's settings are tags, since more trials may change them and params cannot."""
        from mlflow.entities import RunTag

        client, run = self._connect()[0], self._study(key, name)[0]
        results, folder = report_data.results, report_data.run.folder
        entry, before = results["methods"][name], client.get_run(run).data.tags.get(_SENT, "")
        whole, own = (_digest(part) for part in (results, entry))
        if before == f"{whole} {own}":
            return
        files = {file: folder / file for file in (PAGE, RESULTS) if folder.has(file)}
        if entry["test"] and not before.endswith(own):
            points = [
                (f"{split}_{metric}", value, 0)
                for split in ("validation", "test")
                for metric, value in entry[split].items()
            ]
            tags = _flat({"winner": {"trial": entry["trial"], **entry["config"]}})
            metrics = _metrics([*points, ("trials", entry["trials"], 0)], int(1000 * time.time()))
            client.log_batch(run, metrics, tags=[RunTag(k, str(v)) for k, v in tags.items()])
            winner = report_data.run.winner(name)
            # Only what we made for sharing: an older run keeps its rows in the same folder.
            files |= {f"winner/{file}": winner / file for file in _SHARED if winner.has(file)}
        with tempfile.TemporaryDirectory() as scratch:
            for target, source in files.items():
                inner, _, file = target.rpartition("/")
                (copy := Path(scratch, file)).write_bytes(source.read(""))
                client.log_artifact(run, str(copy), inner or None)
                self.answered = time.monotonic()
        client.set_tag(run, "recommended", str(results["recommended"] == name).lower())
        client.set_terminated(run, "FINISHED" if entry["test"] else "FAILED")
        client.set_tag(run, _SENT, f"{whole} {own}")


def _digest(document: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()[:16]


def _flat(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        name = _name(f"{prefix}{key}")
        flat |= _flat(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


def _name(text: str) -> str:
    """MLflow refuses most punctuation in a name."""
    return re.sub(r"[^\w. -]", "_", text)


def _metrics(points: Sequence[tuple[str, Any, int]], moment: int) -> list[Any]:
    from mlflow.entities import Metric

    return [
        Metric(_name(name), float(value), moment, step)
        for name, value, step in points
        if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
    ]
