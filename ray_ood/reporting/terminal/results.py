"""Prints a run's results."""

from collections.abc import Mapping, Sequence
from typing import Any

from ray_ood.data.dataset import Dataset
from ray_ood.reporting.advice import advice
from ray_ood.reporting.answers import Answer
from ray_ood.reporting.edges import edge_advice
from ray_ood.reporting.effects import Effect
from ray_ood.reporting.folds import fold_tables
from ray_ood.reporting.remarks import remarks, unseen_gain
from ray_ood.reporting.report_data import ReportData, Winner, best_erm, worst_in_words, worst_key
from ray_ood.reporting.terminal.folds import print_folds
from ray_ood.reporting.terminal.metrics import (
    fairness_remarks,
    print_attributes,
    print_detection,
    print_fairness,
)
from ray_ood.reporting.terminal.tables import (
    MOST_GROUPS,
    MOST_STUDIES,
    new_table,
    percent,
    say,
    searched_settings,
    show,
    with_spread,
)
from ray_ood.reporting.verdict import points

_MOST_ENVIRONMENTS = 10
_MOST_IDENTITY_GROUPS = 60
_MOST_TYPICAL = 4
_MOST_REMARKS = 12
# A table with a column for each study is cut into several of this many.
_MOST_COLUMNS = 6
_HEADLINES = {
    "worst_group": "worst group",
    "worst_identity_group": "worst identity group",
    "worst_environment": "worst environment",
    "group_mean": "group mean",
    "accuracy": "accuracy",
    "train_weighted": "train-weighted",
}


def print_results(report_data: ReportData, dataset: Dataset, verbose: bool) -> None:
    """Print the model to take, one table and the warnings; with `verbose`, every table first."""
    results, best = report_data.without_folds, report_data.recommended
    if folds := fold_tables(report_data):
        print_folds(folds)
        if best:
            say(f"\n{folds[0].about_the_rest}")
    if warnings := report_data.warnings:
        say("".join(f"\nWarning: {text}" for text in warnings))
    if verbose and best:
        _print_details(results, dataset)
    if best:
        _print_recommendation(best, best.name)
        for remark in advice(results) + fairness_remarks(best.name, results["methods"]):
            say(remark)
        _print_comparison(best)
        _print_effects(report_data.effects.get(best.name, []))
    edges = edge_advice(report_data, best.name) if best else ()
    if notes := [*_remarks(results, verbose), *filter(None, [unseen_gain(results)]), *edges]:
        say("\n".join(["", *notes]))


def _print_effects(effects: Sequence[Effect]) -> None:
    if not effects:
        return
    how = "Measured" if all(effect.seeds for effect in effects) else "Estimated"
    say(f"\n{how} effect of each setting near the winner, from its best value to its worst:")
    for effect in effects:
        if effect.is_detected:
            say(f"  {effect.key}: {effect.verdict}")
    if unseen := [f"{e.key} (at most {e.size.high:.1f})" for e in effects if not e.is_detected]:
        say(f"  no detectable effect: {', '.join(unseen)}")
        if how == "Estimated":
            say("  An estimate often misses a few points. search.ablation_seeds=5 measures them.")


def _remarks(results: Mapping[str, Any], verbose: bool) -> list[str]:
    """A grid may have a remark for each of its cells. Those on the model to take are all kept."""
    found = remarks(results, verbose)
    if verbose or len(found) <= _MOST_REMARKS:
        return found
    own = {name: e for name, e in results["methods"].items() if name == results["recommended"]}
    first = remarks({**results, "methods": own}, verbose)
    kept = list(dict.fromkeys(first + found))[: max(len(first), _MOST_REMARKS)]
    more = len(set(found) - set(kept))
    return kept + [f"The report has {more:,} more notes, and --verbose prints them."] * (more > 0)


def print_answers(found: Sequence[Answer]) -> None:
    """Print the model to take of several runs."""
    for answer in found:
        if not (best := answer.best):
            say(f"{answer.run_name} has no winner.")
            continue
        _print_recommendation(best, answer.title(best))
        if len(answer.runs) > 1:
            say(f"It has the best validation {answer.rule} of {', '.join(answer.runs)}.")
        if (gain := answer.gain) and answer.erm:
            say(
                f"Its test {_headline(best)} differs from that of {answer.title(answer.erm)} by "
                f"{points(gain)}."
            )
    if sum(answer.best is not None for answer in found) > 1:
        say("\nThese runs were judged on different rows, so no one model can be chosen for all.")


def _print_recommendation(best: Winner, title: str) -> None:
    rule, test = best.entry["selection"], best.entry["saved"]["test"]
    scores = {_headline(best): best.saved_worst, "accuracy": test["accuracy"]}
    if rule != worst_key(best.cell) and test.get(rule) is not None:
        scores[rule] = test[rule]
    say(f"\nTake {title}. Its saved model, which `predict` uses, scores on the test split:")
    say("  " + ", ".join(f"{name} {percent(value)}%" for name, value in scores.items()))
    decision = best.entry.get("decision", {})
    if decision.get("threshold") is not None and "thresholds" not in decision:
        say(
            f"It predicts '{decision['positive']}' when that class's probability is at least "
            f"{percent(decision['threshold'])}%."
        )


def _headline(winner: Winner) -> str:
    """The worst environment is taken over every split, which its name has to say."""
    splits = " (over all splits)" if winner.cell == "environment" else ""
    return worst_in_words(winner.cell) + splits


def _print_comparison(best: Winner) -> None:
    winners = best.report_data.winners.values()
    rule, worst = best.entry["selection"], worst_key(best.cell)
    split = "all_environments" if best.cell == "environment" else "test"
    where = "all splits" if best.cell == "environment" else "test"
    headers = [f"validation\n{rule}", f"{where}\n{worst}", "test\naccuracy"]
    table = new_table(["study"], headers)
    ranked = sorted(winners, key=lambda winner: (winner is not best, -winner.score))
    erm = best_erm(winners, best, rule)
    shown = [w for place, w in enumerate(ranked) if place < MOST_STUDIES or w is erm]
    if more := len(ranked) - len(shown):
        table.caption = f"The report has {more:,} more."
    for winner in shown:
        entry = winner.entry
        table.add_row(
            winner.name,
            with_spread(entry["validation"], rule),
            with_spread(entry.get(split, {}), worst),
            with_spread(entry["test"], "accuracy"),
        )
    if not any(winner.entry["seeds"] for winner in winners):
        show("Scores (%) of each study's saved model", table)
        return
    basis = _basis({winner.name: winner.entry for winner in winners})
    show(f"Each study's best settings, trained again (%, {basis})", table)
    if len(winners) > 1 and not advice(best.report_data.results):
        say("The study with the best validation score is the one to take.")


def _print_details(results: Mapping[str, Any], dataset: Dataset) -> None:
    """The results name no row, so `dataset` gives the names of the typical ones."""
    won = {name: entry for name, entry in results["methods"].items() if entry["test"]}
    _print_configurations(won)
    _print_groups_accuracy(won)
    studies = list(won.items())
    for start in range(0, len(studies), _MOST_COLUMNS):
        _print_identity_groups(dict(studies[start : start + _MOST_COLUMNS]))
    _print_headlines(won)
    print_detection(f"Test metrics (%), {_basis(won)}", {n: e["test"] for n, e in won.items()})
    _print_environments(won)
    for name, entry in won.items():
        if "findings" in entry:
            _print_findings(name, entry["findings"], dataset)
    name = results["recommended"]
    if (test := won[name]["saved"]["test"]).get("attributes"):
        print_attributes(f"Test metrics (%) of the saved model of {name}", test)
        print_fairness(f"Test error rates (%) of the saved model of {name}", test)


def _print_configurations(won: Mapping[str, Any]) -> None:
    rule = next(iter(won.values()))["selection"]
    table = new_table(["study", "settings"], ["trials", "best step", "validation"])
    for name, entry in won.items():
        values = [f"{k.rpartition('.')[2]}={v}" for k, v in searched_settings(entry).items()]
        score = with_spread(entry["validation"], rule)
        table.add_row(
            name, " ".join(values) or "fixed", str(entry["trials"]), str(entry["step"]), score
        )
    show(f"Winners: each study's best trial, by validation {rule} (%), {_basis(won)}", table)


def _basis(won: Mapping[str, Any]) -> str:
    counts = {len(entry["seeds"]) for entry in won.values()}
    if len(counts) > 1:
        return "mean of each study's fresh seeds"
    count = counts.pop()
    return {0: "the saved model", 1: "one fresh seed"}.get(count, f"mean of {count} fresh seeds")


def _print_groups_accuracy(won: Mapping[str, Any]) -> None:
    groups = next(iter(won.values()))["test"]["groups"]
    if len(groups) > MOST_GROUPS:
        return
    names = [[group["label"], *filter(None, [group["attribute"]])] for group in groups]
    cells = {name: [percent(g["accuracy"]) for g in e["test"]["groups"]] for name, e in won.items()}
    if len(groups) <= max(4, len(won)):
        headers = [
            "\n".join([*name, f"n={g['n']:,}"]) for name, g in zip(names, groups, strict=True)
        ]
        table = new_table(["study"], headers)
        for name, row in cells.items():
            table.add_row(name, *row)
    else:
        table = new_table(["group"], ["n", *won])
        for place, group in enumerate(groups):
            row = [column[place] for column in cells.values()]
            table.add_row(", ".join(names[place]), f"{group['n']:,}", *row)
    show(f"Test accuracy by group (%), {_basis(won)}", table)


def _print_identity_groups(won: Mapping[str, Any]) -> None:
    columns = [entry["test"].get("identity_groups", []) for entry in won.values()]
    if len(columns[0]) > _MOST_IDENTITY_GROUPS:
        return
    table = new_table(["label", "identity"], ["n", *won])
    for cells in zip(*columns, strict=True):
        names = cells[0]["label"], cells[0]["identity"], f"{cells[0]['n']:,}"
        table.add_row(*names, *(percent(cell["accuracy"]) for cell in cells))
    if table.rows:
        show(f"Test accuracy by identity group (%), {_basis(won)}. The groups overlap.", table)


def _print_headlines(won: Mapping[str, Any]) -> None:
    test = next(iter(won.values()))["test"]
    shown = {name: title for name, title in _HEADLINES.items() if test.get(name) is not None}
    if len(test.get("environments", ())) < 2:
        shown.pop("worst_environment", None)
    if "worst_group" not in shown or "class" in next(iter(won.values()))["selection"]:
        shown = {"worst_class": "worst class", **shown}
    table = new_table(["study", "trained with"], list(shown.values()))
    for name, entry in won.items():
        labels = "+".join(entry["labels_used"]["train"][1:]) or "labels only"
        if "attribute" in entry.get("fitted_on_validation", ()):
            labels = "validation attributes"
        if groups := entry["config"].get("groups"):
            labels = f"groups from {groups}"
        table.add_row(name, labels, *(with_spread(entry["test"], key) for key in shown))
    show(f"Test accuracy (%), {_basis(won)}", table)


def _print_environments(won: Mapping[str, Any]) -> None:
    across = {name: e["all_environments"] for name, e in won.items() if "all_environments" in e}
    if not across:
        return
    cells = next(iter(across.values()))["environments"]
    headers = ["\n".join(filter(None, [cell["split"], cell["environment"]])) for cell in cells]
    shown = len(cells) if len(cells) <= _MOST_ENVIRONMENTS else 0
    table = new_table(["study"], [*headers[:shown], "lowest"])
    for name, metrics in across.items():
        row = [percent(cell["accuracy"]) for cell in metrics["environments"][:shown]]
        table.add_row(name, *row, with_spread(metrics, "worst_environment"))
    show(f"Accuracy in every environment (%), {_basis(won)}", table)


def _print_findings(name: str, findings: Mapping[str, Any], dataset: Dataset) -> None:
    names = dataset.columns("train", ["name"])["name"]
    explained = findings["attribute_explained"]
    overlaps = {"minority_share": "minority\nrows (%)", "minority_recall": "minority\nrecall (%)"}
    overlaps = {} if explained is None else overlaps
    table = new_table(["environment", "most typical rows"], ["rows", *overlaps.values()])
    for found in findings["environments"]:
        firsts = {row["label"]: row for row in reversed(found["typical"])}
        typical = [
            f"{names[row['row_id']]} ({', '.join(filter(None, [row['label'], row['attribute']]))})"
            for row in list(reversed(firsts.values()))[:_MOST_TYPICAL]
        ]
        shares = [percent(found[key]) for key in overlaps]
        table.add_row(str(found["environment"]), "\n".join(typical), f"{found['n']:,}", *shares)
    show(f"Environments that the saved model of {name} inferred for the training rows", table)
    if explained is not None:
        say(
            f"Within each class, these environments explain {percent(explained)}% of the "
            "attribute's entropy. A minority row is one whose attribute is not the most common "
            "one in its class."
        )
