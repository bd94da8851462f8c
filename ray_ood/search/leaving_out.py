"""Leave-one-domain-out selection (Gulrajani and Lopez-Paz 2021, section 3.1).

A trial is trained once without each of its training domains, and is validated on that domain. Its
curve is the mean of those curves. The winner is then trained on all, up to its curve's best point.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ray_ood.data.dataset import Dataset
from ray_ood.evaluation.selection import Rule
from ray_ood.io.checksums import DamagedFile
from ray_ood.io.storage import Folder
from ray_ood.runs.records import FORMAT, LEFT_OUT
from ray_ood.training.checkpoint import FILE as CHECKPOINT
from ray_ood.training.context import JobContext, Progress, Report
from ray_ood.training.family import family_of
from ray_ood.training.scoreboard import Scoreboard
from ray_ood.training.trial import TrialConfig, TrialResult


def score_left_out(
    trials: list[TrialConfig],
    datasets: Sequence[Dataset],
    rule: Rule,
    context: JobContext,
    folder: Folder,
    before_writing: Callable[[], None],
) -> Scoreboard | None:
    """The trials' mean curves, without weights. None if the time ran out.

    Each finished training is kept in `folder`, beside the checkpoint of the next.
    """
    ended, rows = _stored(folder), [0] * len(datasets)

    def report(send: Report, place: int, progress: Progress) -> None:
        rows[place] = progress.rows
        send(Progress((place + progress.done) / len(datasets), rows=sum(rows)))

    for place in range(len(ended), len(datasets)):
        own = replace(
            context,
            report=partial(report, context.report, place),
            evaluated=partial(report, context.evaluated, place),
            before_checkpoint=lambda _: before_writing(),
        )
        fitted = family_of(trials[0].model).fit(trials, datasets[place], rule, None, own, None)
        if fitted.board.running:
            return None
        ended.append(fitted.board.outcomes)
        if context.distributed.rank == 0:
            before_writing()
            folder.delete(CHECKPOINT)
            document = {"trainings": [list(map(vars, outcomes)) for outcomes in ended]}
            folder.write_json(LEFT_OUT, FORMAT, document, indent=None)
        context.distributed.agree(True)  # No rank may find the last training's checkpoint.
    return Scoreboard([mean_result(each) for each in zip(*ended, strict=True)], rule)


def _stored(folder: Folder) -> list[list[TrialResult]]:
    try:
        stored = folder.read_json(LEFT_OUT, FORMAT)["trainings"] if folder.has(LEFT_OUT) else []
    except DamagedFile:
        folder.delete(CHECKPOINT)
        return []
    return [[TrialResult(**fields) for fields in outcomes] for outcomes in stored]


def mean_result(results: Sequence[TrialResult]) -> TrialResult:
    """A trial that failed without any one domain has failed."""
    if failed := next((result for result in results if result.rank is None), None):
        return failed
    count = min(len(result.evaluations["step"]) for result in results)
    names = [n for n in results[0].evaluations if all(n in r.evaluations for r in results)]
    curves = {n: np.mean([r.evaluations[n][:count] for r in results], 0).tolist() for n in names}
    curves["step"] = list(map(round, curves["step"]))
    mean = replace(results[0], evaluations=curves, steps=max(r.steps for r in results))
    # A method that averages its weights keeps its last evaluation, whatever that scores.
    keeps_last = all(result.best == count - 1 for result in results)
    mean.best = count - 1 if keeps_last else max(range(count), key=mean.rank_at)
    return mean
