"""`report`. It runs no model and none of a run's code, and may be called while a run goes on."""

import os
from collections.abc import Sequence

from ray_ood.api.status import status
from ray_ood.errors import UserError
from ray_ood.io.storage import Folder, Location
from ray_ood.reporting.answers import answers
from ray_ood.reporting.html.files import PAGE, TABLES, write_report
from ray_ood.reporting.html.page import open_examples
from ray_ood.reporting.report_data import ReportData
from ray_ood.reporting.terminal.results import print_answers
from ray_ood.reporting.terminal.tables import say
from ray_ood.runs import RESULTS, RUN
from ray_ood.runs.run import Run
from ray_ood.search.results import gather_results, read_studies


def report(
    runs: Location | Sequence[Location],
    *,
    out: Location | None = None,
    examples: bool = False,
    data: Location | None = None,
) -> str:
    """Write ``report.html`` and ``tables/`` for a run, or for several runs with one answer.

    Parameters
    ----------
    runs : str, path or list of them
        The folder of each run, finished or not.
    out : str or path, optional
        The folder to write to. The default is the run's own, or ``report`` for several runs.
    examples : bool, default False
        Show rows of the data, such as the model's most confident mistakes. They may be private.
    data : str or path, optional
        For `examples`, the prepared dataset's folder, if it has moved since the run.

    Returns
    -------
    str
        The path of ``report.html``.

    Examples
    --------
    >>> import ray_ood
    >>> short = {"resources.ray": False, "training.steps": 4, "training.evaluations": 1}
    >>> results = ray_ood.train("demo", out="run", method="erm", overrides=short)
    >>> ray_ood.report("run")
    '...run/report.html'
    """
    names = [runs] if isinstance(runs, str | os.PathLike) else runs
    folders = list(dict.fromkeys(map(Folder.at, names)))
    if not folders:
        raise UserError("No run was given. Give the folder that `ray-ood tune` wrote.")
    if data and not examples:
        raise UserError("--data is used only with --examples. Add --examples, or remove --data.")
    target = Folder.at(out or ("report" if folders[1:] else folders[0].uri))
    reports = [read_report_data(folder) for folder in folders]
    if target.has(RUN) and [target] != folders:
        raise UserError(f"{target} is a run, and has a report of its own. Choose another --out.")
    sources = [open_examples(report_data, data) if examples else None for report_data in reports]
    private = [*(folder / RUN for folder in folders), *(data.folder for data in sources if data)]
    write_report(target.as_private_as(*private), reports, sources)
    if reports[1:]:
        print_answers(answers(reports))
    say(f"Open {target / PAGE}. Its tables are in {target / TABLES}.")
    return (target / PAGE).uri


def read_report_data(folder: Folder) -> ReportData:
    now = status(folder.uri, quiet=True)
    if not folder.has(RUN):
        raise UserError(f"{folder} is still preparing its data, so there is nothing to report.")
    run = Run(folder)
    studies = read_studies(run)
    # A study in which every trial failed has ended too, although its command would try again.
    ended = all(
        row["phase"] in ("done", "failed") and row["ended"] >= row["trials"]
        for row in now.get("studies", ())
    )
    finished = ended and now["state"] in ("finished", "stopped") and folder.has(RESULTS)
    return ReportData(run, gather_results(run, studies), studies, finished)
