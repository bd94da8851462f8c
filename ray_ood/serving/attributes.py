"""Reads the attribute of new rows, for a model that has a threshold for each attribute."""

import numpy as np

from ray_ood.errors import UserError
from ray_ood.models.decision import AttributeThresholds
from ray_ood.tables import Cells, Coding, Table, Vocabulary, read_attribute
from ray_ood.tables.derived import Derived, possible_columns, with_derived
from ray_ood.tables.names import affirms


class AttributeReader:
    def __init__(self, table: Table, own: AttributeThresholds) -> None:
        for name in own.columns:
            if not any(map(table.get, possible_columns([name]))):
                raise UserError(
                    f"This model has a threshold for each value of {name}, which {table.name} "
                    "lacks. Add that column. For a model that needs none, run the same `ray-ood "
                    "tune` with decision.threshold=worst_group."
                )
        self._own, self._table = own, table
        self._codes, self._vocabulary = list(own.names), Vocabulary(list(own.names.values()))
        self._exact = {name: code for code, name in own.names.items()}
        self._others = 0

    def read(self, cells: Cells) -> np.ndarray:
        """Each row's code. It is -1 where the attribute is missing, or has no threshold."""
        parts = [self._part(cells, name) for name in self._own.columns]
        if len(parts) == 1:
            (_, texts), *_ = parts
        else:
            named = [[f"{title}={text}" for text in texts] for title, texts in parts]
            texts = [", ".join(row) for row in zip(*named, strict=True)]
        distinct, places = np.unique(texts, return_inverse=True)
        codes = np.array([self._code(name) for name in distinct.tolist()], np.int64)[places]
        self._others += int((codes < 0).sum())
        return codes

    def _part(self, cells: Cells, name: str) -> tuple[str, list[str]]:
        """A column's name as training spelt it, and each row's value."""
        derived = Derived.parse(self._table, name)
        column = derived.name if derived else self._table.find(name)
        cells = with_derived(cells, filter(None, [derived]), self._own.unknown)
        coded = read_attribute(cells, [column], Coding(self._own.unknown))
        title = name[: len(name) - len(derived.name) + len(derived.column)] if derived else name
        return title, np.array([*coded.vocabulary.names, ""], object)[coded.codes].tolist()

    def _code(self, name: str) -> int:
        if name in self._exact:
            return self._exact[name]
        place = self._vocabulary.code(name)
        if place < 0 and (said := affirms(name)) is not None:  # Such as 1 for True.
            return next((code for code, own in self._own.names.items() if affirms(own) is said), -1)
        return self._codes[place] if place >= 0 else -1

    def notes(self) -> list[str]:
        if not self._others:
            return []
        return [
            f"{self._others:,} row(s) took the common threshold, since their "
            f"{' and '.join(self._own.columns)} is missing or has no threshold of its own."
        ]
