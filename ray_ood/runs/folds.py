"""The folds of a run. Each is a whole run of its own, in `folds/`."""

from ray_ood.errors import UserError
from ray_ood.runs.about import ABOUT, About
from ray_ood.runs.run import Run


def fold_runs(run: Run) -> dict[str, Run]:
    """By the fold's name. A run without folds has none."""
    names = About.read(run).folds if run.folder.has(ABOUT) else []
    return {name: run.fold(name) for name in names}


def refuse_rows_of_fold(run: Run) -> None:
    """Call this before looking for a run's dataset."""
    if "folds" in run.stored()["identity"] and run.folder.has(ABOUT) and not fold_runs(run):
        raise UserError(
            f"{run.folder} is a fold, which keeps no dataset to take rows from. Name its run."
        )
