"""Selection rules. A rule picks the step within a trial, and the trial within a study."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rule:
    """Maximises the validation figure `name`, and settles ties by the figure `tie_break`."""

    name: str
    tie_break: str
    needs: str | None = None


RULES = {
    rule.name: rule
    for rule in (
        Rule("worst_group", "group_mean", needs="attribute"),
        Rule("group_mean", "worst_group", needs="attribute"),
        Rule("worst_environment", "environment_mean", needs="environment"),
        Rule("worst_class", "class_mean"),
        Rule("accuracy", "worst_class"),
    )
}
