"""`check`: tests that a method trains correctly."""

import contextlib
import uuid
from functools import partial

from ray_ood.backend import cluster
from ray_ood.config.files import Overrides, parse_overrides
from ray_ood.config.plugins import explained
from ray_ood.errors import UserError, summary
from ray_ood.io.storage import cache_folder
from ray_ood.reporting.terminal.tables import say
from ray_ood.training.boosting.contract import trains_trees
from ray_ood.training.contract.checks import CHECKS, WorkersCheck
from ray_ood.training.contract.subject import Subject


def check(method: str, settings: Overrides | None = None, *, workers: int = 2) -> dict[str, str]:
    """Test that a method trains and resumes correctly, and print the result of each check.

    The method is trained for a few steps on a tiny generated dataset.

    Parameters
    ----------
    method : str
        A built-in method's name, or your own class as `FILE.py:CLASS`.
    settings : dict or list of "key=value", optional
        Values for some of the method's settings.
    workers : int, default 2
        The last check compares training on this many Ray workers with training in one process.
        0 skips that check, and then Ray is not started.

    Returns
    -------
    dict
        For the name of each check, "yes" or "does not apply".

    Raises
    ------
    UserError
        If the method fails a check. The other checks are run first.

    Examples
    --------
    >>> import ray_ood
    >>> results = ray_ood.check("erm", workers=0)
    >>> results["learns"], results["resumes exactly"]
    ('yes', 'yes')
    """
    if workers < 0:
        raise UserError(f"workers cannot be {workers}. Give 2, or 0 to skip the check on workers.")
    home = cache_folder() / f"check-{uuid.uuid4().hex[:12]}"
    subject = Subject.of(method, parse_overrides(settings), home)
    with explained():
        say(f"Checking {method} with {', '.join(map(str, subject.setups))}.")
    checks = CHECKS | {"trains trees": trains_trees}
    if workers:
        checks[f"agrees on {workers} workers"] = partial(_agrees, workers=workers)
    results: dict[str, str] = {}
    failed: list[str] = []
    try:
        for name, run_check in checks.items():
            if failed and name not in CHECKS:
                results[name] = "not tried until the others pass"
            else:
                try:
                    with explained():
                        results[name] = "yes" if run_check(subject) else "does not apply"
                except Exception as error:  # A method may fail in any way at all.
                    results[name] = f"NO: {summary(error).rstrip('.')}."
                    failed.append(name)
            say(f"  {name}: {results[name]}")
    finally:
        home.delete()
    if failed:
        raise UserError(f"{method} failed these checks: {'; '.join(failed)}. See above for why.")
    return results


def _agrees(subject: Subject, workers: int) -> bool:
    workers_check = WorkersCheck.of(subject)
    # Use a local Ray: a cluster's nodes might not see the data, and the job is tiny.
    with cluster.environment({"RAY_ADDRESS": "local"}), cluster.connect():
        from ray_ood.backend.trainer import WarmTrainer

        cpus = max(0.01, 50 // workers / 100)
        with contextlib.closing(WarmTrainer(workers, cpus, 0, subject.home / "ray")) as trainer:
            trainer.run(workers_check.record)
    return workers_check.verify(workers)
