"""What must be said beside a run's metrics, on the terminal and on the page."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ray_ood.errors import some_of
from ray_ood.evaluation.shift import fall_on_test
from ray_ood.reporting.terminal.tables import MOST_GROUPS, percent

_MOST_CAUSES = 10


def remarks(results: Mapping[str, Any], verbose: bool = True) -> list[str]:
    """Without `verbose`, only the reasons for doubt, and each study's most common failure."""
    found = [*results["data"]["notes"]]
    for name, entry in results["methods"].items():
        found += _failures(name, entry, _MOST_CAUSES if verbose else 1)
        if entry["test"]:
            found += _doubts(name, entry) + (_of_winner(name, entry) if verbose else [])
        else:
            found.append(f"{name} has no winner.")
    return found + _ties(results["methods"], results["recommended"])


def shift_warnings(results: Mapping[str, Any]) -> list[str]:
    """To be read before any score: the recommended model does far worse on test."""
    best = results["methods"].get(results["recommended"])
    if not best or not (fall := fall_on_test(best)):
        return []
    return [
        f"The validation split is not like the test split. The {fall['metric']} of "
        f"{results['recommended']} falls from {percent(fall['validation'])}% on validation to "
        f"{percent(fall['test'])}% on test, and chance explains at most {percent(fall['noise'])} "
        "points of that. Every choice here was made on validation, so it may be wrong for the data "
        "that matters. Prepare the data again with validation rows that are like the test rows."
    ]


def _ties(entries: Mapping[str, Any], first: str | None) -> list[str]:
    """One remark for all the studies in which validation cannot choose, about `first` if it can."""
    names = [name for name, entry in entries.items() if "saturation" in entry]
    if not names:
        return []
    name = first if first in names else names[0]
    tied, others = entries[name]["saturation"], len(names) - 1
    also = f" The same holds for {others:,} other stud{'ies' if others > 1 else 'y'}."
    return [
        f"Validation cannot choose the settings of {name}: {tied['tied']:,} of its "
        f"{tied['trials']:,} trials tie at {percent(tied['score'])}%, so the winner is only one "
        f"of many equals.{also if others else ''} More trials will not help. Add validation rows "
        "that are harder, or more like the data that the model will meet."
    ]


def unseen_gain(results: Mapping[str, Any]) -> str | None:
    """Why a winner may trail on test rows that have no attribute to show its gain by."""
    best = results["methods"].get(results["recommended"])
    if (
        not best
        or "inferred_groups" not in best["validation"]
        or best["test"]["worst_group"] is not None
    ):
        return None
    scores = some_of(
        f"{name} {percent(entry['validation']['inferred_groups'])}%"
        for name, entry in sorted(results["methods"].items(), key=lambda pair: pair[1] is not best)
        if entry is best or (entry["test"] and entry["method"] == "erm")
    )
    return (
        "The test rows have no attribute, so the test scores cannot show a gain on rare groups. "
        f"On validation, the accuracy in the worst inferred group is: {scores}."
    )


def largest_groups(summary: Mapping[str, Any]) -> list[dict[str, Any]]:
    """As many inferred groups as a table can show, in their own order."""
    largest = sorted(summary["groups"], key=lambda group: -group["train"])[:MOST_GROUPS]
    return [group for group in summary["groups"] if group in largest]


def _failures(name: str, entry: Mapping[str, Any], most: int) -> list[str]:
    by_cause = defaultdict(list)
    for failure in entry["failed"]:
        by_cause[failure["cause"].partition(" by step")[0]].append(str(failure["trial"]))
    causes = sorted(by_cause.items(), key=lambda pair: -len(pair[1]))
    more = len(causes) - most
    return [
        f"{name}: {len(numbers)} of {entry['trials']} trials failed "
        f"({', '.join(numbers[:5])}{', ...' if len(numbers) > 5 else ''}): {cause}"
        for cause, numbers in causes[:most]
    ] + [f"{name}: trials.parquet lists {more:,} more cause(s) of failure."] * (more > 0)


def cautions(name: str, entry: Mapping[str, Any]) -> list[str]:
    """Reasons to doubt a winner."""
    return _ties({name: entry}, name) + _doubts(name, entry)


def _doubts(name: str, entry: Mapping[str, Any]) -> list[str]:
    found = [
        f"{name}: training failed on seed {failure['seed']}, so the mean leaves that seed out: "
        f"{failure['cause']}"
        for failure in entry["failed_seeds"]
    ]
    if entry["failed_seeds"] and not entry["seeds"]:
        found.append(f"{name}: every fresh seed failed, so its scores are the saved model's.")
    if "remark" in entry:
        found.append(f"{name}: {entry['remark']}.")
    if any(
        m[split]["one_class"] for m in (entry, entry["saved"]) for split in ("validation", "test")
    ):
        found.append(f"Warning: the winner of {name} predicts one class for every row.")
    return found


def _of_finalists(name: str, entry: Mapping[str, Any]) -> list[str]:
    rows = entry.get("finalists", {}).get("trials", [])
    if not any(row["mean"] is not None for row in rows):
        return [f"{name}: no finalist trained on all its seeds, so the best trial won."] * bool(
            rows
        )
    seeds = max(len(row["scores"]) for row in rows)
    scores = ", ".join(
        f"trial {row['trial']} {'failed' if row['mean'] is None else percent(row['mean']) + '%'}"
        for row in rows
    )
    return [
        f"{name}: its {len(rows)} best trials were within noise of each other, so each was trained "
        f"on {seeds} more seed{'s' * (seeds > 1)}. Their mean validation scores there are: "
        f"{scores}. Trial {entry['trial']} won."
    ]


def _of_winner(name: str, entry: Mapping[str, Any]) -> list[str]:
    found = _of_finalists(name, entry)
    if "fitted_on_validation" in entry:
        found.append(
            f"{name} is fitted on the validation rows, so its validation scores are "
            "cross-validated: each half of the rows is scored by a fit to the other half."
        )
    if "start" in entry:
        found.append(
            f"{name} starts every seed from the same saved model of {entry['start']}, so its "
            "scores vary less between seeds than if each seed were trained from scratch."
        )
    if average := entry.get("average"):
        scores = {key: percent(value) for key, value in average["validation"].items()}
        found.append(
            f"{name}: averaging the weights of its {len(average['trials'])} best trials scores "
            f"{scores['average']}% on validation, and the best trial alone scores "
            f"{scores['best_alone']}%. "
            f"The {'average' if average['kept'] else 'best trial'} was kept."
        )
    return found
