"""The folds of a run. Each is a whole run of its own, in `folds/`."""

from ray_ood.runs.about import ABOUT, About
from ray_ood.runs.run import Run


def fold_runs(run: Run) -> dict[str, Run]:
    """By the fold's name. A run without folds has none."""
    names = About.read(run).folds if run.folder.has(ABOUT) else []
    return {name: run.fold(name) for name in names}
