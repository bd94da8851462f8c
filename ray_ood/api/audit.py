"""`audit`: the metrics of any model's predictions, by group."""

import json as json_module
import math
import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ray_ood.auditing import truth
from ray_ood.auditing.gates import Gates
from ray_ood.auditing.model import ModelColumns, Outputs, ScoreColumns
from ray_ood.auditing.predictions import Classes, check_unlabelled
from ray_ood.auditing.slices import table_slices
from ray_ood.data.dataset import Dataset
from ray_ood.data.labels import Labels
from ray_ood.data.manifest import MANIFEST
from ray_ood.errors import UserError
from ray_ood.evaluation.intervals import with_intervals
from ray_ood.evaluation.metrics import Metrics, Scores
from ray_ood.evaluation.positives import Detection
from ray_ood.evaluation.support import without_rows
from ray_ood.io.events import note
from ray_ood.io.storage import Folder
from ray_ood.reporting.terminal.diagnosis import print_slices
from ray_ood.reporting.terminal.metrics import print_audit
from ray_ood.tables import Coding, Table, TableSource, open_table
from ray_ood.tables.derived import check_variation, possible_columns, with_derived
from ray_ood.tables.values import class_names, read_weights


def audit(
    source: TableSource,
    *,
    label: str,
    prediction: str | None = None,
    attribute: str | Sequence[str] | None = None,
    score: str | Sequence[str] | None = None,
    positive: str | float | None = None,
    threshold: float | None = None,
    weight: str | None = None,
    train: TableSource | None = None,
    min_worst_group: float | None = None,
    max_equalized_odds: float | None = None,
    max_equal_opportunity: float | None = None,
    max_demographic_parity: float | None = None,
    skip_unlabelled: bool = False,
    find_slices: bool = False,
    json: bool = False,
    unknown: str | float | Sequence[str | float] | None = None,
    exact: str | Sequence[str] | None = None,
    ignore_case: str | Sequence[str] | None = None,
    columns: str | Sequence[str] | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
) -> Metrics:
    """Measure any model's predictions in each group, and print the metrics.

    A group is the rows that share one class and one value of the attribute.

    Parameters
    ----------
    source : path, DataFrame, Arrow table or Ray Dataset
        The table that holds the labels and the model's predictions or scores.
    label : str
        The column of true classes.
    prediction : str, optional
        The column of predicted classes. The default is the column named `prediction`.
    attribute : str or list of str, optional
        The columns that define the groups. Without any, each class is a group. As in `prepare`,
        "age:25,45,65" bins a number.
    score : str or list of str, optional
        The column of one class's scores, or one column for each class. The default is the
        `probability_CLASS` columns that `predict` writes.
    positive : str or number, optional
        The class to detect, for sensitivity, AUROC and the like.
    threshold : float, optional
        Predict the positive class where the score reaches this value. Use it in place of
        `prediction`.
    weight : str, optional
        The column that says how much each row counts.
    train : path or table, optional
        The training rows, or a prepared dataset. The sizes of its groups are the weights of the
        metric `train_weighted`.
    min_worst_group : float, optional
        The accuracy that the worst group must reach, as 0.8 or 80. The result's `passed` says
        whether it does.
    max_equalized_odds, max_equal_opportunity, max_demographic_parity : float, optional
        The largest gap between attributes that may pass, as 0.05 or 5.
    skip_unlabelled : bool, default False
        Apply those bounds even if most rows have no label.
    find_slices : bool, default False
        Search the other columns for short rules under which the model fails. The result's
        `slices` lists them, worst first.
    json : bool, default False
        Print the metrics as JSON instead of tables.
    unknown, exact, ignore_case, columns, sheet, decimal : optional
        How to read the table, as for `prepare`.

    Returns
    -------
    dict
        The metrics, such as `accuracy` and `worst_group`. `groups` has each group's accuracy
        with its 95% interval, and `worst` is the group with the lowest.

    Examples
    --------
    >>> import pandas as pd
    >>> import ray_ood
    >>> rows = pd.DataFrame({
    ...     "site":       ["a", "a", "a", "a", "b", "b", "b", "b"],
    ...     "sick":       [0, 0, 1, 1, 0, 0, 1, 1],
    ...     "prediction": [0, 0, 1, 1, 0, 0, 1, 0],
    ... })
    >>> metrics = ray_ood.audit(rows, label="sick", attribute="site", min_worst_group=0.8)
    >>> metrics["accuracy"], metrics["worst_group"], metrics["passed"]
    (0.875, 0.5, False)
    """
    gaps = {
        "equalized_odds": max_equalized_odds,
        "equal_opportunity": max_equal_opportunity,
        "demographic_parity": max_demographic_parity,
    }
    gates = Gates.asked(min_worst_group, gaps)
    attributes, scored = _listed(attribute), _listed(score)
    if threshold is not None and (prediction or not math.isfinite(threshold)):
        raise UserError(
            "--threshold turns a --score into predictions. Give a finite number, and leave out "
            "--prediction."
        )
    if train is not None and not attributes:
        raise UserError("--train weights the groups, so it needs an --attribute. Name one.")
    expected = [label, *possible_columns(attributes), *scored, *_listed(prediction)]
    table = _opened(
        open_table(source, expect=expected, columns=columns, sheet=sheet, decimal=decimal)
    )
    label, weights = table.find(label), _found(table, weight)
    attributes, derived = truth.find_attributes(table, attributes)
    coding = Coding(_listed(unknown), _found(table, exact), _found(table, ignore_case))
    model = ModelColumns.find(table, prediction, _found(table, scored), threshold)
    if label in [
        *truth.source_columns(attributes, derived),
        *weights,
        *model.scores,
        model.prediction,
    ]:
        raise UserError(
            f"{label} is the label, so it cannot also be an attribute, the weight, a score or the "
            "prediction. Name another column."
        )

    others = truth.source_columns(
        [label, *attributes, *weights, *_listed(model.prediction)], derived
    )
    with ScoreColumns(table, model.scores, others) as stored:
        stored.cells = with_derived(stored.cells, derived, coding.unknown)
        check_variation(stored.cells, derived)
        rows = truth.labelled_rows(stored.cells, label, coding)
        unlabelled = len(stored.cells) - len(rows)
        if model.prediction:
            check_unlabelled(stored.cells, label, model.prediction, coding)
        if gates.flags and not skip_unlabelled:
            truth.check_coverage(stored.cells, rows, label, attributes, coding, gates.flags[0])
        counted = None
        if weights:
            counted = read_weights(stored.cells.take(rows), weights[0])
            rows, counted = rows[counted > 0], counted[counted > 0]
        cells = stored.cells.take(rows)
        coded = truth.read_classes(cells, label, coding)
        labels = truth.read_labels(cells, label, coded, attributes, coding)
        classes = Classes(label, coded.vocabulary, class_names(table.schema.field(label)) or ())
        outputs = model.read(stored, rows, classes, labels, coding, positive, bool(gates.flags))
        labels = replace(labels, classes=outputs.classes, weight=counted)
        shares = None
        if train is not None:
            # A file without a header may be laid out as the audited one, less the model's columns.
            raw = [name for name in table.columns if name not in {model.prediction, *model.scores}]
            headers = [raw, table.columns]
            trained = _training_labels(train, label, attributes, coding, headers, decimal)
            shares = truth.train_groups(trained, labels)
        metrics = with_intervals(_metrics(outputs, labels, shares), labels)

    metrics |= {"unlabelled": unlabelled} | gates.judge(metrics)
    if find_slices:
        ours = [model.prediction, *model.scores, *weights]
        metrics["slices"] = table_slices(table, rows, label, ours, labels, outputs.prediction)
    for subject in without_rows(labels):
        note(f"{subject} no rows, so the audit cannot measure the model there.")
    if json:
        print(json_module.dumps(metrics, indent=1))
    else:
        print_audit(metrics)
        if find_slices:
            print_slices(metrics["slices"])
    return metrics


def _metrics(outputs: Outputs, labels: Labels, shares: np.ndarray | None) -> Metrics:
    scores, predicted = outputs.scores, outputs.prediction
    losses = scores.losses(labels.label) if scores else None
    ranked = (scores.of, scores.are_probabilities) if scores else (None, False)
    return (
        Scores(None, labels, shares, predicted, losses).metrics()
        | Detection(labels, predicted, outputs.positive, *ranked).metrics()
    )


def _training_labels(
    train: TableSource,
    label: str,
    attributes: list[str],
    coding: Coding,
    headers: list[list[str]],
    decimal: str | None,
) -> Labels:
    if isinstance(train, str | os.PathLike) and Folder.at(train).has(MANIFEST):
        return Dataset.open(Folder.at(train)).labels("train")
    expected = [label, *possible_columns(attributes)]
    table = open_table(train, expect=expected, usual_columns=headers, decimal=decimal)
    return truth.training_labels(_opened(table), label, attributes, coding)


def _listed(values: str | float | Sequence[str | float] | None) -> list[str]:
    if isinstance(values, str | int | float):
        return [str(values)]
    return [str(value) for value in values or ()]


def _found(table: Table, columns: str | Sequence[str] | None) -> list[str]:
    return list(dict.fromkeys(map(table.find, _listed(columns))))


def _opened(table: Table) -> Table:
    note(*table.notes)
    return table
