"""Writes what a run leaves for its reader: `results.json`, `trials.parquet` and `study.db`."""

import contextlib
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa

from ray_ood.config.sections import DecisionSettings
from ray_ood.data.labels import FORMAT as GROUPS_FORMAT
from ray_ood.data.labels import SUMMARY
from ray_ood.data.pins import without_paths
from ray_ood.evaluation.anonymity import without_row_names
from ray_ood.evaluation.folds import mean_over_folds
from ray_ood.evaluation.recommendation import recommendation
from ray_ood.evaluation.selection import RULES
from ray_ood.evaluation.shift import fall_on_test
from ray_ood.io.checksums import DamagedFile
from ray_ood.runs import RESULTS, RESULTS_FORMAT, STUDY_DB, TRIALS
from ray_ood.runs.about import About
from ray_ood.runs.abridging import abridged
from ray_ood.runs.folds import fold_runs
from ray_ood.runs.records import Record, best_record
from ray_ood.runs.run import Run
from ray_ood.runs.trial_log import stored_records
from ray_ood.runs.winners import read_winner
from ray_ood.search import optuna_study
from ray_ood.search.saturation import saturation
from ray_ood.training.study import KINDS, Study
from ray_ood.training.trial import TrialResult

FORMAT = 1
# What a study in `results.json` repeats of its entry in each fold's own.
_OF_A_FOLD = (
    "validation",
    "test",
    "seeds",
    "saved",
    "config",
    "trial",
    "step",
    "trials",
    "selection",
)
Studies = dict[str, tuple[Study, list[Record]]]


def read_studies(run: Run) -> Studies:
    """The trials that have ended so far, by study."""
    return {name: (s, stored_records(run.jobs(name), s)) for name, s in run.studies().items()}


def write_trials(run: Run) -> Studies:
    studies = read_studies(run)
    run.folder.write_table(TRIALS, FORMAT, _trials_table(studies))
    run.folder.write(STUDY_DB, optuna_study.export(studies))
    return studies


def write_results(run: Run, studies: Studies) -> dict[str, Any]:
    return run.folder.write_json(RESULTS, RESULTS_FORMAT, abridged(gather_results(run, studies)))


def gather_results(run: Run, studies: Studies) -> dict[str, Any]:
    """What `results.json` would hold now, from the run's folder alone."""
    about = About.read(run)
    entries = {name: _entry(run, *pair, about) for name, pair in studies.items()}
    found = {kind: run.groups(kind) for kind in KINDS if run.groups(kind).has(SUMMARY)}
    groups = {
        kind: without_row_names(folder.read_json(SUMMARY, GROUPS_FORMAT))
        for kind, folder in found.items()
    }
    identity = run.stored().get("identity", {})
    folds = _add_folds(entries, run, identity["folds"]) if about.folds else None
    scored = {name: entry for name, entry in entries.items() if entry["test"]}
    judge = groups.get(identity.get("inference.select_by"))
    chosen = recommendation(scored, judge, _earlier_results(run))
    results = {
        "data": about.data,
        "recommended": chosen["study"],
        "recommendation": chosen,
        "methods": entries,
        **({"folds": folds} if folds else {}),
        **({"inferred": groups} if groups else {}),
        "versions": about.versions,
    }
    return without_paths(results)[0]


def _add_folds(
    entries: dict[str, dict[str, Any]], run: Run, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Give each study its folds, and their mean as its `test`. Return the run's own `folds`."""
    select, runs = settings["select"] if "by" in settings else None, fold_runs(run)
    for entry in entries.values():
        entry |= {"folds": {}, "fold_selection": select, "test_without_folds": entry["test"]}
    for name, fold in runs.items():
        studies = read_studies(fold)
        found = gather_results(fold, studies)["methods"] if fold.stored() else {}
        for study, entry in entries.items():
            own, where = found.get(study, {}), fold.winner(study).uri[len(run.folder.uri) + 1 :]
            entry["folds"][name] = {key: own.get(key) for key in _OF_A_FOLD} | {
                "fold_selection": select,
                "folder": where if "folder" in own else None,
            }
            if select == "leave_one_domain_out" and "trial" in own:
                chosen = next(r for r in studies[study][1] if r.number == own["trial"])
                entry["folds"][name]["left_out_score"] = chosen.outcome.at_best("score")
    for entry in entries.values():
        tests = [fold["test"] for fold in entry["folds"].values()]
        each = [{s["seed"]: s["test"] for s in f["seeds"] or ()} for f in entry["folds"].values()]
        seeds = [[own[seed] for own in each] for seed in each[0] if all(seed in o for o in each)]
        entry["test"] = mean_over_folds(tests, seeds) if entry["test"] and all(tests) else None
    return {"by": settings.get("by"), "select": select, "names": list(runs)}


def _earlier_results(run: Run) -> dict[str, Any]:
    with contextlib.suppress(DamagedFile):
        return run.folder.read_json(RESULTS, RESULTS_FORMAT) if run.folder.has(RESULTS) else {}
    return {}


def _entry(run: Run, study: Study, records: list[Record], about: About) -> dict[str, Any]:
    select = about.selection
    statuses = [record.outcome.status for record in records]
    entry: dict[str, Any] = {
        "method": study.method,
        "config": None,
        "searched": list(study.ranges),
        "selection": select,
        "trials": len(records),
        "pruned": statuses.count("pruned"),
        "failed": [
            {"trial": record.number, "cause": record.outcome.cause}
            for record in records
            if record.outcome.status == "failed"
        ],
        "validation": None,
        "test": None,
        "seeds": [],
        "saved": None,
    }
    if tied := saturation(records):
        entry["saturation"] = asdict(tied)
    folder, best = run.winner(study.name), best_record(records)
    if best is None or (winner := read_winner(folder)) is None:
        return entry
    if "findings" in winner:
        winner["findings"] = without_row_names(winner["findings"])
    del winner["format"], winner["seeds_asked"]
    params = {record.number: record.params for record in records if record.eligible}
    # It ended after the records were read, or a changed range has ruled it out.
    if winner["trial"] not in params:
        return entry
    trial = study.trial(params[winner["trial"]])
    # Only a user's own code could say what it reads, so the winner holds what it said.
    needs = set(winner.pop("needs") if "needs" in winner else trial.method.needs(trial.config))
    if "environment" in needs and not about.has_environments:
        needs = needs - {"environment"} | {"attribute"}
    if "attribute" in needs and not (about.has_attributes or trial.groups):
        needs = needs - {"attribute"} | {"environment"}
    on_validation = {RULES[select].needs, *winner.get("fitted_on_validation", ())} - {"label"}
    asked = DecisionSettings.parse(winner.get("decision", {}).get("asked") or {}, "decision")
    if asked.reads_attribute or "limit" in winner:
        on_validation.add("attribute")
    used = {
        "train": ["label", *sorted(needs)],
        "validation": ["label", *sorted(filter(None, on_validation))],
    }
    where = folder.uri.removeprefix(f"{run.folder.uri}/")
    entry |= winner | {"labels_used": used, "folder": where}
    return entry | ({"fall_on_test": fall} if (fall := fall_on_test(entry)) else {})


def _trials_table(studies: Mapping[str, tuple[Study, Sequence[Record]]]) -> pa.Table:
    """One row for each evaluation of each trial; a trial that had none has one row."""
    trials, best, outcomes = [], [], []
    for name, (study, records) in studies.items():
        for record in records:
            outcome = record.outcome
            trials.append(
                {
                    "study": name,
                    "method": study.method,
                    "trial": record.number,
                    "status": outcome.status,
                    "eligible": record.eligible,
                    "cause": outcome.cause,
                    "remark": outcome.remark,
                    "steps_taken": outcome.steps,
                    "seconds": record.seconds,
                    "config": json.dumps(study.trial(record.params).entry()),
                    **{f"param.{key}": value for key, value in record.params.items()},
                }
            )
            outcomes.append(outcome)
            best += [place == outcome.best for place in range(_rows(outcome))]
    owners = np.repeat(np.arange(len(trials)), [_rows(outcome) for outcome in outcomes])
    columns = {name: column.take(owners) for name, column in _columns(trials).items()}
    columns["best"] = pa.array(best, pa.bool_())
    for name in dict.fromkeys(name for outcome in outcomes for name in outcome.evaluations):
        series = (o.evaluations.get(name) or itertools.repeat(None, _rows(o)) for o in outcomes)
        columns[name] = pa.array(itertools.chain.from_iterable(series))
    return pa.table(columns)


def _rows(outcome: TrialResult) -> int:
    return len(outcome.evaluations.get("step", [None]))


def _columns(rows: Sequence[Mapping[str, Any]]) -> dict[str, pa.Array]:
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        try:
            columns[name] = pa.array(values, pa.string() if name in ("cause", "remark") else None)
        except (pa.ArrowInvalid, pa.ArrowTypeError):  # A choice between a number and a word.
            columns[name] = pa.array([None if value is None else str(value) for value in values])
    return columns
