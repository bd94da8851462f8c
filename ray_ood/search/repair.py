"""Brings a stored run up to date before it is continued: damaged files, and stale row names.

A file is repaired by taking back the mark that says its step is done. `TrialLog` does the same for
the search's own records as it reads them.

Row names and entities are renewed from the data. Its fingerprint leaves them out, so a run can be
continued after a table was pseudonymised.
"""

import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from ray_ood.data import labels as found
from ray_ood.data.dataset import NAME_COLUMNS, Dataset
from ray_ood.errors import StorageError, UserError
from ray_ood.evaluation.anonymity import without_row_names
from ray_ood.io.checksums import CheckedParquet, DamagedFile
from ray_ood.io.events import note
from ray_ood.io.storage import Folder
from ray_ood.models.description import DESCRIPTION, FORMAT, WEIGHTS
from ray_ood.models.plugged import CODE, saved_plugin
from ray_ood.models.saving import load_weights
from ray_ood.runs import WINNER, WINNER_FORMAT
from ray_ood.runs import own_files as own
from ray_ood.runs.about import ABOUT
from ray_ood.runs.experiment import EXPERIMENT, Experiment, paths_file
from ray_ood.runs.own_files import ENVIRONMENTS
from ray_ood.runs.records import FAILURE, HELD_OUT_LOGITS, LOGITS, MODEL, ROWS_FORMAT, TRAIN_LOGITS
from ray_ood.runs.run import Run
from ray_ood.runs.winners import mark_unfinished, read_winner
from ray_ood.training.checkpoint import FILE as CHECKPOINT
from ray_ood.training.study import KINDS


def _check(folder: Folder, name: str) -> None:
    if (file := (folder / name).uri).endswith(".safetensors"):
        load_weights(folder, name)
    elif file.endswith(".parquet"):
        folder.read_checked(name, CheckedParquet.verify, ROWS_FORMAT)
    elif file.endswith(".json"):
        folder.read_json(name, FORMAT if file.endswith(DESCRIPTION) else WINNER_FORMAT)


def _damaged(folder: Folder, names: Iterable[str], needed: Iterable[str] = ()) -> list[str]:
    """Say and return which of these files are damaged, and which of the `needed` are missing."""
    faults = {name: f"{folder / name} is missing." for name in needed if not folder.has(name)}
    for name in filter(folder.has, names):
        try:
            _check(folder, name)
        except DamagedFile as error:
            faults[name] = error.fault
    for fault in faults.values():
        note(f"{fault} It will be made again.")
    return list(faults)


def repair(run: Run, experiment: Experiment) -> None:
    """The caller holds the run's lease. Only this command's studies can be trained again."""
    for name in _damaged(run.folder, [ABOUT]):
        run.folder.delete(name)
    for name in _damaged(run.scratch, run.scratch.files()):
        run.scratch.delete(name)
    for kind in experiment.kinds_of_groups:
        folder, files = run.groups(kind), (found.SUMMARY, found.ROWS)
        if folder.has(found.SUMMARY) and _damaged(folder, files, needed=files):
            folder.delete(found.SUMMARY)
    for study in experiment.studies:
        if _damaged(run.start(study.name), (own.START, WEIGHTS)):
            run.start(study.name).delete(WEIGHTS)
            run.start(study.name).delete(own.START)
        _repair_jobs(run.jobs(study.name))
        _repair_winner(run.winner(study.name), run.stored_rows(study.name))


def _repair_jobs(study: Folder) -> None:
    search = f"{own.SEARCH_JOB}/({own.one_of(CHECKPOINT, FAILURE)}|{MODEL}/{own.IN_MODEL})"
    pattern = f"{search}|{own.FINALS}/{own.IN_FINALS}"
    for name in _damaged(study, [name for name in study.files() if re.fullmatch(pattern, name)]):
        outer, inner, *deeper = name.split("/")
        if not deeper:
            study.delete(name)
        elif inner == MODEL:
            own.delete_model(study / outer / MODEL)
        else:
            own.delete_job(study / outer / inner)


def _changed_code(folder: Folder) -> list[str]:
    """A model of a user's own class has its file's hash in its name. The file is not run."""
    try:
        saved_plugin(folder, folder.read_json(DESCRIPTION, FORMAT)["model"]["name"], True)
    except StorageError:
        raise
    except UserError:
        note(f"{folder / CODE} has changed since training. It will be made again.")
        return [CODE]
    return []


def _repair_winner(folder: Folder, rows: Folder) -> None:
    if not folder.has(WINNER):
        return
    again = f"The model in {folder} will be trained again. Its scores and predictions may change."
    if _damaged(folder, [WINNER]):
        note(again)
        folder.delete(WINNER)
        return
    winner = folder.read_json(WINNER, WINNER_FORMAT)
    trained = [HELD_OUT_LOGITS] * ("fitted_on_validation" in winner)
    trained += [own.ENVIRONMENTS] * ("findings" in winner)
    scored = [LOGITS] + [TRAIN_LOGITS] * rows.has(TRAIN_LOGITS)
    untrained = _damaged(folder, own.MODEL_FILES, needed=(DESCRIPTION, WEIGHTS))
    untrained = untrained or _changed_code(folder)
    untrained += _damaged(rows, trained, needed=trained)
    unscored = _damaged(rows, scored, needed=scored) + _damaged(folder, (), needed=[EXPERIMENT])
    if untrained or unscored or _damaged(paths_file(folder), [""]):
        mark_unfinished(folder)
    if untrained:
        note(again)
        folder.delete(DESCRIPTION)


class _Names:
    def __init__(self, dataset: Dataset) -> None:
        self.splits = list(dataset.manifest.splits)
        tables = [dataset.columns(split, list(NAME_COLUMNS)) for split in self.splits]
        self.table = pa.concat_tables(tables)
        self.starts = [sum(map(len, tables[:place])) for place in range(len(tables))]

    def renew(self, folder: Folder, file: str) -> bool:
        """Whether the file had other names. One that has no `split` lists training rows."""
        stored = folder.read_parquet(file, lambda parquet: parquet.schema_arrow.names)
        named = [name for name in NAME_COLUMNS if name in stored]
        rows = folder.read_table(file, [n for n in ("split", "row_id", *named) if n in stored])
        split = rows["split"] if "split" in stored else pa.repeat("train", len(rows))
        start = pa.array(self.starts).take(pc.index_in(split, pa.array(self.splits)))
        current = self.table.take(pc.add(start, rows["row_id"]))
        if all(current[name].equals(rows[name]) for name in named):
            return False
        table = folder.read_table(file)
        for name in named:
            table = table.set_column(stored.index(name), name, current[name])
        folder.write_table(file, ROWS_FORMAT, table)
        return True

    def in_training(self, row: int) -> str:
        return str(self.table["name"][self.starts[self.splits.index("train")] + row].as_py())


def renew_row_names(run: Run, dataset: Dataset) -> None:
    if not (any(run.stored_rows(s).has() for s in run.studies()) or run.folder.has("groups")):
        return
    names = _Names(dataset)
    for study in run.studies():
        if (winner := read_winner(run.winner(study))) is None:
            continue
        rows = run.stored_rows(study)
        for file in filter(rows.has, (LOGITS, TRAIN_LOGITS, ENVIRONMENTS)):
            if names.renew(rows, file) and "findings" in winner:
                findings = without_row_names(winner["findings"])
                run.winner(study).write_json(WINNER, WINNER_FORMAT, winner | {"findings": findings})
    for folder in map(run.groups, KINDS):
        if folder.has(found.SUMMARY):
            _renew_groups(folder, names, dataset.manifest.fingerprint)


def _renew_groups(folder: Folder, names: _Names, fingerprint: str) -> None:
    summary = folder.read_json(found.SUMMARY, found.FORMAT)
    if summary["asked"]["data"] != fingerprint:  # Every study has begun anew on other data.
        folder.delete(found.SUMMARY)
        folder.delete(found.ROWS)
        return
    names.renew(folder, found.ROWS)
    typical = [row for group in summary["groups"] for row in group["typical"]]
    if stale := [row for row in typical if row["name"] != names.in_training(row["row_id"])]:
        for row in stale:
            row["name"] = names.in_training(row["row_id"])
        folder.write_json(found.SUMMARY, found.FORMAT, summary)
