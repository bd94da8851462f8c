"""Three public tables with fixed splits, and what a data scientist would run on them instead."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
from fairlearn.postprocessing import ThresholdOptimizer
from fairlearn.reductions import EqualizedOdds, ExponentiatedGradient
from sklearn.ensemble import HistGradientBoostingClassifier

import ray_ood
from benchmarks.harness import data_folder

ADULT_COLUMNS = (
    "age,workclass,fnlwgt,education,education-num,marital-status,occupation,relationship,race,sex,"
    "capital-gain,capital-loss,hours-per-week,native-country,income"
)
_SPLITS = np.array(["train", "validation", "test"])


@dataclass(frozen=True)
class Case:
    """`inputs` holds neither the attribute nor the entity, so no model reads them."""

    name: str
    inputs: pd.DataFrame
    label: np.ndarray
    attribute: np.ndarray
    split: np.ndarray
    # Further columns, by the option of `prepare` that names each.
    roles: dict[str, np.ndarray] = field(default_factory=dict)

    def rows(self, split: str) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
        own = self.split == split
        return self.inputs[own], self.label[own], self.attribute[own]

    def prepare(self, out: Path) -> str:
        roles = {"label": self.label, "attribute": self.attribute, "split": self.split} | self.roles
        categories = self.inputs.select_dtypes("category").columns.tolist()
        options: dict[str, Any] = {role: role for role in roles} | {"category": categories}
        ray_ood.prepare("table", source=self.inputs.assign(**roles), out=out, **options)
        return str(out)


def _with_categories(table: pd.DataFrame, codes: list[str] | None = None) -> pd.DataFrame:
    text = [*table.select_dtypes(exclude="number"), *(codes or [])]
    return table.astype(dict.fromkeys(text, "str")).astype(dict.fromkeys(text, "category"))


def _draw(count: int, shares: list[float]) -> np.ndarray:
    return np.random.default_rng(0).choice(_SPLITS, count, p=shares)


def adult() -> Case:
    """By sex, with the official test file."""
    options = {"names": ADULT_COLUMNS.split(","), "skipinitialspace": True, "na_values": "?"}
    known = pd.read_csv(data_folder() / "adult/adult.data", **options)
    test = pd.read_csv(data_folder() / "adult/adult.test", skiprows=1, **options)
    table = pd.concat([known, test], ignore_index=True)
    split = np.concatenate([_draw(len(known), [0.82, 0.18, 0]), ["test"] * len(test)])
    label, sex = table.pop("income").str.startswith(">"), table.pop("sex")
    return Case("adult", _with_categories(table), label.to_numpy(int), sex.to_numpy(str), split)


def diabetes() -> Case:
    """Any readmission, by race where that is known. A patient's stays are in one split."""
    file = data_folder() / "diabetes/diabetic_data.csv.gz"
    table = pd.read_csv(file, na_values="?", keep_default_na=False, low_memory=False)
    table = table.dropna(subset="race").drop(columns="encounter_id").reset_index(drop=True)
    label, race = table.pop("readmitted") != "NO", table.pop("race")
    patient, patients = pd.factorize(table.pop("patient_nbr"))
    split = _draw(len(patients), [0.7, 0.15, 0.15])[patient]
    inputs = _with_categories(table, [column for column in table if column.endswith("_id")])
    inputs = inputs.loc[:, inputs.nunique() > 1]
    roles = {"entity": patient}
    return Case("diabetes", inputs, label.to_numpy(int), race.to_numpy(str), split, roles)


def bank() -> Case:
    """By age, cut at 25, 45 and 65. `duration` is known only after the call, so it is left out."""
    table = pd.read_csv(data_folder() / "bank_marketing/bank-additional-full.csv.gz", sep=";")
    label = table.pop("y") == "yes"
    ages = np.array(["under 25", "25 to 44", "45 to 64", "65 and over"])
    age = ages[np.digitize(table.pop("age"), [25, 45, 65])]
    inputs, split = table.drop(columns="duration"), _draw(len(table), [0.7, 0.15, 0.15])
    return Case("bank", _with_categories(inputs), label.to_numpy(int), age, split)


CASES: dict[str, Callable[[], Case]] = {"adult": adult, "diabetes": diabetes, "bank": bank}


@dataclass(frozen=True)
class Answers:
    """On the test rows. A peer that decides at random has no `score`."""

    prediction: np.ndarray
    score: np.ndarray | None = None


def groups_of(label: np.ndarray, attribute: np.ndarray) -> np.ndarray:
    return 2 * np.unique(attribute, return_inverse=True)[1] + label


def worst_group(correct: np.ndarray, groups: np.ndarray) -> float:
    return float(min(correct[groups == group].mean() for group in np.unique(groups)))


def weighted_lightgbm(case: Case) -> Answers:
    """Every group weighs the same. Rounds and the threshold are chosen on validation."""
    (x, y, z), (held_x, held_y, held_z) = case.rows("train"), case.rows("validation")
    groups, held_groups = groups_of(y, z), groups_of(held_y, held_z)
    weight, held_weight = (1 / np.bincount(g)[g] for g in (groups, held_groups))
    booster = lightgbm.train(
        {"objective": "binary", "metric": "auc", "verbosity": -1},
        lightgbm.Dataset(x, y, weight=weight / weight.mean()),
        500,
        [lightgbm.Dataset(held_x, held_y, weight=held_weight / held_weight.mean())],
        callbacks=[lightgbm.early_stopping(30, verbose=False)],
    )
    held, score = booster.predict(held_x), booster.predict(case.rows("test")[0])
    cuts = np.quantile(held, np.linspace(0, 1, 501))
    cut = max(cuts, key=lambda cut: worst_group((held > cut) == held_y, held_groups))
    return Answers((score > cut).astype(int), score)


def _as_codes(case: Case, split: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fairlearn takes numbers alone."""
    x, y, z = case.rows(split)
    codes = {column: x[column].cat.codes for column in x.select_dtypes("category")}
    return x.assign(**codes).to_numpy(float), y, z


def exponentiated_gradient(case: Case) -> Answers:
    """Fairlearn's reduction for equalised odds, over scikit-learn's boosting."""
    x, y, z = _as_codes(case, "train")
    model = ExponentiatedGradient(HistGradientBoostingClassifier(random_state=0), EqualizedOdds())
    model.fit(x, y, sensitive_features=z)
    return Answers(model.predict(_as_codes(case, "test")[0], random_state=0))


def threshold_optimizer(case: Case) -> Answers:
    """Fairlearn's thresholds for each attribute, fitted on validation. It reads the attribute."""
    plain = HistGradientBoostingClassifier(random_state=0).fit(*_as_codes(case, "train")[:2])
    model = ThresholdOptimizer(
        estimator=plain,
        constraints="equalized_odds",
        objective="balanced_accuracy_score",
        prefit=True,
    )
    (x, y, z), (test_x, _, test_z) = _as_codes(case, "validation"), _as_codes(case, "test")
    model.fit(x, y, sensitive_features=z)
    return Answers(model.predict(test_x, sensitive_features=test_z, random_state=0))


PEERS: dict[str, Callable[[Case], Answers]] = {
    "LightGBM with group weights": weighted_lightgbm,
    "ExponentiatedGradient": exponentiated_gradient,
    "ThresholdOptimizer": threshold_optimizer,
}
