"""Runs the commands of the README and the docs, with short searches in this process."""

import json
import re
import runpy
import shlex
import shutil
import textwrap
from pathlib import Path

import pandas as pd
import pytest
from typer.main import get_command

from ray_ood.cli import app
from ray_ood.config.files import parse_yaml
from ray_ood.runs.experiment import Experiment
from ray_ood.search.executor import LocalExecutor
from tests.own_data import make_loans, make_pets
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
SHORT = ["training.steps=4", "training.evaluations=1", "search.trials=1", "search.seeds=1"]
# A command that names one of these needs a download, a cloud or a server, and is only parsed.
ELSEWHERE = r"colored_mnist|punctuated_sst2|birds|pacs|amazon_reviews|s3://|adult|mlflow"


def commands(page):
    text = re.sub(r"\\\n", " ", page.read_text("utf-8"))
    # Indent the fenced blocks, to tell all code from a sentence that begins with "ray-ood".
    text = re.sub(r"```.*?```", lambda block: textwrap.indent(block[0], "    "), text, flags=re.S)
    lines = re.findall(r"^ {4}ray-ood (.*)", text, re.M)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.slow
def test_every_command_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ray_ood.backend.executor.RayExecutor", LocalExecutor)
    make_loans(400).to_csv("loans.csv", index=False)
    make_loans(60, seed=1).to_csv("new.csv", index=False)
    make_pets(tmp_path / "photos")[["file", "place"]].to_csv("photos.csv", index=False)
    shutil.copytree(ROOT / "examples", "examples")
    program, ran = get_command(app), set()
    for verb, *words in (words for page in PAGES if page != TUTORIAL for words in commands(page)):
        parsed = program.commands[verb].make_context(verb, list(words)).params
        # `watch` serves until it is stopped.
        if verb == "watch" or re.search(ELSEWHERE, " ".join(words)):
            if verb == "tune" and "/" not in parsed["experiment"]:
                Experiment.load(parsed["experiment"], parsed["method"] or None, parsed["overrides"])
            continue
        if verb == "audit" and "risk" in words:
            # The page audits a score of that name, which has to be the same model's.
            scored = pd.read_csv(words[0], dtype=str, keep_default_na=False)
            scored.rename(columns={"probability_Yes": "risk"}).to_csv("risks.csv", index=False)
            words[0] = "risks.csv"
        if "--trials" in words:  # It would contradict the short search's budget.
            del words[words.index("--trials") :]
        # A later value wins: the models here are too young to pass any gate.
        more = {"tune": SHORT, "check": ["--workers", "0"], "audit": ["--min-worst-group", "0"]}
        assert not program.main([verb, *words, *more.get(verb, [])], standalone_mode=False), words
        ran.add(verb)
        # Another page may write to the same place.
        if verb == "export":
            (tmp_path / parsed["out"]).unlink()
        if parsed.get("experiment") == "demo" and not parsed["out"]:
            shutil.rmtree("runs/demo")
    assert ran >= set(program.commands) - {"embed", "train", "watch"}


@pytest.mark.slow
def test_the_tutorial_goes_from_its_csv_to_a_better_worst_group(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = TUTORIAL.read_text("utf-8")
    Path("make_data.py").write_text(re.search(r"```python\n(.*?)```", text, re.S)[1])
    runpy.run_path("make_data.py")
    short = ["training.steps=100", "training.evaluations=2", "search.trials=1", "search.seeds=1"]
    for words in commands(TUTORIAL):
        more = short if words[0] == "tune" else []
        assert not get_command(app).main([*words, *more], standalone_mode=False), words
    studies = json.loads(Path("runs/loans/results.json").read_text("utf-8"))["methods"]
    assert studies["ermrs_yz"]["test"]["worst_group"] > studies["erm"]["test"]["worst_group"] + 0.2
    scored = Path("scored.csv").read_text("utf-8").splitlines()
    assert len(scored) == len(Path("new.csv").read_text("utf-8").splitlines())
    assert scored[0] in text


def test_the_generated_tables_are_current():
    for page, text in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]().items():
        assert page.read_text("utf-8") == text, "Run `python docs/generate.py`."


def test_the_readme_links_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in readme] == []


def test_every_whole_experiment_is_valid():
    blocks = [
        b for p in PAGES for b in re.findall(r"```yaml\n(data:.*?)```", p.read_text("utf-8"), re.S)
    ]
    assert blocks
    for block in blocks:
        assert Experiment.load(parse_yaml(block, "the docs")).studies


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("reports/*.md"))], ids=lambda p: p.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{file}#{anchor}"
