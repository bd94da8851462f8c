"""`diagnose`: what a run's model leans on, and where it fails."""

import json as json_module
from typing import Any

from ray_ood.api.report import read_report_data
from ray_ood.data.dataset import Dataset, read_manifest
from ray_ood.data.manifest import MANIFEST
from ray_ood.data.pins import study_named
from ray_ood.errors import StorageError, UserError, unknown
from ray_ood.groups.cues.base import SPLITS
from ray_ood.io.events import note
from ray_ood.io.storage import Folder, Location
from ray_ood.reporting.html.files import PAGE, NotOurs, write_report
from ray_ood.reporting.report_data import ReportData, Winner, best_erm
from ray_ood.reporting.terminal.diagnosis import print_diagnosis
from ray_ood.runs import RUN
from ray_ood.runs.diagnosis import write_diagnosis
from ray_ood.runs.folds import source_folder
from ray_ood.serving.diagnosis import diagnose_models


def diagnose(
    run: Location,
    *,
    method: str | None = None,
    json: bool = False,
    examples: bool = False,
    data: Location | None = None,
    backbone: Location | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Name the cues that a run's model leans on, and the slices in which it fails.

    It reads training and validation rows only, prints what it finds, and adds it to the run's
    ``report.html``.

    Parameters
    ----------
    run : str or path
        The folder that `tune` or `train` wrote.
    method : str, optional
        The study whose model to compare with ERM. The default is the recommended one.
    json : bool, default False
        Print the result as JSON.
    examples : bool, default False
        Put the data's phrases, texts and images into the page. They may be private.
    data : str or path, optional
        The prepared dataset's folder, if it has moved since the run.
    backbone, trust_code : optional
        As for `predict`.

    Returns
    -------
    dict
        `cues` lists the cues, strongest first. Each has its `name`, the `label` that it points to,
        the model's `reliance` on it, and the `flag` that acts on it. `slices` lists the slices,
        worst first, each with its `name`, `n`, `accuracy` and `interval`.

    Examples
    --------
    >>> import ray_ood
    >>> from sklearn.datasets import load_iris
    >>> iris = load_iris(as_frame=True).frame
    >>> data = ray_ood.prepare("table", source=iris, label="target", out="data/iris")
    >>> short = {"resources.ray": False, "training.steps": 50}
    >>> results = ray_ood.train(data, method="erm", out="run", overrides=short)
    >>> ray_ood.diagnose("run")["cues"][0]["flag"]
    "--drop 'petal ... (cm)'"
    """
    folder = Folder.at(run)
    if folder.has("model.json"):
        raise UserError(f"{folder} holds one model. Name its run, and the study with --method.")
    report_data = read_report_data(folder)
    chosen, dataset = _winner(report_data, method), _open_data(report_data, data)
    erm = best_erm(report_data.winners.values(), chosen, report_data.rule)
    found = diagnose_models(
        report_data.run,
        dataset,
        chosen.name,
        erm.name if erm else None,
        backbone,
        trust_code,
    )
    page = _store(report_data, dataset, found, examples)
    if json:
        print(json_module.dumps(found, indent=1))
    else:
        print_diagnosis(found, page, examples)
    return found


def _winner(report_data: ReportData, method: str | None) -> Winner:
    folder, studies = report_data.run.folder, report_data.results["methods"]
    if method is not None and (method := study_named(method, studies)) not in studies:
        raise unknown("method", method, studies, str(folder))
    name: str | None = method or report_data.results["recommended"]
    if name is None or name not in report_data.winners:
        raise UserError(f"{name or folder} has no winner. `ray-ood status {folder}` says why.")
    return report_data.winners[name]


def _open_data(report_data: ReportData, data: Location | None) -> Dataset:
    """The run's data from before any embedding. Its test files need not even be there."""
    source, run = report_data.about.source or {}, report_data.run.folder
    folder = source_folder(report_data.run, data)
    if folder is None or not folder.has(MANIFEST):
        lack = f", which is not in {folder}" if folder else ""
        raise UserError(
            f"`diagnose` needs the prepared dataset of {run}{lack}. Name it with --data."
        )
    manifest = read_manifest(folder)
    known = (source.get("fingerprint"), report_data.results["data"]["fingerprint"])
    if manifest.fingerprint not in known:
        raise UserError(f"{folder} holds other rows than {run} used. Give its dataset with --data.")
    return Dataset(folder, manifest, manifest.inputs.default_view).only(*SPLITS)


def _store(
    report_data: ReportData, dataset: Dataset, found: dict[str, Any], examples: bool
) -> Folder | None:
    """Write the diagnosis and the page. A run that cannot be written can still be diagnosed."""
    folder = report_data.run.folder
    target = folder.as_private_as(folder / RUN, dataset.folder)
    try:
        write_diagnosis(report_data.run, target, found)
        write_report(target, [report_data], [dataset if examples else None], tables=False)
    except (NotOurs, StorageError) as error:
        note(f"The page was left as it is. {error}")
        return None
    return target / PAGE
