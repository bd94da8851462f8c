"""Whether `diagnose` names planted and real cues, how long it takes, and slices' false alarms.

`RAY_OOD_TEST_DATA` must hold `sst2/`, `adult/`, `mnist/`, `multinli/`, `diabetes/` and
`bank_marketing/`.
"""

import contextlib
import io
import shlex
from collections.abc import Iterator

import numpy as np
import pandas as pd

import ray_ood
from benchmarks.harness import RESNET_50, Bench, Result, data_folder, timed
from benchmarks.planted import IMAGES, Case, reporting
from ray_ood.data.manifest import MANIFEST
from ray_ood.io.storage import Folder
from ray_ood.runs import RESULTS, RESULTS_FORMAT

NOISE_RUNS = 200
# Which cue comes first does not depend on the model, so these runs train ERM once.
_ONCE = {"method": "erm", "overrides": {"resources.ray": False, "search.seeds": 0}}


def _quietly(function, *arguments, **options):
    with contextlib.redirect_stdout(io.StringIO()):
        return function(*arguments, **options)


def is_planted(case: Case, cue: dict) -> bool:
    """Whether the cue has the very name of what was planted, and is of its kind."""
    if case.kind in IMAGES:
        return cue["kind"] == case.kind and case.cue in cue["name"]
    return cue["name"] == case.cue and (cue["kind"] == "gaps") == (case.kind == "gaps")


def _first_cue(bench: Bench, case: Case) -> dict:
    data, run = bench.scratch / "data" / case.name, bench.folder()
    if not (data / MANIFEST).exists():
        _quietly(case.prepare, data_folder(), data)
    _quietly(ray_ood.train, data, out=run, **_ONCE)
    return _quietly(ray_ood.diagnose, run)["cues"][0]


def planted(bench: Bench) -> Iterator[Result]:
    cases = reporting()
    missed = [case.name for case in cases if not is_planted(case, _first_cue(bench, case))]
    detail = f"Of {len(cases)} cases; missed: {', '.join(missed) or 'none'}."
    share = 100 * (1 - len(missed) / len(cases))
    yield Result("the planted cue is ranked first, %", share, detail, at_least=90)


def dropped(bench: Bench) -> Iterator[Result]:
    """The recommended model's test accuracy, where the phrase is reversed."""
    sources, case = data_folder(), next(c for c in reporting() if c.agreement == 0.92)
    option, value = shlex.split(_first_cue(bench, case)["flag"])
    runs = {
        "with the phrase": case.run(sources, bench.scratch),
        "after --drop": case.run(sources, bench.scratch, **{option.removeprefix("--"): value}),
        "never planted": case.clean().run(sources, bench.scratch),
    }
    scores = {}
    for name, run in runs.items():
        results = Folder.at(run).read_json(RESULTS, RESULTS_FORMAT)
        scores[name] = 100 * results["methods"][results["recommended"]]["saved"]["test"]["accuracy"]
    detail = "; ".join(f"{name} {score:.1f}" for name, score in scores.items()) + "."
    loss = scores["never planted"] - scores["after --drop"]
    yield Result("points lost after the suggested --drop", loss, detail, at_most=2)


def noise(bench: Bench) -> Iterator[Result]:
    """Adult's rows, with predictions that are wrong at random; then also in one slice."""
    people = Case("column", planted=False).rows(data_folder()).drop(columns=["split", "cue"])
    alarms, found, covered = 0, 0, 0
    for seed in range(NOISE_RUNS):
        generator = np.random.default_rng(seed)
        rows = people.sample((300, 1000, 4000)[seed % 3], random_state=seed)
        chance = np.full(len(rows), generator.uniform(0.05, 0.4))
        alarms += bool(_slices(rows, chance, generator))
    for seed in range(NOISE_RUNS // 4):
        rows = people.sample(4000, random_state=seed)
        chance = np.where((rows["sex"] == "Female") & (rows["age"] >= 50), 0.4, 0.1)
        for first in _slices(rows, chance, np.random.default_rng(seed))[:1]:
            found += "sex = Female" in first["name"] and "age >= " in first["name"]
            covered += first["interval"][0] <= 0.6 <= first["interval"][1]
    detail = f"Of {NOISE_RUNS} audits of 300 to 4,000 rows."
    yield Result("noise gives a slice, %", 100 * alarms / NOISE_RUNS, detail, at_most=5)
    detail = f"Of {NOISE_RUNS // 4} audits. {covered} intervals held its true accuracy."
    yield Result("a planted slice comes first, %", 100 * found / (NOISE_RUNS // 4), detail)


def _slices(rows: pd.DataFrame, chance: np.ndarray, generator: np.random.Generator) -> list[dict]:
    scored = rows.assign(prediction=(rows["label"] + (generator.random(len(rows)) < chance)) % 2)
    return _quietly(ray_ood.audit, scored, label="label", find_slices=True)["slices"]


def _cues_of(bench: Bench, name: str, recipe: str, **options: object) -> list[dict]:
    data, run = bench.scratch / "data" / name, bench.scratch / "runs" / name
    if not (data / MANIFEST).exists():
        _quietly(ray_ood.prepare, recipe, out=data, **options)
    if not (run / RESULTS).exists():
        _quietly(ray_ood.train, data, out=run, **_ONCE)
    return _quietly(ray_ood.diagnose, run, examples=True)["cues"]


def birds(bench: Bench) -> Iterator[Result]:
    """The cues are found without the attribute, which then tells what their sheets show."""
    data, run = bench.sample, bench.folder()
    overrides = _ONCE["overrides"] | {"embed.backbone": RESNET_50}
    _quietly(ray_ood.train, data.folder.uri, out=run, method="erm", overrides=overrides)
    shown, details = set(), []
    for cue in _quietly(ray_ood.diagnose, run, examples=True)["cues"]:
        rows = [*cue["examples"]["agreeing"], *cue["examples"]["contradicting"]]
        counts = np.bincount([data.labels(row["split"]).attribute[row["row_id"]] for row in rows])
        place = data.manifest.attributes[counts.argmax()]
        shown |= {place} if counts.max() >= 0.75 * len(rows) else set()
        details.append(f"{cue['name']}: {counts.max()} of {len(rows)} images on {place}")
    detail = f"On three quarters of some cue's images. {'; '.join(details)}."
    yield Result("waterbirds: backgrounds shown", len(shown), detail, at_least=2)


def real(bench: Bench) -> Iterator[Result]:
    sources = data_folder()
    stays = pd.read_csv(
        next((sources / "diabetes").glob("*.csv*")), keep_default_na=False, dtype=str
    )
    stays["readmitted"] = stays["readmitted"] != "NO"
    calls = next((sources / "bank_marketing").glob("*.csv*"))
    cases = {
        "diabetes": (
            {"discharge_disposition_id"},
            ("table", {"source": stays, "label": "readmitted", "entity": "patient_nbr"}),
        ),
        "bank": ({"duration"}, ("table", {"source": calls, "label": "y"})),
        "multinli": (
            {"no", "never", "nobody", "nothing", "not"},
            ("multinli", {"source": sources / "multinli"}),
        ),
    }
    for name, (wanted, (recipe, options)) in cases.items():
        cues = _cues_of(bench, name, recipe, **options)
        place = next((n for n, cue in enumerate(cues, 1) if cue["name"].lower() in wanted), np.inf)
        detail = "; ".join(cue["rule"] for cue in cues[:3]) + "."
        yield Result(f"{name}: the known cue's rank", place, detail, at_most=3)


def speed(bench: Bench) -> Iterator[Result]:
    """Whole commands. `tune` runs without Ray, which is quicker on data this small."""
    for case in (Case("column"), Case("patch"), Case("phrase")):
        data, run = case.prepare(data_folder(), bench.folder()), bench.folder()
        tune = timed("ray_ood", "tune", data, "resources.ray=false", "--out", run).seconds
        own = timed("ray_ood", "diagnose", run, "--examples").seconds
        detail = f"{own:.0f} s against {tune:.0f} s."
        yield Result(f"{case.data}: diagnose's time over tune's", own / tune, detail, at_most=1)
