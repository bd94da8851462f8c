"""The page of `ray-ood watch`: the report below the search's progress, and a script to renew it."""

import base64
import hashlib
import threading
import time
from collections.abc import Callable
from importlib import resources

from ray_ood.errors import UserError
from ray_ood.io.storage import Folder
from ray_ood.reporting.html.page import render_report, template
from ray_ood.reporting.html.paths import without_paths
from ray_ood.reporting.report_data import ReportData, standings
from ray_ood.reporting.terminal.tables import MOST_STUDIES, headline, leading_studies
from ray_ood.runs import RESULTS, RUN
from ray_ood.runs.status import Observation

_FRESH_SECONDS = 1.0
# The search may be on the same cores, so reading the run takes at most this share of the time.
_BUSY_SHARE = 0.2
_STATES = {
    "running": "The search is running",
    "silent": "The search has given no sign of life for over a minute",
    "stopped": "The search has stopped",
    "finished": "The search is finished",
    None: "The run cannot be read",
}


class LivePage:
    """The run is read when a browser asks, and its trials only when its files have changed."""

    def __init__(
        self, run: Folder, observe: Callable[[], Observation], read: Callable[[], ReportData]
    ) -> None:
        self.run, self.observe, self.read = run, observe, read
        self._script = (resources.files(__package__) / "templates/live.js").read_text()
        self._lock = threading.Lock()
        self._due = 0.0
        self._seen: Observation | None = None
        self._version: object = None
        self._is_finished = False
        self._page, self._report = b"", ""

    def current(self) -> bytes:
        with self._lock:
            if (began := time.monotonic()) >= self._due:
                self._page = self._render()
                spent = time.monotonic() - began
                # The first reading is slow only because of its imports.
                rest = spent / _BUSY_SHARE if self._due else 0
                self._due = began + max(_FRESH_SECONDS, rest)
            return self._page

    def _render(self) -> bytes:
        trouble = None
        try:
            self._renew()
        except (UserError, OSError) as error:  # The store is away, or a file is being replaced.
            trouble = without_paths(str(error))
        seen = self._seen
        status, running = seen and seen.progress, bool(seen and seen.state == "running")
        # A search in which a whole study failed has ended too, although it could be continued.
        state = "finished" if self._is_finished and not running else seen.state if seen else None
        digest = base64.b64encode(hashlib.sha256(self._script.encode()).digest()).decode()
        page = template("live.html").render(
            title=self.run.uri.rpartition("/")[2],
            script=self._script,
            digest=digest,
            state=_STATES[state],
            running=running,
            status=status,
            headline=status and (headline(status) if running else status.count),
            studies=leading_studies(status, MOST_STUDIES) if status else [],
            trouble=trouble,
            report=self._report,
            shorten=without_paths,
        )
        return page.encode(errors="replace")

    def _renew(self) -> None:
        self._seen = seen = self.observe()
        if seen.progress is None and seen.state == "running":
            return
        version = (
            seen.state,
            [(row.name, row.phase) for row in seen.progress.studies] if seen.progress else [],
            [name for name in (self.run / "jobs").files() if name.endswith(".json")],
            [self.run.read(name) for name in (RUN, RESULTS) if self.run.has(name)],
        )
        if version != self._version:
            reports = [self.read()]
            self._report, self._version = render_report(reports, standings(reports)), version
            self._is_finished = reports[0].finished
