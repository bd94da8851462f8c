"""Prints the best trials of a run."""

from collections.abc import Sequence

from ray_ood.reporting.terminal.tables import new_table, say, show
from ray_ood.runs.about import About
from ray_ood.runs.leaderboard import OUTSIDE, Leader, shown_score
from ray_ood.runs.run import Run


def print_leaders(run: Run, leaders: Sequence[Leader], top: int) -> None:
    if not leaders:
        say("No trial has ended yet.")
        return
    shown, rule = leaders[:top], About.read(run).selection
    table = new_table(["study", "trial", "score", "status", "settings"], [])
    for column in table.columns[1:3]:
        column.justify = "right"
    for leader in shown:
        number, score = str(leader.record.number), shown_score(leader.score)
        table.add_row(leader.study, number, score, leader.state, leader.settings)
    which = f"The best {len(shown):,} of {len(leaders):,}" if leaders[top:] else "All"
    show(f"{which} trials, by validation {rule} (%)", table)
    if any(leader.record.outcome.status == "pruned" for leader in shown):
        say("A pruned trial was stopped early, and has the best score that it had reached.")
    if outside := sum(not leader.record.eligible for leader in leaders):
        say(f"{outside:,} trial(s) lie {OUTSIDE} of their study. They cannot win, and come last.")
