"""Finds the columns of the one model that the user named, and reads its outputs from them."""

import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from ray_ood.auditing.predictions import Classes, read_predictions
from ray_ood.auditing.scores import ClassScores, by_class, own_columns, owner_of, shared_prefix
from ray_ood.auditing.truth import some
from ray_ood.data.labels import Labels
from ray_ood.errors import UserError
from ray_ood.evaluation.positives import find_class, positive_class
from ray_ood.io.events import note
from ray_ood.tables import Cells, Coding, Table

# This many columns are read whole. More are read this many at a time, or else in chunks of rows.
_AT_ONCE = 32
_IN_MEMORY_BYTES = 32 << 20

_PREDICTION = "prediction"


class ScoreColumns:
    """The scores of a table. `cells` holds its other columns, which are read in the same pass."""

    def __init__(self, table: Table, scores: Sequence[str], others: Sequence[str]) -> None:
        self._table = table
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        # Where each column's pieces lie in the file, and their sizes in bytes.
        self._pieces: dict[str, list[tuple[int, int]]] = {name: [] for name in scores}
        if len(scores) <= _AT_ONCE:
            cells = table.read([*others, *scores])
            for name in scores:
                self._append(cells, [name])
            self.cells = replace(cells, data=cells.data.select(others))
        elif table.is_columnar:
            self.cells = table.read(others)
            for start in range(0, len(scores), _AT_ONCE):
                names = scores[start : start + _AT_ONCE]
                self._append(table.read(names), names)
        else:
            self.cells = self._stream(scores, others)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()

    def _stream(self, scores: Sequence[str], others: Sequence[str]) -> Cells:
        kept = []
        for cells in filter(len, self._table.chunks([*others, *scores])):
            self._append(cells, scores)
            # A copy, since a column may be a view that keeps its whole chunk in memory.
            kept.append(replace(cells, data=cells.data.select(others)).take(np.arange(len(cells))))
        return Cells.concat(kept) if kept else self._table.read(others)

    def _append(self, cells: Cells, names: Sequence[str]) -> None:
        for name, values in zip(names, _numbers(cells, names), strict=True):
            self._pieces[name].append((self._file.tell(), values.nbytes))
            self._file.write(values.tobytes())

    def values(self, name: str, rows: np.ndarray) -> np.ndarray:
        """A column's scores in these rows. A cell that holds no number is refused by its line."""
        pieces = []
        for start, size in self._pieces[name]:
            self._file.seek(start)
            pieces.append(self._file.read(size))
        values: np.ndarray = np.frombuffer(b"".join(pieces))[rows]
        if np.isnan(values).any():
            cells = self._table.read([name]).take(rows)
            cells.numbers(name)
            raise cells.refusal(name, np.isnan(values), "Give each labelled row a score.")
        return values


def _numbers(cells: Cells, names: Sequence[str]) -> Sequence[np.ndarray]:
    """Each column's numbers, with NaN where a cell holds none."""
    columns = cells.data.select(names).columns
    if len(names) > 1 and all(pa.types.is_floating(column.type) for column in columns):
        wide = (column.to_numpy().astype(np.float64) for column in columns)
        return [np.where(np.isfinite(values), values, np.nan) for values in wide]
    if len({column.type for column in columns}) > 1:
        return [cells.parse_numbers(name).values for name in names]
    # Parsed as one long column, since a call for each short one would take far longer.
    joined = pa.chunked_array([chunk for c in columns for chunk in c.chunks], columns[0].type)
    lines, parts = (np.tile(codes, len(names)) for codes in (cells.lines, cells.parts))
    long = Cells(pa.table({names[0]: joined}), lines, parts, cells.origins)
    return np.split(long.parse_numbers(names[0]).values, len(names))


@dataclass(frozen=True)
class Outputs:
    """`classes` begins with the label's, and goes on with those that only the scores have."""

    classes: list[str]
    prediction: np.ndarray
    scores: ClassScores | None
    positive: int | None


@dataclass(frozen=True)
class ModelColumns:
    """A column that was found by its usual name, and not named, may be another model's."""

    table: Table
    prediction: str | None
    scores: list[str]
    threshold: float | None
    named_prediction: bool
    named_scores: bool

    @classmethod
    def find(
        cls, table: Table, prediction: str | None, scores: list[str], threshold: float | None
    ) -> "ModelColumns":
        usual = table.get(_PREDICTION)
        named = table.find(prediction) if prediction else None
        found = scores or (own_columns(table.columns) if named in (None, usual) else [])
        if threshold is not None and not found:
            raise UserError("--threshold needs a score. Name its column with --score.")
        if not (named or usual or found):
            raise UserError(
                f"{table.name} has no column '{_PREDICTION}'. Name the predicted classes with "
                "--prediction, or a score with --score."
            )
        column = None if threshold is not None else named or usual
        return cls(table, column, found, threshold, bool(named), bool(scores))

    def read(
        self,
        stored: ScoreColumns,
        rows: np.ndarray,
        classes: Classes,
        labels: Labels,
        coding: Coding,
        positive: str | float | None,
        gated: bool,
    ) -> Outputs:
        """The outputs for the labelled `rows`."""
        classes, columns = self._by_class(classes)
        chosen = None if positive is None else _find_positive(positive, classes)
        predicted, scores = None, None
        if self.prediction:
            predicted = read_predictions(stored.cells.take(rows), self.prediction, classes, coding)
        if len(columns) == 1:
            score = stored.values(columns[0], rows)
            owner = owner_of(columns[0], score, classes, chosen, predicted)
            note(f"Read {columns[0]} as the score of '{classes.names[owner]}'.")
            scores = ClassScores.single(score, len(classes.names), owner)
            chosen = owner if chosen is None else chosen
            if predicted is None and self.threshold is None:
                self._check_whole(replace(scores, total=score), rows, len(classes.names))
        elif columns:
            scores = ClassScores.several(lambda k: stored.values(columns[k], rows), len(columns))
            self._check_whole(scores, rows, len(classes.names))
        named_both = self.named_prediction and self.named_scores
        if (
            scores
            and predicted is not None
            and not named_both
            and not scores.explain(predicted, labels.attribute)
        ):
            if self.named_prediction:
                note(f"Left out {some(columns)}, since {self.prediction} does not follow them.")
                scores = None
            elif self.named_scores and len(columns) > 2:
                note(f"Left out {self.prediction}, which does not follow the scores.")
                predicted = None
            elif len(columns) == 1 and len(classes.names) > 2 and not gated:
                # One class's score cannot decide among many, so no other reading is possible.
                note(
                    f"Warning: {self.prediction} does not follow {columns[0]}. Accuracy is that "
                    f"of {self.prediction}, and AUROC and calibration are those of {columns[0]}."
                )
            else:
                raise self._disagreement(columns, len(classes.names))
        if chosen is None:
            chosen = positive_class(classes.names, np.bincount(labels.label))
        if predicted is None:
            if scores is None:
                raise UserError(
                    f"{self.table.name} has no predictions. Name --prediction, or a --score."
                )
            predicted = scores.predictions(self.threshold, chosen)
        if scores and not scores.are_probabilities:
            note("The scores are not probabilities, so their calibration is not judged.")
        return Outputs(classes.names, predicted, scores, chosen)

    def _by_class(self, classes: Classes) -> tuple[Classes, list[str]]:
        if len(self.scores) < 2:
            return classes, self.scores if self.named_scores else []
        try:
            return by_class(self.scores, classes)
        except UserError:
            if self.named_scores:
                raise
            # They only look like the columns of `predict`, or the label has a class that they lack.
            return classes, []

    def _check_whole(self, scores: ClassScores, rows: np.ndarray, classes: int) -> None:
        """The largest of some of a model's probabilities is not its prediction."""
        prefix = shared_prefix(self.scores)
        others = [c for c in self.table.columns if c.startswith(prefix) and c not in self.scores]
        more = len(self.scores) + len(others) > classes
        if scores.are_probabilities or not (scores.bounded and prefix and more):
            return
        cells = self.table.read(others).take(rows)
        rest = sum(np.nan_to_num(cells.parse_numbers(name).values) for name in others)
        if replace(scores, total=scores.total + rest).are_probabilities:
            raise UserError(
                f"The scores add up to 1 only with {some(others)}, so the model has more classes. "
                "Give every class's column a --score."
            )

    def _disagreement(self, columns: list[str], classes: int) -> UserError:
        cut = "pass --threshold, such as 0.5" if classes == 2 else "give each class's --score"
        return UserError(
            f"The column {self.prediction} does not follow {some(columns)}, so they may come from "
            f"two models. To judge the predictions, pass --prediction "
            f"{shlex.quote(self.prediction or '')}. To judge the scores, {cut}."
        )


def _find_positive(name: str | float, classes: Classes) -> int:
    code = -1 if isinstance(name, bool) else classes.code(str(name))
    return code if code >= 0 else find_class(name, classes.names)
