"""`report.html`: one file, with no script, that asks nothing of the network."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jinja2
import numpy as np
from PIL import Image, ImageChops

from ray_ood.data.dataset import Dataset
from ray_ood.data.manifest import MANIFEST
from ray_ood.errors import UserError
from ray_ood.evaluation.fairness import GAP_NAMES
from ray_ood.io.storage import Location
from ray_ood.reporting.advice import advice, probe_sentence
from ray_ood.reporting.answers import Answer, answers
from ray_ood.reporting.edges import edge_warnings, widening_command
from ray_ood.reporting.effects import FEWEST_TRIALS
from ray_ood.reporting.folds import fold_tables
from ray_ood.reporting.html import charts, diagnosis, searches
from ray_ood.reporting.html.paths import Shortener, short_command, without_paths
from ray_ood.reporting.html.settings import SHADES, study_settings
from ray_ood.reporting.html.sheets import by_environment, by_fold, further_splits, latex
from ray_ood.reporting.remarks import cautions, largest_groups, remarks, unseen_gain
from ray_ood.reporting.report_data import LEVELS, ReportData, Standings, Winner, run_names
from ray_ood.reporting.terminal.metrics import fairness_remarks
from ray_ood.reporting.terminal.tables import MOST_GROUPS, percent
from ray_ood.runs.folds import source_folder
from ray_ood.runs.leaderboard import leaderboard, shown_score, spelt
from ray_ood.runs.records import best_record

_MISTAKES, _SIDE, _LONGEST_TEXT = 12, 160, 600
_LEADERS = 10
# Of 255.
_DIMMED = 64


@dataclass(frozen=True)
class Example:
    """A row of features has neither picture nor text, and is known by its name."""

    name: str
    caption: str = ""
    picture: str | None = None
    text: str | None = None


def open_examples(report_data: ReportData, data: Location | None) -> Dataset:
    """The run's data as it was before any embedding."""
    folder = source_folder(report_data.run, data)
    source, run = report_data.about.source or {}, report_data.run.folder
    if folder is None or not (data or folder.has(MANIFEST)):
        raise UserError(f"The examples need the prepared dataset of {run}. Name it with --data.")
    dataset = Dataset.open(folder)
    known = (source.get("fingerprint"), report_data.results["data"]["fingerprint"])
    if dataset.manifest.fingerprint not in known:
        raise UserError(
            f"{dataset.folder} holds other rows than {run} used. Give its dataset with --data."
        )
    return dataset


def example(
    dataset: Dataset, split: str, row: int, name: str, caption: str = "", kept: str = ""
) -> Example:
    """`kept` has a digit for each of an image's patches. Those with a 0 are dimmed."""
    kind = dataset.manifest.inputs.kind
    if kind == "features":
        return Example(name, caption)
    (inputs,) = dataset.inputs(split, np.array([row]))
    if kind == "text":
        text = "\n".join(inputs)
        return Example(name, caption, text=text[:_LONGEST_TEXT] + "…" * (len(text) > _LONGEST_TEXT))
    channels = inputs.repeat(3, 0) if len(inputs) == 1 else np.pad(inputs, [(0, 1), (0, 0), (0, 0)])
    image, file = Image.fromarray(channels[:3].transpose(1, 2, 0)), io.BytesIO()
    image.thumbnail((_SIDE, _SIDE))
    if kept and (side := math.isqrt(len(kept))) ** 2 == len(kept):
        shades = np.array([255 if digit == "1" else _DIMMED for digit in kept], np.uint8)
        mask = Image.fromarray(shades.reshape(side, side)).resize(
            image.size, Image.Resampling.NEAREST
        )
        image = ImageChops.multiply(image, mask.convert("RGB"))
    form = "jpeg" if kind == "images" else "png"
    image.save(file, form)
    return Example(
        name, caption, f"data:image/{form};base64,{base64.b64encode(file.getvalue()).decode()}"
    )


def mistakes(winner: Winner, dataset: Dataset) -> tuple[str, list[Example]]:
    """The saved model's worst cell by name, and its most confident mistakes there."""
    scored, groups = winner.scored(), winner.hits.groups
    decision, logits = scored.decision(scored.saved_seed), scored.logits(scored.saved_seed)
    prediction = decision.decide(logits, scored.attribute)
    right = prediction == scored.label
    worst = int(np.argmin([right[rows].mean() for rows in groups]))
    wrong = groups[worst][~right[groups[worst]]]
    sure = decision.probabilities(logits[wrong])[np.arange(len(wrong)), prediction[wrong]]
    shown = []
    for place in np.argsort(-sure, kind="stable")[:_MISTAKES]:
        row = scored.rows.slice(wrong[place], 1).to_pylist()[0]
        caption = f"predicted {scored.classes[prediction[wrong[place]]]} ({sure[place]:.0%})"
        shown.append(example(dataset, row["split"], row["row_id"], row["name"], caption))
    return winner.cells[worst]["name"], shown


@jinja2.pass_context
def _shortened(context: jinja2.runtime.Context, value: object) -> object:
    """Every value that the page shows passes through this. Markup was made of such values."""
    return context["shorten"](value) if type(value) is str else value


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        finalize=_shortened,
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": percent,
        "words": charts.words,
        "score": shown_score,
        "spelt": spelt,
        "signed": lambda value: f"{100 * value:+.1f}".replace("-", "\N{MINUS SIGN}"),
        "count": "{:,}".format,
        "command": short_command,
        "without_paths": without_paths,
    }
    environment.globals |= {"frame": charts, "lowest": _lowest_cells, "further": further_splits}
    environment.globals |= {"level_titles": LEVELS, "gap_names": GAP_NAMES, "shades": SHADES}
    environment.globals |= {"fewest_trials": FEWEST_TRIALS, "most_groups": MOST_GROUPS}
    environment.globals |= {"by_environment": by_environment}
    return environment


def template(name: str) -> jinja2.Template:
    return _environment().get_template(name)


def render_page(
    reports: Sequence[ReportData], ranked: Sequence[Standings], sources: Sequence[Dataset | None]
) -> bytes:
    """`sources` holds the data of each run whose rows are to be shown."""
    title = ", ".join(run_names(reports)) if reports[1:] else reports[0].results["data"]["name"]
    report = render_report(reports, ranked, sources)
    page = template("frame.html").render(title=title, report=report, shorten=Shortener(reports))
    return page.encode(errors="replace")


def render_report(
    reports: Sequence[ReportData],
    ranked: Sequence[Standings],
    sources: Sequence[Dataset | None] = (),
) -> str:
    """The page's content, which the watched page has too."""
    triples = zip(reports, run_names(reports), sources or [None] * len(reports), strict=True)
    runs = {name: _details(run) | _rows(run, data) | {"name": name} for run, name, data in triples}
    found = answers(reports)
    return template("report.html").render(
        runs=list(runs.values()),
        answers=[runs[answer.run_name] | _answer(answer) for answer in found],
        recommended=[answer.best for answer in found],
        standings=ranked,
        shorten=Shortener(reports),
    )


def _lowest_cells(table: Standings) -> list[int]:
    """The places of the cells to show: all, or those in which some winner does worst."""
    accuracies = [[cell["accuracy"] for cell in place.winner.cells] for place in table.places]
    ranks = np.argsort(np.argsort(accuracies, 1, kind="stable"), 1).min(0)
    return sorted(np.argsort(ranks, kind="stable")[:MOST_GROUPS].tolist())


def _answer(answer: Answer) -> dict[str, Any]:
    best, report_data = answer.best, answer.runs[answer.run_name]
    unscored = {
        name: [record]
        for name, (_, records) in report_data.studies.items()
        if name not in report_data.winners and (record := best_record(records))
    }
    return {
        "answer": answer,
        "advice": advice(report_data.results),
        "unseen_gain": unseen_gain(report_data.without_folds),
        "cautions": cautions(best.name, best.entry) if best else [],
        "fairness": fairness_remarks(best.name, report_data.without_folds["methods"])
        if best
        else [],
        "unscored": leaderboard(unscored),
    }


def _details(report_data: ReportData) -> dict[str, Any]:
    shorten, best = Shortener([report_data]), report_data.recommended
    test = best.entry["saved"]["test"] if best else {}
    budgets = [searches.best_against_budget(report_data, seconds) for seconds in (False, True)]
    leaders = leaderboard({name: records for name, (_, records) in report_data.studies.items()})
    # One that can no longer win is still shown, if it would else be among the best.
    lowest = leaders[:_LEADERS][-1].score or 0 if leaders else 0
    outside = [x for x in leaders[_LEADERS:] if not x.record.eligible and (x.score or 0) > lowest]
    folds = fold_tables(report_data)
    return {
        "report_data": report_data,
        "folds": folds,
        "fold_latex": latex(by_fold({"": folds}).with_text(shorten)),
        "best": best,
        "leaders": leaders[:_LEADERS] + outside[:3],
        "ended": len(leaders),
        "remarks": remarks(report_data.without_folds),
        "overview": list(filter(None, [searches.worst_against_average(report_data), *budgets])),
        "curves": searches.learning_curves(report_data),
        "settings": {n: study_settings(report_data, n, shorten) for n in report_data.effects},
        "widening": {n: c for n in report_data.effects if (c := widening_command(report_data, n))},
        "gaps": [gap for gap in GAP_NAMES if test.get(gap) is not None],
        "trade_offs": searches.accuracy_against_gaps(report_data),
        "edges": {
            name: list(edge_warnings(*pair, report_data.results["methods"][name].get("trial")))
            for name, pair in report_data.studies.items()
        },
    }


def _rows(report_data: ReportData, data: Dataset | None) -> dict[str, Any]:
    def shown(rows: list[dict[str, Any]]) -> list[Example]:
        if not data:
            return []
        names = data.columns("train", ["name"])["name"]
        return [
            example(data, "train", r["row_id"], names[r["row_id"]].as_py(), kept=r.get("kept", ""))
            for r in rows
        ]

    inferred = []
    for kind, summary in report_data.results.get("inferred", {}).items():
        groups = [group | {"typical": shown(group["typical"])} for group in largest_groups(summary)]
        inferred.append(
            summary | {"kind": kind, "groups": groups, "probe": probe_sentence(summary)}
        )
    best = report_data.recommended
    # `diagnose` hands over no test rows.
    wrong = mistakes(best, data) if best and data and "test" in data.manifest.splits else None
    section = diagnosis.section(report_data, data, example)
    return {
        "inferred": inferred,
        "mistakes": wrong,
        "diagnosis": section,
        "focus": shown(report_data.about.focus),
    }
