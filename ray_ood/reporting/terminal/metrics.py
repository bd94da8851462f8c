"""Prints an audit, and the metrics that it shares with a run, such as AUROC."""

from collections.abc import Mapping, Sequence
from typing import Any

from ray_ood.evaluation.fairness import GAP_NAMES
from ray_ood.reporting.terminal.tables import MOST_GROUPS, new_table, percent, say, show

_TITLES = {
    "auroc": "AUROC",
    "worst_auroc": "worst\nAUROC",
    "average_precision": "average\nprecision",
    "sensitivity": "sensi-\ntivity",
    "specificity": "speci-\nficity",
    "calibration_error": "calibration\nerror",
}
_RATES = {
    "selection_rate": "predicted\npositive",
    "false_positive_rate": "false\npositives",
    "false_negative_rate": "false\nnegatives",
}
# An interval wider than this says little about its group.
_WIDE = 0.3


def _titles(rows: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    return {k: title for k, title in _TITLES.items() if any(r.get(k) is not None for r in rows)}


def _subject(metrics: Mapping[str, Any]) -> str:
    if metrics["positive"] is None:
        return "one-vs-rest, averaged over the classes"
    return f"positive class '{metrics['positive']}', {percent(metrics['positive_share'])}% of rows"


def print_detection(title: str, models: Mapping[str, Mapping[str, Any]]) -> None:
    models = {name: metrics for name, metrics in models.items() if "positive" in metrics}
    if not models:
        return
    shown = _titles(list(models.values()))
    table = new_table(["study"], list(shown.values()))
    for name, metrics in models.items():
        table.add_row(name, *(percent(metrics[key]) for key in shown))
    show(f"{title}; {_subject(next(iter(models.values())))}", table)


def print_attributes(title: str, metrics: Mapping[str, Any]) -> None:
    """One model on the rows of each attribute, and on all. Of very many, those it ranks worst."""
    if "positive" not in metrics:
        return
    attributes = metrics["attributes"]
    if left_out := max(0, len(attributes) - MOST_GROUPS):
        ranked = sorted(attributes, key=lambda row: (row["auroc"] is None, row["auroc"]))
        attributes = ranked[:MOST_GROUPS]
    shown = {key: title for key, title in _titles([metrics]).items() if key != "worst_auroc"}
    table = new_table(["attribute" if attributes else "rows"], list(shown.values()))
    for row in [*attributes, {**metrics, "attribute": "all"}]:
        table.add_row(row["attribute"], *(percent(row[key]) for key in shown))
    show(f"{title}; {_subject(metrics)}", table)
    if left_out:
        say(f"{left_out:,} more attribute values are in the JSON results.")


def _range(interval: Sequence[float]) -> str:
    return f"{percent(interval[0])} to {percent(interval[1])}"


def print_fairness(title: str, metrics: Mapping[str, Any]) -> None:
    """One model's error rates by attribute, and the gaps between them."""
    if not (measured := [gap for gap in GAP_NAMES if metrics.get(gap) is not None]):
        return
    largest = sorted(metrics["attributes"], key=lambda row: -row["n"])[:MOST_GROUPS]
    table = new_table(["attribute"], ["n", *_RATES.values()])
    for row in (row for row in metrics["attributes"] if row in largest):
        table.add_row(row["attribute"], f"{row['n']:,}", *(percent(row[key]) for key in _RATES))
    show(f"{title}; {_subject(metrics)}", table)
    say(f"Gaps between attributes, in points: {'; '.join(_gap(metrics, g) for g in measured)}.")
    for kind, rate in (("positives", "true"), ("negatives", "false")):
        if names := metrics[f"without_{kind}"]:
            listed = ", ".join(names[:5]) + f" and {len(names) - 5:,} more" * (len(names) > 5)
            say(f"The gaps in {rate} positive rates leave out {listed}, for lack of {kind}.")


def _gap(metrics: Mapping[str, Any], gap: str) -> str:
    return f"{GAP_NAMES[gap]} {percent(metrics[gap])} ({_range(metrics[f'{gap}_interval'])})"


def fairness_remarks(name: str, studies: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """What a reader must know of the limit on the gaps, and of thresholds by attribute."""
    study, remarks = studies[name], []
    if limit := study.get("limit"):
        bounds = " and ".join(f"{100 * most:g} on {GAP_NAMES[g]}" for g, most in limit.items())
        seen = {split: study["saved"][split] for split in ("validation", "test")}
        found = [
            f"on {split}, {' and '.join(_gap(metrics, g) for g in limit)}"
            for split, metrics in seen.items()
            if all(metrics[g] is not None for g in limit)
        ]
        if study["within_limit"]:
            remarks.append(f"{name} keeps the limit of {bounds}, in points: {'; '.join(found)}.")
        else:
            others = [other for other, entry in studies.items() if entry.get("within_limit")]
            nearest = f"Warning: no model keeps the limit of {bounds}. The nearest is {name}"
            lead = f"Warning: {name} exceeds the limit of {bounds}" if others else nearest
            if seen["validation"]["one_class"]:
                found = ["it gives every row the same answer"]
            remarks.append(
                f"{lead}: {'; '.join(found)}. Raise search.limit or search.trials, or try "
                "decision.threshold=per_attribute."
            )
    decision = study.get("decision") or {}
    if thresholds := decision.get("thresholds"):
        shown = [f"{key} {percent(value)}%" for key, value in thresholds.items()][:MOST_GROUPS]
        remarks.append(
            f"Each attribute has its own threshold ({'; '.join(shown)}), so `predict` needs "
            f"{' and '.join(decision['attribute_columns'])} in new rows."
        )
    return remarks


def _names(group: Mapping[str, Any]) -> list[str]:
    return [name for name in (group["label"], group["attribute"]) if name is not None]


def print_audit(metrics: Mapping[str, Any]) -> None:
    groups, worst = metrics["groups"], metrics["worst"]
    cell = "class" if worst["attribute"] is None else "group"
    title = f"Accuracy by {cell} (%)"
    if len(groups) > MOST_GROUPS:
        title += f": the worst {MOST_GROUPS} of {len(groups):,}; --json gives all"
        groups = sorted(groups, key=lambda group: group["accuracy"])[:MOST_GROUPS]
    table = new_table(
        ["label", "attribute"][: len(_names(worst))], ["n", "accuracy", "95% interval"]
    )
    for group in groups:
        cells = f"{group['n']:,}", percent(group["accuracy"]), _range(group["interval"])
        table.add_row(*_names(group), *cells)
    show(title, table)
    print_attributes("Other metrics (%)", metrics)
    print_fairness("Error rates (%)", metrics)
    others = {
        f"{cell} mean": metrics[f"{cell}_mean"],
        "train-weighted": metrics["train_weighted"],
    }
    say(
        f"\nAccuracy: {percent(metrics['accuracy'])} ({_range(metrics['accuracy_interval'])}) "
        f"on {metrics['n']:,} rows"
        + "".join(f"; {name} {percent(v)}" for name, v in others.items() if v is not None)
        + "."
    )
    say(
        f"Worst {cell}: {', '.join(_names(worst))}, at {percent(worst['accuracy'])} "
        f"({_range(worst['interval'])}) on {worst['n']:,} rows."
    )
    if worst["interval"][1] - worst["interval"][0] > _WIDE:
        say("That group has too few rows for a precise estimate.")
    if metrics["unlabelled"]:
        say(f"{metrics['unlabelled']:,} row(s) have no label, and were left out.")
    if metrics["one_class"]:
        say("Warning: every row has the same prediction.")
    if "min_worst_group" in metrics:
        failed = "min_worst_group" in metrics["failed"]
        outcome, relation = ("Failed", "is below") if failed else ("Passed", "reaches")
        least = 100 * metrics["min_worst_group"]
        say(f"{outcome}: the worst {cell}'s accuracy {relation} the minimum of {least:g}%.")
    for gap in (gap for gap in GAP_NAMES if f"max_{gap}" in metrics):
        failed = f"max_{gap}" in metrics["failed"]
        outcome, relation = ("Failed", "exceeds") if failed else ("Passed", "is within")
        most = 100 * metrics[f"max_{gap}"]
        say(f"{outcome}: the gap in {GAP_NAMES[gap]} {relation} the maximum of {most:g} points.")
