"""How the recommended model fares without attributes: with a shortcut, and with none.

For `planted` and `clean`, `RAY_OOD_TEST_DATA` must hold `sst2/`, `adult/` and `mnist/`.
"""

import contextlib
import io
from collections.abc import Iterator

import numpy as np
from sklearn.linear_model import LogisticRegression

import ray_ood
from benchmarks.harness import RESNET_50, Bench, Result, data_folder
from benchmarks.planted import TABLE, Case, reporting
from ray_ood.data.manifest import MANIFEST, Description
from ray_ood.data.writer import Rows, Source, write_dataset
from ray_ood.io.storage import Folder
from ray_ood.models.embedding import Embedding
from ray_ood.runs import RESULTS, RESULTS_FORMAT

SHORT = {"resources.ray": False, "search.trials": 8, "search.seeds": 0, "search.finalists": 1}
# Of the default studies, those that can be recommended. A trial of trees costs as much as a pack.
_BLIND, _TOLD = ["ermrs_yz", "rcsv", "erm"], ["group_dro", "ermrs_yz", "rcsv"]
_ON_A_TABLE = {"search.trials": 4}


def results_of(bench: Bench, case: Case, attribute: bool = False) -> dict:
    name = case.name + "-true" * attribute
    data, run = bench.scratch / "data" / name, bench.scratch / "short" / name
    overrides = SHORT | (_ON_A_TABLE if case.kind in TABLE else {})
    with contextlib.redirect_stdout(io.StringIO()):
        if not (data / MANIFEST).exists():
            case.prepare(data_folder(), data, attribute)
        if not (run / RESULTS).exists():
            methods = _TOLD if attribute else _BLIND
            ray_ood.tune(data, out=run, methods=methods, overrides=overrides)
    return Folder.at(run).read_json(RESULTS, RESULTS_FORMAT)


def accuracy(results: dict, study: str | None = None) -> float:
    """On the test split, of the saved model of that study or of the recommended one."""
    return 100 * results["methods"][study or results["recommended"]]["saved"]["test"]["accuracy"]


def planted(bench: Bench) -> Iterator[Result]:
    gaps = []
    for case in reporting():
        blind, told = results_of(bench, case), results_of(bench, case, attribute=True)
        gaps.append(accuracy(told) - accuracy(blind))
        detail = (
            f"{blind['recommended']}, as the test says "
            f"{blind['inferred']['weak_view']['probe']['answer']}. Given the attribute, "
            f"{accuracy(told):.1f}; ERM, {accuracy(blind, 'erm'):.1f}."
        )
        least = 55 if (case.kind, case.agreement) == ("phrase", 0.92) else None
        yield Result(f"{case.name}, accuracy once reversed", accuracy(blind), detail, least)
    detail = f"The mean of {len(gaps)} cases; the most is {max(gaps):.1f}."
    yield Result("points behind a search with the attribute", np.mean(gaps), detail, at_most=5)


def clean(bench: Bench) -> Iterator[Result]:
    runs = [results_of(bench, case) for case in dict.fromkeys(c.clean() for c in reporting())]
    losses = np.array([accuracy(run, "erm") - accuracy(run) for run in runs])
    detail = f"Of {len(runs)} cases, which recommend {', '.join(r['recommended'] for r in runs)}."
    share = 100 * np.mean(losses <= 1)
    yield Result("nothing planted, % within a point of ERM", share, detail, at_least=90)


def birds(bench: Bench) -> Iterator[Result]:
    """Waterbirds' true groups only score the models. Their background is a shortcut."""
    experiment = {
        "data": bench.sample.folder.uri,
        "embed": {"backbone": RESNET_50},
        "methods": {"ermrs_yz": {"groups": "weak_view"}, "erm": {}},
        "search": {"select": "inferred_groups"},
        "inference": {"fallback": "worst_class"},
    }
    with contextlib.redirect_stdout(io.StringIO()):
        results = ray_ood.tune(experiment, out=bench.folder(), overrides=SHORT)
    worst = {n: 100 * s["saved"]["test"]["worst_group"] for n, s in results["methods"].items()}
    name, probe = results["recommended"], results["inferred"]["weak_view"]["probe"]
    detail = f"{name}, as the test says {probe['answer']}. ERM, {worst['erm']:.1f}."
    yield Result("Waterbirds, worst group", worst[name], detail)


def unopposed(bench: Bench) -> Iterator[Result]:
    """720 Waterbirds that all stand on their usual background, and unbiased test rows."""
    data, leads = bench.embedded(Embedding(bench.sample, RESNET_50)), []
    train, test = data.labels("train"), data.labels("test")
    description = Description.model_validate(dict(data.manifest))

    def rows(split: str, origin: str, ids: np.ndarray) -> Rows:
        views = {view: data.viewed(view).inputs(origin, ids) for view in description.inputs.views}
        attribute = test.attribute if origin == "test" else None
        names = [f"{origin} {row}" for row in ids]
        return Rows(split, names, views, data.labels(origin).label[ids], attribute)

    held_out = rows("test", "test", np.arange(len(test)))
    for seed in (300, 301, 302):
        usual = np.flatnonzero(train.label == train.attribute)
        ids = np.random.default_rng(seed).permutation(usual)[:720]
        chunks = [rows("train", "train", ids[:600]), rows("validation", "train", ids[600:])]
        sample = write_dataset(Source(description, [*chunks, held_out]), Folder.at(bench.folder()))
        with contextlib.redirect_stdout(io.StringIO()):
            results = ray_ood.tune(sample.folder.uri, out=bench.folder(), overrides=SHORT)
        head = LogisticRegression().fit(chunks[0].inputs[data.view], chunks[0].label)
        baseline = 100 * head.score(held_out.inputs[data.view], test.label)
        leads.append(accuracy(results) - baseline)
        detail = (
            f"{results['recommended']}. The default head, {baseline:.1f}; "
            f"the searched ERM, {accuracy(results, 'erm'):.1f}."
        )
        yield Result(f"seed {seed}, test accuracy", accuracy(results), detail)
    detail = "The mean of 3 samples, to a tenth of a point."
    yield Result("points ahead of the default head", round(np.mean(leads), 1), detail, at_least=0)
