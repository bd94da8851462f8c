"""Runs one study: waves of trials, its finalists, its winner on fresh seeds, and the scoring."""

import bisect
import math
import time
from collections import deque
from dataclasses import replace
from functools import cached_property

from ray_ood.data.dataset import Dataset
from ray_ood.io.events import note
from ray_ood.io.storage import Folder
from ray_ood.runs import WINNER
from ray_ood.runs.experiment import Experiment
from ray_ood.runs.records import FAILURE, RECORDS, Record, read_records
from ray_ood.runs.run import Run
from ray_ood.runs.status import Phase, in_fold
from ray_ood.runs.trial_log import Entry, TrialLog
from ray_ood.search.ablation import ablation_jobs
from ray_ood.search.decision import rule_of
from ray_ood.search.final_seeds import FinalSeeds, seed_entries
from ray_ood.search.finalists import Finalists
from ray_ood.search.jobs import Fault, Job, TrainJob
from ray_ood.search.proposals import Proposer
from ray_ood.search.resources import (
    is_large,
    most_at_once,
    rolling_ask,
    rolling_pack,
    split_into_packs,
    wave_size,
)
from ray_ood.search.saturation import saturation
from ray_ood.search.starts import inherited_needs, keep_start
from ray_ood.search.winners import ScoreJob
from ray_ood.training.family import family_of
from ray_ood.training.scoreboard import RUNGS, Pruner, thinned
from ray_ood.training.study import Study
from ray_ood.training.trial import TrialConfig

# The clocks of two nodes differ by less.
_CLOCK_SECONDS = 60
_SCORES_FOR_A_RUNG = 128
_OF_CLASSIFIER = ("model.", "optimizer.", "training.")


def _await_result(job: Job) -> None:
    """A job has ended well. On NFS, what it wrote on another node may take a while to show."""
    if isinstance(job, ScoreJob):
        job.target.wait_for(WINNER)
    elif isinstance(job, TrainJob) and time.time() + _CLOCK_SECONDS < (job.stop_at or math.inf):
        job.folder.wait_for(RECORDS)


class StudyRunner:
    """Hands out a study's jobs, batch by batch. A batch begins when the last one has ended.

    The search is therefore the same whichever job ends first, and whether or not it is interrupted.
    Big models and large searches are the exception. They are `rolling`: the next trial is asked for
    as soon as there is room for it, so that no slot waits for another's job.
    """

    def __init__(
        self,
        study: Study,
        experiment: Experiment,
        dataset: Dataset,
        run: Run,
        slots: int,
        fold: str | None = None,
        inner: tuple[Dataset, ...] = (),
    ) -> None:
        """With `inner`, trials are scored on those datasets, which each leave one domain out."""
        self.fold, self.title, self.inner = fold, in_fold(study.name, fold), inner
        self.study, self.experiment, self.dataset, self.run = study, experiment, dataset, run
        self.search, self.slots = experiment.search, slots
        self.deadline = self.search.hours and time.time() + self.search.hours * 3600
        self.trial_log = TrialLog(run.jobs(study.name), study)
        self.proposer = Proposer(study, self.trial_log, self.search)
        self.budget = self.proposer.budget
        typical = study.trial(study.defaults())
        self.is_heavy = family_of(typical.model).is_heavy(typical.model)
        self.pack_size = self._limit(typical)
        self.start = study.start
        self.running: list[Folder] = []
        self.trials_running = self.jobs_ended = 0
        self.phase = Phase.SEARCHING
        self.failure: str | None = None
        self._exempt: Folder | None = None
        self._likely_finals: deque[TrainJob] | None = None
        # Each is None until its phase begins.
        self._finalists: Finalists | None = None
        self._evaluation: int | None = None
        self._final_seeds: FinalSeeds | None = None
        self.waiting: deque[Job] = deque(map(self._search_job, self.trial_log.unfinished))

    @property
    def rolling(self) -> bool:
        return self.is_heavy or is_large(self.budget, self.slots)

    @property
    def wave(self) -> int:
        """The trials to ask for at a time."""
        if self.rolling:
            slots = min(self.slots, most_at_once(self.budget))
            pack = rolling_pack(self.budget, self.pack_size, self.slots)
            return rolling_ask(pack, slots, self.trial_log.statuses.total())
        return wave_size(self.budget, self.pack_size, self.slots)

    @property
    def unasked(self) -> int:
        return 0 if self._out_of_time else max(0, self.budget - len(self.trial_log.entries))

    @property
    def _stop_at(self) -> float | None:
        """None for the one job that runs over, so that a study has a trial to show for its time."""
        provided = self.trial_log.best or self._exempt
        return self.deadline if self.phase is Phase.SEARCHING and provided else None

    @property
    def _out_of_time(self) -> bool:
        return self._stop_at is not None and time.time() >= self._stop_at

    def advance(self) -> None:
        """Move on to the next batch of jobs, if the last one has ended."""
        if self._out_of_time:
            self.waiting.clear()
        while not self.waiting and not self._is_busy and self.phase is not Phase.DONE:
            self._begin_next_batch()

    @property
    def _is_busy(self) -> bool:
        """The search waits for its trials alone, and not for jobs that were started ahead."""
        return bool(self.trials_running if self.phase is Phase.SEARCHING else self.running)

    def next_job(self) -> Job | None:
        self.advance()
        has_room = self.rolling and self.trials_running < most_at_once(self.budget)
        if has_room and self.phase is Phase.SEARCHING and not self.waiting:
            self.waiting.extend(self._next_wave() if self._asks_more() else self._job_ahead())
        if not self.waiting:
            return None
        job = self.waiting.popleft()
        self.running.append(job.folder)
        self.trials_running += job.new_trials
        job.folder.delete(FAILURE)
        if isinstance(job, TrainJob):
            job = replace(job, stop_at=self._stop_at)
            if self.start:
                keep_start(self.run, self.study.name, self.start)
            if job.stop_at is None:
                self._exempt = job.folder
        return job

    def _back(self, job: Job) -> None:
        self.running.remove(job.folder)
        self.trials_running -= job.new_trials
        if job.folder == self._exempt:
            self._exempt = None

    def take_back(self, job: Job) -> None:
        """Hand a job out again. It goes on from its checkpoint."""
        self._back(job)
        self.waiting.appendleft(job)

    def finish(self, job: Job, fault: Fault | None = None) -> list[Record]:
        """Return the search's new records. A job that ran out of time has none."""
        self._back(job)
        self.jobs_ended += 1
        if not fault:
            _await_result(job)
        ended = job.folder.has(RECORDS)
        if fault and not ended:
            fault.write(job.folder)
        if not isinstance(job, TrainJob):
            self.failure = f"scoring the winner failed: {fault.cause}" if fault else None
        elif job.new_trials and (ended or fault):
            entry = self.trial_log.entries[job.numbers[0]]
            records = entry.failed(fault.cause) if fault and not ended else read_records(job.folder)
            self.trial_log.take(records)
            return records
        return []

    def jobs_left(self) -> float:
        """An estimate, counting those that run now."""
        if self.phase is Phase.DONE:
            return 0
        left = float(len(self.waiting) + len(self.running))
        if self.phase is Phase.SEARCHING:
            left += math.ceil(self.unasked / min(self.pack_size, self.wave))
        if self.phase in (Phase.SEARCHING, Phase.FINALISTS):
            left += self.search.seeds
        return left

    def _limit(self, trial: TrialConfig) -> int:
        if not self.search.pack:
            return 1
        return family_of(trial.model).pack_limit(trial, self.dataset)

    def _begin_next_batch(self) -> None:
        finalists, final_seeds = self._finalists, self._final_seeds
        if finalists is None and self._asks_more():
            self.waiting.extend(self._next_wave())
        elif finalists is None:
            self._end_search()
        elif final_seeds is None:
            self._end_finalists(finalists)
        elif self.phase is Phase.FRESH_SEEDS:
            self.phase = Phase.SCORING
            inherited = inherited_needs(self.run, self.study.name)
            job = final_seeds.score_job(self.dataset, inherited)
            self.waiting.append(replace(job, study=self.title))
        else:
            if not self.failure:
                final_seeds.clear()
            self.phase = Phase.DONE

    def _asks_more(self) -> bool:
        """Whether trials are left. Once validation cannot choose, the rest of the budget is not."""
        if not self.unasked:
            return False
        found = saturation(self.trial_log.records) if self.search.stop_on_ties else None
        if found is None or not (found.is_perfect or self._is_sampled):
            return True
        asked = len(self.trial_log.entries)
        note(
            f"{self.title} stops after {asked:,} of {self.budget:,} trials, because "
            f"{found.tied:,} of them tie at {100 * found.score:.1f}% on validation. "
            "To run them all, set search.stop_on_ties=false."
        )
        self.budget = asked
        return False

    @property
    def _is_sampled(self) -> bool:
        """Whether the trials so far stand for the whole space.

        They do not where a small space is tried in order, or where a range has changed.
        """
        return self.study.points(self.proposer.wanted) is None and not self.study.changed

    def _end_search(self) -> None:
        if self.trial_log.best is None:
            self.phase = Phase.DONE
            return
        self._finalists, self.phase = self._finalists_so_far(), Phase.FINALISTS
        jobs = self._finalists_jobs(self._finalists)
        self.waiting.extend(job for job in jobs if job.folder not in self.running)

    def _finalists_so_far(self) -> Finalists:
        return Finalists(
            self.study,
            self.search,
            self.trial_log,
            self.dataset.labels("validation"),
            self.run.winner(self.study.name),
            self._limit,
            self._out_of_time and self.trial_log.statuses.total() < self.budget,
        )

    @property
    def _trains_ahead(self) -> bool:
        """Whether slots that would be idle take jobs that may turn out not to be needed."""
        return is_large(self.budget, self.slots) and not self.inner

    def _job_ahead(self) -> list[TrainJob]:
        """While the last trials run, a job of those that are the finalists so far."""
        is_idle = self._trains_ahead and len(self.running) < self.slots
        # A search that runs out of time has no finalists.
        if not is_idle or self.deadline or not self.trial_log.best:
            return []
        if self._likely_finals is None:
            self._likely_finals = deque(self._finalists_jobs(self._finalists_so_far()))
        return [self._likely_finals.popleft()] if self._likely_finals else []

    def _finalists_jobs(self, finalists: Finalists) -> list[TrainJob]:
        """If all fit, each also gets the fresh seeds, so the winner's are done once it is known."""
        jobs = list(finalists.jobs(self._job))
        if not (jobs and self._trains_ahead):
            return jobs
        seeds = [
            self._job(entry)
            for record in finalists.records
            for entry in seed_entries(self.study, record, self.trial_log.folder, self.search.seeds)
            if not entry.folder.has(RECORDS)
        ]
        return jobs + seeds if len(jobs) + len(seeds) <= self.slots else jobs

    def _end_finalists(self, finalists: Finalists) -> None:
        """Train the winner on fresh seeds, unless it has been scored already."""
        chosen = finalists.choose()
        if self.inner:
            steps = chosen.record.outcome.evaluations["step"]
            self._evaluation = bisect.bisect_left(steps, chosen.facts["step"])
        self._final_seeds = final_seeds = FinalSeeds(
            self.study, self.experiment, self.trial_log, self.run, chosen
        )
        self.phase = Phase.SCORING if final_seeds.scored else Phase.FRESH_SEEDS
        if not final_seeds.scored:
            self.waiting.extend(final_seeds.seed_jobs(self._job))
            self.waiting.extend(final_seeds.partner_jobs(self._job, self._limit))
        best, seeds, jobs = final_seeds.best, self.search.ablation_seeds, self.trial_log.folder
        self.waiting.extend(ablation_jobs(self.study, best, seeds, jobs, self._job, self._limit))

    def _next_wave(self) -> list[Job]:
        points = self.proposer.next(self.wave)
        trials = [self.study.trial(point) for point in points]
        limits = [self._limit(trial) for trial in trials]
        packs = split_into_packs(trials, limits, 1 if self.rolling else self.slots)
        rivals = [record for record in self.trial_log.records if record.eligible]
        history = [
            [r.outcome.rungs[rung] for r in rivals if len(r.outcome.rungs) > rung]
            for rung in range(RUNGS)
        ]
        if self.rolling:  # Each job stores them, so all of them would take room for every trial.
            history = [thinned(scores, _SCORES_FOR_A_RUNG * len(packs[0])) for scores in history]
        params = [[points[place] for place in pack] for pack in packs]
        wave = self.trial_log.ask(params, history if self.search.prune and not self.inner else None)
        return [self._search_job(entry) for entry in wave]

    @cached_property
    def _shares_classifier(self) -> bool:
        """Whether the trials train their classifiers in so few ways that each is worth storing."""
        ranges = (span for key, span in self.study.ranges.items() if key.startswith(_OF_CLASSIFIER))
        ways = math.prod(len(span.options() or range(self.budget)) for span in ranges)
        return 2 * ways <= self.budget

    def _search_job(self, entry: Entry) -> TrainJob:
        curves = self.run.curves(self.study.name)
        return replace(self._job(entry), curves=curves, shares_classifier=self._shares_classifier)

    def _job(self, entry: Entry) -> TrainJob:
        return TrainJob(
            self.title,
            entry.folder,
            self.dataset.only("train", "validation"),
            entry.numbers,
            entry.params,
            trials=[self.study.trial(point) for point in entry.params],
            rule=replace(rule_of(self.experiment, self.dataset), evaluation=self._evaluation),
            pruner=None if entry.rungs is None else Pruner(entry.rungs),
            shared_stages=self.run.scratch / "stages",
            curves=None,
            checkpoint_seconds=self.experiment.resources.checkpoint_seconds,
            start=self.run.start(self.study.name) if self.start else None,
            inner=self.inner if self._final_seeds is None else (),
        )
