"""Unseen domains: PACS and Amazon reviews by folds, and two tables beside plain LightGBM."""

from collections.abc import Sequence
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from ray_ood.api.report import read_report_data
from ray_ood.reporting.folds import fold_tables
from ray_ood.reporting.terminal.tables import percent
from reproduce.figures import Row, markdown, spread, values
from reproduce.table import Command, Findings, OwnTable, Run, Table

_SMALL = ["embed.focus=tokens", "embed.precision=int8"]
_BASE = ["prepare.rows=2000", "embed.backbone=facebook/dinov2-base", "embed.precision=int8"]
_LABEL = "label"


def folds_table(runs: Sequence[Run]) -> Findings:
    """For each run, the table of its page: studies by held-out domain."""
    parts = []
    for run in runs:
        table = fold_tables(read_report_data(run.folder))[-1]
        rows = []
        for row in table.rows:
            scores = [*(score.spelt() for score in row.scores), f"**{row.mean.spelt()}**"]
            rows.append(
                {"study": row.name if row is table.best else f"`{row.name}`"}
                | dict(zip([*table.names, "mean"], scores, strict=True))
                | {"worst": percent(row.worst.value), "model": row.model}
            )
        rules = " or ".join(dict.fromkeys(row.selection for row in table.rows))
        verdict = f" {table.verdict.sentence}" if table.verdict else ""
        parts += [markdown(rows), f"Each column was chosen by {rules}.{verdict}"]
    return Findings(parts)


def diabetes(folder: Path) -> pd.DataFrame:
    """The label is any readmission, as in TableShift."""
    file = folder / "diabetic_data.csv.gz"
    table = pd.read_csv(file, na_values="?", keep_default_na=False, low_memory=False)
    table[_LABEL] = (table.pop("readmitted") != "NO").astype(int)
    return table.drop(columns="encounter_id")


def bank(folder: Path) -> pd.DataFrame:
    """`duration` is known only after the call."""
    table = pd.read_csv(folder / "bank-additional-full.csv.gz", sep=";")
    table[_LABEL] = (table.pop("y") == "yes").astype(int)
    return table.drop(columns="duration")


def plain_lightgbm(run: Run) -> Row:
    """Its defaults, on the raw columns of the same splits. The run's rule stops it early."""
    assert run.command.table
    options, rule = run.command.table.options, next(iter(run.entries.values()))["selection"]
    roles = [options[role] for role in ("label", "entity", "environment") if role in options]
    label = {split: rows[_LABEL].to_numpy() for split, rows in run.rows.items()}
    inputs = pd.concat(run.rows).drop(columns=roles)
    codes = [*inputs.select_dtypes(exclude="number"), *options.get("category", ())]
    inputs = inputs.astype(dict.fromkeys(codes, "category"))
    train, held = (lightgbm.Dataset(inputs.loc[s], label[s]) for s in ("train", "validation"))
    metric = {"accuracy": "binary_error", "auroc": "auc"}[rule]
    settings = {"objective": "binary", "metric": metric, "verbosity": -1}
    stop = lightgbm.early_stopping(30, verbose=False)
    booster = lightgbm.train(settings, train, 500, [held], callbacks=[stop])
    scores = {}
    for split in ("validation", "test"):
        chance = np.asarray(booster.predict(inputs.loc[split]))
        scores[split] = {
            "accuracy": percent(np.mean((chance > 0.5) == label[split])),
            "auroc": percent(roc_auc_score(label[split], chance)),
        }
    return {"study": "plain LightGBM", "model": "trees", **_columns(scores, rule)}


def _columns(scores: dict[str, dict[str, str]], rule: str) -> Row:
    tested = {f"test {metric}": score for metric, score in scores["test"].items()}
    return {f"validation {rule}": scores["validation"][rule], **tested}


def beside_lightgbm(runs: Sequence[Run]) -> Findings:
    (run,) = runs
    rows = []
    for name, entry in run.entries.items():
        scores = {
            split: {key: spread(values(entry, key, split)) for key in ("accuracy", "auroc")}
            for split in ("validation", "test")
        }
        title = f"`{name}`" + ", recommended" * (name == run.results["recommended"])
        model = entry["config"]["model"]["name"]
        rows.append({"study": title, "model": model, **_columns(scores, entry["selection"])})
    return Findings([markdown([*rows, plain_lightgbm(run)])])


def _own(table: OwnTable, rule: str) -> list[Command]:
    methods = ["erm", "group_dro", "mixup", "swad"]
    overrides = [f"search.select={rule}", "search.trials=3", "search.finalists=1"]
    return [Command(table.name, table.dataset(), methods, overrides, table=table)]


_CODES = ["admission_type_id", "discharge_disposition_id", "diag_1", "diag_2", "diag_3"]
_BY_SOURCE = {
    "label": _LABEL,
    "entity": "patient_nbr",
    "environment": "admission_source_id",
    "holdout": "admission_source_id=7",
    "category": _CODES,
}
_FROZEN = "heads on a frozen backbone."

TABLES = [
    Table(
        "pacs",
        [],
        "pacs",
        [Command("pacs-small", "pacs", (), _SMALL)],
        folds_table,
        _FROZEN,
    ),
    Table(
        "pacs-base",
        [],
        "pacs",
        [Command("pacs-base", "pacs", ["erm"], _BASE)],
        folds_table,
        _FROZEN,
    ),
    Table(
        "pacs-focus",
        [],
        "pacs",
        [
            Command(f"pacs-{view}", "pacs", ["erm"], [*_SMALL, f"model.view={view}"])
            for view in ("class_token", "foreground")
        ],
        folds_table,
        _FROZEN,
    ),
    Table(
        "amazon_reviews",
        [],
        "amazon_reviews",
        [Command("amazon_reviews", "amazon_reviews")],
        folds_table,
        _FROZEN,
    ),
    Table(
        "diabetes",
        [],
        "diabetes",
        _own(OwnTable("diabetes", diabetes, _BY_SOURCE), "accuracy"),
        beside_lightgbm,
    ),
    Table(
        "bank",
        [],
        "bank_marketing",
        _own(OwnTable("bank", bank, {"label": _LABEL, "time_order": True}), "auroc"),
        beside_lightgbm,
    ),
]
