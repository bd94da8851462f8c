"""Keeps `results.json` in proportion. Each `winner.json` still lists every group."""

from collections.abc import Mapping
from typing import Any

_LONGEST, _KEPT = 1000, 100
# The lists of METRICS that grow with the data, and the score that ranks their entries, if any.
_LISTS = {
    "groups": "accuracy",
    "environments": "accuracy",
    "identity_groups": "accuracy",
    "attributes": "auroc",
    "without_positives": None,
    "without_negatives": None,
}
OMITTED = "omitted"


def abridged(document: Any) -> Any:
    """In each METRICS, a list of over 1,000 keeps its worst 100, and `omitted` counts the rest."""
    if isinstance(document, list):
        return [abridged(item) for item in document]
    if not isinstance(document, Mapping):
        return document
    if not isinstance(document.get("worst_class"), float):
        return {key: abridged(value) for key, value in document.items()}
    long = [key for key in _LISTS if len(document.get(key) or ()) > _LONGEST]
    kept = {key: _worst(document[key], _LISTS[key]) for key in long}
    omitted = {OMITTED: {key: len(document[key]) - _KEPT for key in long}} if long else {}
    return {**document, **kept, **omitted}


def _worst(cells: list[Any], score: str | None) -> list[Any]:
    if score is None:
        return cells[:_KEPT]
    return sorted(cells, key=lambda cell: (cell.get(score) is None, cell.get(score)))[:_KEPT]
