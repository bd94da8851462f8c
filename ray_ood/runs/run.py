"""A run's folder: what it was started with, and where everything in it lives."""

import contextlib
import shlex
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ray_ood.config.files import one_line
from ray_ood.data.manifest import Manifest
from ray_ood.data.pins import names_without_folders, study_named
from ray_ood.errors import UserError
from ray_ood.io.checksums import DamagedFile
from ray_ood.io.events import note
from ray_ood.io.storage import Folder
from ray_ood.models.description import WEIGHTS
from ray_ood.runs import RESULTS, RUN, WINNER, changes
from ray_ood.runs import own_files as own
from ray_ood.runs.experiment import CODE, EXPERIMENT, Experiment, paths_file, read_own, write_own
from ray_ood.runs.records import FAILURE, LOGITS, RECORDS, best_record, read_records
from ray_ood.runs.tensorboard import EVENT_FILE
from ray_ood.runs.trial_log import stored_requests
from ray_ood.training.checkpoint import FILE as CHECKPOINT
from ray_ood.training.study import KINDS, Study, slug
from ray_ood.training.study_parsing import parse_studies

_MOST_ANNOUNCED = 5
FORMAT = 2
_FIX = "Restore it from a copy, or choose another --out. The models in winners/ do not need it."


def _sketch(data: Manifest) -> dict[str, Any]:
    """Enough of a dataset to say how another differs from it."""
    return {
        "name": data.name,
        "kind of input": data.inputs.kind,
        "backbone": data.origin.get("backbone"),
        "precision": data.embedded.precision if data.embedded else None,
        "list of classes": data.classes,
        "list of attributes": data.attributes,
        **{f"number of {name} rows": split.rows for name, split in data.splits.items()},
        **{f"hash of {name} inputs": s.inputs_sha256[:8] for name, s in data.splits.items()},
    }


def _difference(before: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    changed = (key for key in {**before, **now} if before.get(key) != now.get(key))
    return next((f"{k} was {before.get(k)}, and is now {now.get(k)}" for k in changed), None)


@dataclass(frozen=True)
class Run:
    folder: Folder

    def jobs(self, study: str) -> Folder:
        return self.folder / "jobs" / slug(study)

    def winner(self, study: str) -> Folder:
        return self.folder / "winners" / slug(study)

    def rows(self, study: str) -> Folder:
        """Where the winner's logits, and all else that lists rows, are written."""
        return self.folder / "rows" / slug(study)

    def stored_rows(self, study: str) -> Folder:
        """Where they are read from: runs of format 1 keep them in the winner's own folder."""
        rows, winner = self.rows(study), self.winner(study)
        return winner if not rows.has(LOGITS) and winner.has(LOGITS) else rows

    def curves(self, study: str) -> Folder:
        return self.folder / "tensorboard" / slug(study)

    def start(self, study: str) -> Folder:
        return self.folder / "starts" / slug(study)

    def groups(self, kind: str) -> Folder:
        return self.folder / "groups" / kind

    def fold(self, name: str) -> "Run":
        return Run(self.folder / "folds" / slug(name))

    @property
    def fold_data(self) -> Folder:
        """The folds' datasets. Each command cuts them anew, and deletes them when it ends."""
        return self.folder / ".ray-ood-folds"

    @property
    def redrawn(self) -> Folder:
        """The dataset of the saved models, if the prepared one does not train on every domain."""
        return self.folder / "folds" / "all-domains.data"

    @property
    def scratch(self) -> Folder:
        """Stages that trials share. Nothing in it outlives a finished run."""
        return self.folder / ".ray-ood-scratch"

    def tracking_id(self, study: str) -> str:
        """What a tracker knows the study by, from its first trial until it is restarted."""
        jobs = self.jobs(study)
        with contextlib.suppress(DamagedFile):
            if jobs.has(own.TRACKING):
                return str(jobs.read_json(own.TRACKING, 1)["id"])
        return str(jobs.write_json(own.TRACKING, 1, {"id": uuid.uuid4().hex})["id"])

    def check_target(self) -> None:
        if self.folder.names() and not {"identity", "studies"} <= self.stored().keys():
            raise UserError(
                f"{self.folder} already holds other files. Choose a new or empty folder."
            )

    def studies(self) -> dict[str, Study]:
        """Every study of the run, from this command or an earlier one."""
        stored = self.stored()
        history = stored.get("history", {})
        return {
            name: replace(parse_studies(name, entry, {})[0], **history.get(name, {}))
            for name, entry in stored.get("studies", {}).items()
        }

    def stored(self) -> dict[str, Any]:
        return self.folder.read_json(RUN, FORMAT, _FIX) if self.folder.has(RUN) else {}

    def with_shareable_names(
        self, experiment: Experiment, restart: Collection[str] = ()
    ) -> tuple[Experiment, set[str]]:
        """Take the folders out of the studies' names, since results and winners are shared.

        A study that the run holds already keeps its name.
        """
        stored, names = self.studies(), {}
        taken = {study.name for study in experiment.studies}
        for study in experiment.studies:
            short, other = names_without_folders(study.name)
            is_free = short not in stored or _source(stored[short]) == _source(study)
            if short == study.name or study.name in stored:
                names[study.name] = study.name
            elif other not in stored and short not in taken and is_free:
                names[study.name] = short
            else:
                names[study.name] = other
            taken.add(names[study.name])
        studies = []
        for study in experiment.studies:
            fixed = dict(study.fixed)
            if isinstance(start := fixed.get("start"), str):
                fixed["start"] = names.get(start) or study_named(start, stored)
            studies.append(replace(study, name=names[study.name], fixed=fixed))
        return replace(experiment, studies=studies), {names.get(name, name) for name in restart}

    def _has_trials(self, study: str) -> bool:
        """Whether a trial has ended, or has a checkpoint, without failing.

        Until one has, a study may be changed, since nothing is lost by that.
        """
        jobs = (self.jobs(study) / name for name in self.jobs(study).names() if name.isdigit())
        try:
            return self.winner(study).has(WINNER) or any(
                best_record(read_records(job))
                if job.has(RECORDS)
                else job.has(CHECKPOINT) and not job.has(FAILURE)
                for job in jobs
            )
        except DamagedFile:
            return True

    def kept(
        self, experiment: Experiment, data: Manifest | None, restart: Collection[str] = ()
    ) -> dict[str, Study]:
        """The stored studies whose trials this command keeps. A change that cannot is refused.

        `data` is None while it is yet to be embedded.
        """
        self.check_target()
        stored = {name: study for name, study in self.studies().items() if name not in restart}
        started = [name for name in stored if self._has_trials(name)]
        in_use = {trial.groups for name in started for trial in stored[name].extremes()}
        if change := stored and self._change_for_all(experiment, data, {*in_use, experiment.judge}):
            if started:
                raise self._refusal(change, "choose another --out")
            return {}
        for study in experiment.studies:
            if study.name in stored and changes.differing(stored[study.name], study):
                if study.name in started:
                    self._check_change(stored[study.name], study, experiment.search.trials)
                else:
                    del stored[study.name]
        return stored

    def _check_change(self, before: Study, now: Study, trials: int) -> None:
        asked = stored_requests(self.jobs(now.name))
        if change := changes.objection(before, now, asked):
            fix = f"start that study again with --restart {shlex.quote(now.name)}"
            raise self._refusal(f"for {now.name}, {change}", fix)
        space = changes.Space(changes.continued(before, now))
        if (now.search.trials or trials) <= len(asked) and not any(map(space.holds, asked)):
            raise UserError(
                f"None of the {len(asked):,} trials of {now.name} lies inside its new ranges, so "
                f"it would have no winner. Give it more, as with --trials {2 * len(asked)}."
            )

    def _change_for_all(
        self, experiment: Experiment, data: Manifest | None, groups: Collection[str | None]
    ) -> str | None:
        stored = self.stored()
        if data and stored["identity"]["data"] != data.fingerprint:
            # Earlier runs did not store every fact.
            change = _difference(_sketch(data) | stored.get("data", {}), _sketch(data))
            return f"the data's {change}" if change else "the data has other labels or settings"
        # Groups on which no trial has drawn may be inferred otherwise.
        free = {_inference(kind) for kind in KINDS if kind not in groups}
        before = {key: value for key, value in stored["identity"].items() if key not in free}
        before = {"search.limit": None, "folds": None} | before
        now = {"folds": None} | _search(experiment)
        return _difference(before, {key: now.get(key, value) for key, value in before.items()})

    def _refusal(self, change: str, fix: str) -> UserError:
        return UserError(
            f"{self.folder} holds a run that cannot be continued: {change}. "
            f"Undo the change, or {fix}."
        )

    def open(
        self, experiment: Experiment, data: Manifest, restart: Collection[str] = ()
    ) -> Experiment:
        """Begin the run or continue it. The caller holds its lease.

        In the experiment that is returned, each study knows how it has changed.
        """
        kept, stored = self.kept(experiment, data, restart), self.stored()
        if dropped := stored.get("studies", {}).keys() - kept.keys():
            # A study is struck out before its files go, so that half of them never count.
            entries = {name: e for name, e in stored["studies"].items() if name not in dropped}
            self.folder.write_json(RUN, FORMAT, stored | {"studies": entries})
            self.folder.delete(RESULTS)
        for name in dropped | {study.name for study in experiment.studies} - kept.keys():
            self._delete_study(name)
        if stored.get("format") == 1:
            (self.folder / "scratch/stages").delete_matching(r".+-[0-9a-f]{16}\.safetensors")
        own_studies = [
            changes.continued(kept[s.name], s) if s.name in kept else s for s in experiment.studies
        ]
        self._announce([(kept[s.name], s) for s in own_studies if s.name in kept])
        studies = kept | {study.name: study for study in own_studies}
        entries = {name: study.entry() for name, study in studies.items()}
        earlier = stored["identity"] if kept else {}
        identity = earlier | {"data": data.fingerprint, **_search(experiment)}
        document = {
            "identity": identity,
            "data": _sketch(data),
            "studies": entries,
            "decision": experiment.decision.model_dump(exclude_defaults=True),
            "decision_in_file": dict(experiment.decision_in_file),
        }
        if history := {n: changes.history(s) for n, s in studies.items() if changes.history(s)}:
            document["history"] = history
        self.folder.write_json(RUN, FORMAT, document)
        for plugin in {plugin for study in own_studies for plugin in study.plugins.values()}:
            self.folder.write(f"{CODE}/{plugin.digest}.py", plugin.source.encode())
        repeated = {n: entries[n] | self._larger_budget(s, experiment) for n, s in studies.items()}
        write_own(self.folder, experiment.document(repeated))
        return replace(experiment, studies=own_studies)

    def _larger_budget(self, study: Study, experiment: Experiment) -> dict[str, Any]:
        """What a study's entry needs to repeat all its trials, if it has more than its budget."""
        had = len(stored_requests(self.jobs(study.name)))
        is_over = had > (study.search.trials or experiment.search.trials)
        return {"search": {"trials": had}} if is_over else {}

    def _announce(self, pairs: list[tuple[Study, Study]]) -> None:
        """Say how these studies have changed since the last command."""
        changed = [(now, keys) for before, now in pairs if (keys := changes.differing(before, now))]
        if changed:
            self.folder.delete(RESULTS)  # A winner may lie outside the new ranges.
        for study, keys in changed[:_MOST_ANNOUNCED]:
            asked, space = stored_requests(self.jobs(study.name)), study.space()
            listed = ", ".join(f"{key} is now {one_line(space.get(key))}" for key in keys)
            inside = sum(map(changes.Space(study).holds, asked))
            note(
                f"In {study.name}, {listed}. Its {len(asked):,} trials are kept, and "
                f"{inside:,} of them can still win."
            )
        if rest := changed[_MOST_ANNOUNCED:]:
            note(f"{len(rest):,} more studies have changed too.")

    def _delete_study(self, name: str) -> None:
        winner = self.winner(name)
        names = [WINNER, *own.MODEL_FILES]
        names += own.ROW_FILES if self.stored_rows(name) == winner else ()
        names += [EXPERIMENT] if read_own(winner) else []
        winner.delete(WINNER)
        winner.delete_matching(own.one_of(*names))
        paths_file(winner).delete()
        self.rows(name).delete_matching(own.one_of(*own.ROW_FILES))
        self.jobs(name).delete_matching(own.IN_STUDY)
        self.curves(name).delete_matching(rf"trial-\d+/{EVENT_FILE}")
        self.start(name).delete_matching(own.one_of(own.START, WEIGHTS))


def _source(study: Study) -> list[str]:
    """Where a study's method and model come from, whatever their files hold now."""
    return [str(study.space()[key]).partition("@")[0] for key in ("method", "model.name")]


def _inference(kind: str) -> str:
    return f"`inference` for {kind}"


def _search(experiment: Experiment) -> dict[str, Any]:
    """What all the trials of a run must agree in."""
    search, inference = experiment.search, experiment.inference
    shared: dict[str, Any] = {"search.select": search.select, "search.seed": search.seed}
    shared["search.limit"] = search.limit or None
    if experiment.folds:
        shared["folds"] = experiment.folds.model_dump(exclude_none=True)
    if search.limit:  # The positive class decides which rates are compared.
        shared["decision.positive"] = experiment.decision.positive
    if experiment.judge:
        shared |= {
            "inference.select_by": experiment.judge,
            "inference.fallback": inference.fallback,
        }
    return shared | {_inference(k): experiment.inference_of(k) for k in experiment.kinds_of_groups}
