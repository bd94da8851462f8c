"""`make reports` on copies of the pages, with tiny runs in this process."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest

import ray_ood
from ray_ood.io.storage import Folder
from ray_ood.models.saving import load_model
from ray_ood.runs.experiment import Experiment
from reproduce.__main__ import TABLES, main
from reproduce.build import choose
from reproduce.figures import ahead
from reproduce.pages import Pages
from tests.support import ROOT, make_features, make_mnist, without_ray

SMALL = ["training.steps=4", "training.batch_size=8", "training.evaluations=1", "search.trials=1"]


@pytest.fixture
def pages(tmp_path):
    with without_ray():
        yield shutil.copytree(ROOT / "reports", tmp_path / "pages")


def build(pages, *words):
    main([*map(str, words), "--pages", str(pages), "--out", str(pages.parent / "runs")])


def texts(folder):
    return {page.name: page.read_text("utf-8") for page in folder.glob("*.md")}


def block(pages, name):
    return re.search(f"<!-- {name} -->(.*?)<!-- end -->", "".join(texts(pages).values()), re.S)[1]


def rows(pages, name):
    """The rows of a block's first table, by column."""
    lines = block(pages, name).strip().split("\n\n")[0].splitlines()
    header, _, *cells = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in cells]


def studies(pages, run):
    return json.loads((pages.parent / "runs" / run / "results.json").read_text())["methods"]


def names(*asked, full=False):
    return [table.name for table in choose(TABLES, asked, full)]


def test_each_table_of_the_papers_is_one_name_at_either_size():
    for paper in [*(f"rcsv-{n}" for n in range(1, 10)), *(f"ail-{n}" for n in range(1, 5))]:
        assert len(names(paper)) == len(names(paper, full=True)) > 0
        assert not any(table.reduced for table in choose(TABLES, [paper], full=True))
    assert names("rcsv-1") == ["waterbirds", "celeba"]
    assert names("rcsv-1", full=True) == ["waterbirds-full", "celeba-full"]
    assert names("rcsv-4", "rcsv-5", "celeba-full") == ["toy", "celeba-full"]
    with pytest.raises(ray_ood.UserError, match="Did you mean 'waterbirds'"):
        names("waterbird")


@pytest.mark.slow
def test_every_command_is_an_experiment_and_is_printed_as_a_shell_would_read_it():
    for command in {c.line(): c for table in TABLES for c in table.commands}.values():
        experiment = {"data": command.experiment} if command.table else command.experiment
        assert Experiment.load(experiment, command.methods or None, command.overrides)
        assert [word for word in shlex.split(command.line()) if "=" in word] == [*command.overrides]


def test_tables_without_their_data_keep_their_figures(pages, tmp_path, capsys):
    with pytest.raises(ray_ood.UserError, match="Wrote 0 of 5 tables"):
        build(pages, "rcsv-1", "ail-3", "ail-4", "rcsv-6", "--data", tmp_path)
    assert f"Left adversary as it was: there is no {tmp_path / 'mnist'}" in capsys.readouterr().err
    assert texts(pages) == texts(ROOT / "reports")
    assert Pages(pages).has_figures("adversary")
    assert {Pages(pages).page(f"{t.name} claims") for t in TABLES if t.papers} == {"claims.md"}


def test_a_table_whose_run_fails_keeps_its_figures(pages, capsys):
    with pytest.raises(ray_ood.UserError, match="Wrote 0 of 1 tables"):
        build(pages, "toy", "search.trails=1")
    assert "Did you mean 'trials'" in capsys.readouterr().err
    assert texts(pages) == texts(ROOT / "reports")


@pytest.mark.parametrize(
    ("ours", "theirs", "rows", "expected"),
    [
        ([0.90, 0.91, 0.92], [0.80, 0.81, 0.82], 1000, True),
        ([0.80, 0.81, 0.82], [0.90, 0.91, 0.92], 1000, False),
        ([0.90, 0.91, 0.92], [0.89, 0.90, 0.91], 10**6, None),
        ([0.55] * 3, [0.5] * 3, 25, None),
    ],
)
def test_a_gap_within_the_seeds_or_the_samples_noise_decides_nothing(ours, theirs, rows, expected):
    assert ahead(ours, theirs, rows) is expected


@pytest.mark.slow
def test_the_toy_table_holds_its_runs_figures_and_a_second_build_trains_nothing(pages):
    words = ["rcsv-5", *SMALL, "search.seeds=0", "prepare.test_rows=40"]
    before = texts(pages)
    build(pages, *words)
    assert {name for name, text in texts(pages).items() if text != before[name]} | {
        "README.md"
    } == {
        "README.md",
        "rcsv.md",
        "claims.md",
    }
    table = rows(pages, "toy")
    ours, theirs = next(
        table[i : i + 2] for i, row in enumerate(table) if row["method"] == "`rcsv`"
    )
    assert ours["-0.99"] == f"{100 * studies(pages, 'toy')['rcsv']['test']['accuracy']:.1f}"
    assert (ours["trials"], theirs["-0.99"], theirs["cosine"]) == ("1", "97.0", "0.03")
    weight = load_model(Folder.at(pages.parent / "runs/toy/winners/rcsv")).classifier.head.weights[
        0
    ]
    theta = (weight[1] - weight[0]).detach().numpy()[5:]
    assert ours["cosine"] == f"{theta.sum() / np.linalg.norm(theta) / 5**0.5:.2f}"
    assert "search.trials=1" in block(pages, "toy")

    def records():
        return {path: path.stat().st_mtime_ns for path in pages.parent.rglob("records.json")}

    written, built = records(), texts(pages)
    build(pages, *words)
    assert (records(), texts(pages)) == (written, built) and written


@pytest.mark.slow
def test_the_sampler_table_pairs_each_loss_on_the_two_kinds_of_batch(pages, tmp_path):
    data = make_features(tmp_path / "sources" / "multinli").folder.uri
    brief = ["methods.ail.vae_steps=2", "methods.ail.adversary_steps=2", "search.seeds=0"]
    build(pages, "rcsv-2", "rcsv-8", f"data={data}", "model.view=features", *SMALL, *brief)
    balanced, uniform = studies(pages, "multinli"), studies(pages, "multinli-uniform")
    assert {entry["config"]["sampler"] for entry in uniform.values()} == {"uniform"}
    assert balanced["irm"]["config"]["sampler"] == "group_balanced"

    def worst(entry):
        return f"{100 * entry['test']['worst_group']:.1f}"

    assert [list(row.values()) for row in rows(pages, "multinli-samplers")[:2]] == [
        [
            "`erm`",
            "1",
            "group",
            worst(balanced["erm"]),
            worst(balanced["ermrs_yz"]),
            "66.6",
            "71.8",
        ],
        ["`rcsv`", "1", "group", worst(uniform["rcsv"]), worst(balanced["rcsv"]), "70.6", "78.6"],
    ]
    assert {row["method"]: row["worst group"] for row in rows(pages, "multinli")} == {
        f"`{name}`": worst(entry) for name, entry in balanced.items()
    }


@pytest.mark.slow
def test_ails_table_3_trains_each_cell_as_named(pages, tmp_path, monkeypatch):
    tune = ray_ood.tune

    def briefly(experiment, out, methods, overrides):
        brief = [f"methods.{m}.{stage}_steps=2" for m in methods for stage in ("vae", "adversary")]
        return tune(experiment, out=out, methods=methods, overrides=[*overrides, *brief])

    monkeypatch.setattr(ray_ood, "tune", briefly)
    sizes = ["prepare.train_rows=20", "prepare.validation_rows=9", "search.seeds=1"]
    build(pages, "ail-3", "--data", make_mnist(tmp_path / "mnist").parent, *SMALL, *sizes)
    table = rows(pages, "adversary")
    assert len(table) == 12
    for noise, beta, adversarial, row in [
        (0.1, 0, False, table[0]),
        (0.25, 0.003, True, table[-1]),
    ]:
        (entry,) = [
            entry
            for entry in studies(pages, f"ail-noise-{noise}").values()
            if (entry["config"]["beta"], entry["config"]["adversarial"]) == (beta, adversarial)
        ]
        assert (float(row["label noise"]), entry["searched"]) == (noise, [])
        seeds = [run["test"]["accuracy"] for run in (entry["saved"], *entry["seeds"])]
        assert row["test e=0.9"] == f"{100 * np.mean(seeds):.1f}"
    assert [table[place]["the paper's test"] for place in (0, -1)] == ["65.0", "66.9"]
