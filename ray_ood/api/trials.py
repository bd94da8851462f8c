"""`trials`. It reads the run's folder alone, and may be called while the search goes on."""

import shlex
from typing import Any

from ray_ood.api.status import observe
from ray_ood.data.pins import without_paths
from ray_ood.errors import UserError, some_of
from ray_ood.io.storage import Folder, Location
from ray_ood.reporting.terminal.leaders import print_leaders
from ray_ood.reporting.terminal.tables import say
from ray_ood.runs.folds import fold_runs
from ray_ood.runs.leaderboard import Leader, leaderboard
from ray_ood.runs.run import Run
from ray_ood.search.results import read_studies
from ray_ood.training.study import Study

_PRINTED = 20


def trials(run: Location, *, top: int | None = None, quiet: bool = False) -> list[dict[str, Any]]:
    """Print a run's best trials, and return its trials with the best first.

    Parameters
    ----------
    run : str or path
        The run's folder, finished or not, on disk or at an ``s3://`` address.
    top : int, optional
        How many trials to print and return. The default prints 20 and returns all.
    quiet : bool, default False
        Print nothing.

    Returns
    -------
    list of dict
        Each trial's ``"study"``, its number ``"trial"``, its ``"status"``, its best validation
        ``"score"`` and the ``"step"`` of that score. ``"config"`` has all its settings, and
        ``"params"`` the searched ones. A trial outside the present ranges is not ``"eligible"``,
        and follows the others. Failed trials come last, with a ``"cause"`` and no score.

    Examples
    --------
    >>> import ray_ood
    >>> short = {"resources.ray": False, "training.steps": 4, "training.evaluations": 1}
    >>> results = ray_ood.train("demo", out="run", method="erm", overrides=short)
    >>> [(row["study"], row["trial"]) for row in ray_ood.trials("run", quiet=True)]
    [('erm', 0)]
    """
    if top is not None and top < 1:
        raise UserError(f"--top cannot be {top}. Give 1 or more.")
    folder = Folder.at(run)
    observe(folder)  # It refuses a folder that holds no run.
    studies = read_studies(Run(folder))
    leaders = leaderboard({name: records for name, (_, records) in studies.items()})
    if not quiet:
        print_leaders(Run(folder), leaders, top or _PRINTED)
        if folds := [shlex.quote(str(fold.folder)) for fold in fold_runs(Run(folder)).values()]:
            say(f"These are the trials on all rows. For a fold's, name {some_of(folds)}.")
    return [_described(leader, studies[leader.study][0]) for leader in leaders[:top]]


def _described(leader: Leader, study: Study) -> dict[str, Any]:
    record, outcome = leader.record, leader.record.outcome
    return {
        "study": leader.study,
        "trial": record.number,
        "status": outcome.status,
        "score": leader.score,
        "step": None if leader.score is None else int(outcome.at_best("step")),
        "eligible": record.eligible,
        "cause": outcome.cause,
        "params": record.params,
        **without_paths({"config": study.trial(record.params).entry()})[0],
    }
