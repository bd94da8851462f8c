"""The shortcut test's answer and the reason for a recommendation, in words."""

from collections.abc import Mapping
from typing import Any

from ray_ood.reporting.terminal.tables import percent

_CUES = {"words": "a word or a mark", "gaps": "a pattern of missing values", "colours": "a colour"}
_DIAGNOSE = "`ray-ood diagnose RUN` shows what the models lean on."


def _cue(summary: Mapping[str, Any]) -> str:
    """It quotes no text of the data, since the page is made to be shared."""
    if summary.get("column"):
        word = "a word in " if summary["view"] == "words" else ""
        return f"{word}the column '{summary['column']}'"
    return _CUES.get(summary["view"], f"a simple rule on the view '{summary['view']}'")


def probe_sentence(summary: Mapping[str, Any]) -> str:
    """Whether inferred groups mark a shortcut, and the evidence."""
    probe = summary["probe"]
    if "answer" not in probe:
        found = "found" if probe["marks_a_shortcut"] else "could not confirm"
        return f"An older ray-ood inferred these groups, and {found} a shortcut in them."
    cue = f"{_cue(summary)} gives the label on {percent(probe['agreement'])}% of the training rows"
    rows = f"{probe['rows_against']:,} row{'s' * (probe['rows_against'] != 1)}"
    sentences = {
        "separate": f"We found a shortcut: {cue}. On the {rows} where it is wrong, the rest of "
        f"the input still shows the label. {_DIAGNOSE}",
        "fades": f"We found a shortcut: {cue}, but on only "
        f"{percent(probe['validation_agreement'])}% of the validation rows. {_DIAGNOSE}",
        "few": f"There are too few rows to tell whether this is a shortcut: {cue}, and is wrong "
        f"on only {rows} of training and validation. Add rows on which it is wrong. {_DIAGNOSE}",
        "weak": f"We found no shortcut: {cue}, which is too few for a model to rely on it alone.",
        "hard_rows": f"We found no shortcut: {cue}, but it is not separate from the rest of the "
        "input. The rows on which it is wrong are probably just hard or mislabelled.",
    }
    return sentences[probe["reason"]]


def advice(results: Mapping[str, Any]) -> list[str]:
    """Why the recommended study is the one to take, and when to take another."""
    chosen = results.get("recommendation", {})
    if not (name := chosen.get("study")):
        return []
    lines = _reasons(name, chosen, results["methods"])
    if tied := chosen["tied"]:
        lines.append(
            f"Validation cannot tell {name} from {' or '.join(tied)}: their scores are within a "
            f"point, and within chance. None of them is simpler than {name}."
        )
    if chosen["other"]:
        lines.append(f"To use {chosen['other']}, name it with --method in `predict` or `export`.")
    return lines


def _reasons(name: str, chosen: Mapping[str, Any], studies: Mapping[str, Any]) -> list[str]:
    other = chosen["other"]

    def both(metric: str) -> str:
        pair = (f"{n} {percent(studies[n]['validation'][metric])}%" for n in (name, other) if n)
        return ", ".join(pair)

    match chosen["reason"]:
        case "shortcut" if other:
            return [
                f"The data has a shortcut, and {name} is the model that resists it. "
                f"{_cost(chosen)} Take {other} only if the shortcut will always hold."
            ]
        case "shortcut":
            return [f"The data has a shortcut, and {name} does best on the rows against it."]
        case "uncertain" if other:
            robust, plain = (
                (other, name) if studies[other]["config"].get("groups") else (name, other)
            )
            return [
                "Too few rows contradict the suspected shortcut to confirm it, so there are two "
                f"models to choose from. {robust} is trained to resist it: take that if it may "
                f"weaken or reverse in use. {plain} relies on it: take that if it will always "
                f"hold. Their validation accuracies are: {both('accuracy')}."
            ]
        case "uncertain":
            return [
                "Too few rows contradict the suspected shortcut to show which model resists it."
            ]
        case "no_shortcut":
            plain = f"No shortcut was found, so plain training ({name}) is the model to take."
            if not other:
                return [plain]
            return [
                f"{plain} Take {other} if every class matters as much as the largest. On "
                f"validation, the worst class scores: {both('worst_class')}. The accuracies are: "
                f"{both('accuracy')}."
            ]
        case "rare_class":
            return [
                f"No shortcut was confirmed, but {other} nearly ignores one class. On validation, "
                f"the worst class scores: {both('worst_class')}. {_cost(chosen)} Take {other} if "
                "only the average accuracy matters."
            ]
        case "too_easy":
            return [
                "Validation cannot choose a model: plain training gets nearly all of its rows "
                "right. If the data has a shortcut, almost no row contradicts it, so it can be "
                f"neither found nor unlearned. {name} is a standard logistic regression, which "
                "needs no choice. To do better, add rows of each class in unusual settings."
            ]
    return []


def _cost(chosen: Mapping[str, Any]) -> str:
    points = 100 * chosen["accuracy_cost"]
    if points < 0.05:
        return f"On validation, it costs no average accuracy against {chosen['other']}."
    return (
        f"On validation, it costs {points:.1f} points of average accuracy against "
        f"{chosen['other']}."
    )
