"""The end of a study: its winner is trained again on fresh seeds, and then scored."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ray_ood.data.dataset import Dataset
from ray_ood.io.events import note
from ray_ood.io.storage import Folder
from ray_ood.runs import WINNER, WINNER_FORMAT
from ray_ood.runs import own_files as own
from ray_ood.runs.experiment import Experiment
from ray_ood.runs.records import FAILURE, FORMAT, MODEL, RECORDS, Record, member_model, read_records
from ray_ood.runs.run import Run
from ray_ood.runs.trial_log import Entry, TrialLog
from ray_ood.runs.winners import read_winner
from ray_ood.search import winners
from ray_ood.search.decision import rule_of
from ray_ood.search.finalists import Chosen, Limit, packed
from ray_ood.search.jobs import Job, TrainJob
from ray_ood.search.winners import is_same_model, partners
from ray_ood.training.study import Study


def _seed_failure(folder: Folder) -> str | None:
    if folder.has(RECORDS):
        return read_records(folder)[0].outcome.cause
    return str(folder.read_json(FAILURE, FORMAT)["cause"])


def _folder(jobs: Folder, record: Record) -> Folder:
    return jobs / f"winner-{record.number:05d}"


def seed_entries(study: Study, record: Record, jobs: Folder, count: int) -> list[Entry]:
    """The jobs that train a trial again on fresh seeds, which count up from its own."""
    first = study.trial(record.params).training.seed + 1
    seeds = [(first + n) % 2**31 for n in range(count)]
    return [
        Entry(
            _folder(jobs, record) / f"seed-{seed}",
            [record.number],
            [record.params | {"training.seed": seed}],
            rungs=None,
        )
        for seed in seeds
    ]


class FinalSeeds:
    """Each step may be cut short at any point, and the next command takes it up again."""

    def __init__(
        self, study: Study, experiment: Experiment, trial_log: TrialLog, run: Run, chosen: Chosen
    ) -> None:
        self.study, self.experiment, self.run = study, experiment, run
        self.target = run.winner(study.name)
        self.jobs, self.search_model = trial_log.folder, trial_log.best_model
        self.outside = {record.number for record in trial_log.records if not record.eligible}
        self.best, self.facts = chosen.record, chosen.facts
        self.trial = study.trial(chosen.params)
        self.folder = _folder(self.jobs, self.best)
        stored = self._stored()
        # Asking for fewer seeds than a winner has takes none away.
        count = max(experiment.search.seeds, stored["seeds_asked"] if stored else 0)
        self.entries = seed_entries(study, self.best, self.jobs, count)
        self.seeds = {entry.params[0]["training.seed"]: entry.folder for entry in self.entries}
        before = stored.get("average", {}) if stored else {}
        self.average = max(experiment.search.average, before.get("asked", 1))
        self.partners = partners(study, self.best, trial_log.records, self.average)
        self.scored = bool(
            stored
            and not stored.get("unfinished")
            and stored["seeds_asked"] == count
            and before.get("partners", []) == [record.number for record in self.partners]
            and not self._has_jobs_to_retry(stored)
        )
        self.packs: dict[int, list[Entry]] = {}
        # The job that trained the model to save, for when that is damaged or gone.
        self.again = replace(chosen.entry, folder=self.folder / "best")
        self.retrained = self.again.folder / member_model(self.best.number)
        kept = [self.target, chosen.model] if stored else [chosen.model]
        self.saved = next(filter(own.has_model, kept), self.retrained)

    def _stored(self) -> dict[str, Any] | None:
        """The stored winner, if it is this trial on this seed."""
        if not self.target.has(WINNER):
            return None
        stored = self.target.read_json(WINNER, WINNER_FORMAT)
        return stored if is_same_model(stored, self.best.number, self.trial) else None

    def _has_jobs_to_retry(self, stored: dict[str, Any]) -> bool:
        """Whether a job raised or died. The folders of all are then kept for another try."""
        lost = self.partners and len(stored["average"]["trials"]) <= len(self.partners)
        return bool(stored["failed_seeds"] or lost) and any(
            re.fullmatch(own.IN_FINALS, name) for name in self.folder.files()
        )

    def seed_jobs(self, make: Callable[[Entry], TrainJob]) -> Iterator[Job]:
        if self.saved == self.retrained and not self.again.folder.has(RECORDS):
            yield replace(make(self.again), keeps_all=True)
        yield from (make(entry) for entry in self.entries if not entry.folder.has(RECORDS))

    def partner_jobs(self, make: Callable[[Entry], TrainJob], limit: Limit) -> Iterator[Job]:
        """The next best trials, on the winner's own seed and on each fresh one."""
        for seed in (self.trial.training.seed, *self.seeds):
            each = [seed] * len(self.partners)
            self.packs[seed] = packed(
                self.study, self.partners, each, self.folder, "partners", limit
            )
            for pack in self.packs[seed]:
                if not pack.folder.has(RECORDS):
                    yield replace(make(pack), keeps_all=True)

    def _partner_models(self) -> dict[int, dict[int, Folder]]:
        """By trial and then by seed. One that failed on any seed is left out on all."""
        models: dict[int, dict[int, Folder]] = {record.number: {} for record in self.partners}
        for seed, packs in self.packs.items():
            for pack in packs:
                for number in pack.numbers:
                    models[number][seed] = pack.folder / member_model(number)
        return {n: each for n, each in models.items() if all(map(own.has_model, each.values()))}

    def _draws_on(self, inherited: list[str]) -> dict[str, Any]:
        """Only a user's own code could say this later, so the winner keeps it."""
        trial = self.trial
        needs = set() if trial.groups else trial.needs("train")
        facts: dict[str, Any] = {"needs": sorted(needs | set(inherited))}
        if trial.method.fitted_on_validation():
            facts["fitted_on_validation"] = ["label"] if trial.groups else ["label", "attribute"]
        if start := self.study.start:
            facts["start"] = start
        return facts

    def score_job(self, dataset: Dataset, inherited: list[str]) -> winners.ScoreJob:
        """`inherited` names the training labels that the first weights drew on."""
        causes = {seed: _seed_failure(folder) for seed, folder in self.seeds.items()}
        facts: dict[str, Any] = {
            "trial": self.best.number,
            "seeds_asked": len(self.seeds),
            **self.facts,
            "config": self.trial.entry(),
            "failed_seeds": [{"seed": s, "cause": cause} for s, cause in causes.items() if cause],
        }
        facts |= self._draws_on(inherited)
        if self.partners:
            facts["average"] = {
                "asked": self.average,
                "partners": [r.number for r in self.partners],
            }
        search = self.experiment.search.model_copy(
            update={"trials": 1, "finalists": None, "average": 1, "hours": None}
        )
        alone, name = replace(self.experiment, search=search), self.study.name
        if (before := read_winner(self.target)) and not self._stored():
            reason = self._why_replaced(before["trial"])
            note(f"In {name}, {reason}, so its model replaces the one in {self.target}.")
        return winners.ScoreJob(
            self.study.name,
            self.folder,
            dataset,
            self.trial,
            saved=self.saved,
            saved_rows=self.run.stored_rows(name) if self.saved == self.target else self.saved,
            seeds={seed: folder / MODEL for seed, folder in self.seeds.items() if not causes[seed]},
            partners=self._partner_models(),
            rule=rule_of(alone, dataset),
            facts=facts,
            experiment=alone.document({self.study.name: self.trial.entry()}),
            target=self.target,
            target_rows=self.run.rows(name),
        )

    def _why_replaced(self, earlier: int) -> str:
        if earlier in self.outside:
            return f"trial {earlier} is outside the ranges now, and trial {self.best.number} wins"
        if earlier == self.best.number:
            return f"trial {earlier} was trained on another seed"
        return f"trial {self.best.number} did better than trial {earlier}"

    def _renew_finalists(self) -> None:
        """A winner that has beaten other finalists than before needs no scoring again."""
        finalists = self.facts.get("finalists")
        if self.scored and (stored := self._stored()) and stored.get("finalists") != finalists:
            self.target.write_json(WINNER, WINNER_FORMAT, stored | {"finalists": finalists})

    def clear(self) -> None:
        """Once the winner is scored, delete the models that it was scored from."""
        self._renew_finalists()
        if self.search_model:
            own.delete_model(self.search_model)
        jobs = [*self.seeds.values(), *(p.folder for packs in self.packs.values() for p in packs)]
        may_retry = not self.scored and not all(job.has(RECORDS) for job in jobs)
        for name in self.jobs.names():
            folder = self.jobs / name
            if re.fullmatch(own.FINALS, name) and not (may_retry and folder == self.folder):
                # Records first, since a seed that has them is taken to have its model.
                folder.delete_matching(f"{own.FINAL_JOB}/{RECORDS}")
                folder.delete_matching(own.IN_FINALS)
