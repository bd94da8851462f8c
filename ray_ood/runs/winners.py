"""Finds a winner's folder in a run, and reads its `winner.json`."""

from typing import Any

from ray_ood.data.pins import study_named
from ray_ood.errors import UserError, unknown
from ray_ood.evaluation.recommendation import recommend
from ray_ood.io.storage import Folder, Location
from ray_ood.runs import RESULTS, RESULTS_FORMAT, RUN, WINNER, WINNER_FORMAT


def read_winner(folder: Folder) -> dict[str, Any] | None:
    """What `winner.json` holds, unless the winner is yet to be scored, or scored again."""
    winner = folder.read_json(WINNER, WINNER_FORMAT) if folder.has(WINNER) else None
    return None if winner is None or winner.get("unfinished") else winner


def mark_unfinished(folder: Folder) -> None:
    """Its scores no longer count, but the file still says which trial the model is of."""
    folder.write_json(
        WINNER, WINNER_FORMAT, folder.read_json(WINNER, WINNER_FORMAT) | {"unfinished": True}
    )


def find_winner(run: Location, method: str | None = None) -> Folder:
    """The folder of that study's saved model, or of the recommended one's. `run` may be it."""
    folder = Folder.at(run)
    if folder.has("model.json"):
        if method is not None:
            raise UserError(f"{folder} holds one model. Leave out --method, or name the run.")
        return folder
    if not folder.has(RESULTS):
        if folder.has(RUN):
            raise UserError(f"{folder} has no results yet. Run the same `ray-ood tune` to its end.")
        raise UserError(f"{folder} is not a run. Name the --out folder of `ray-ood tune`.")
    results = folder.read_json(RESULTS, RESULTS_FORMAT)
    studies = results.get("methods", {})
    if method is not None and (method := study_named(method, studies)) not in studies:
        raise unknown("method", method, studies, str(folder))
    name = method or results.get("recommended") or recommend(studies)
    if not (where := studies.get(name, {}).get("folder")):
        raise UserError(f"{name or folder} has no winner. `ray-ood status {folder}` says why.")
    if ".." in where.split("/"):
        raise UserError(f"{folder / RESULTS} is damaged: a winner lies outside the run.")
    return folder / str(where)
