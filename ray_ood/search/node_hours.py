"""The most node-hours that a search can need, from the times that a dry run has measured."""

import math
from collections.abc import Mapping

from ray_ood.runs.experiment import Experiment
from ray_ood.search.estimate import Cost
from ray_ood.search.resources import Layout, Nodes, most_at_once, nodes_used

# For a node to install the package, and later to idle until its autoscaler ends it.
_STARTING_AND_IDLE_SECONDS = 15 * 60
# After a study's search come its finalists, its fresh seeds and its scoring, one after the other.
_PHASES_AFTER_SEARCH = 3


def _longest_schedule(work: float, chain: float, concurrency: int) -> float:
    """Graham's bound for a scheduler that leaves no place idle while a job is ready."""
    return work / concurrency + min(work, chain) * (1 - 1 / concurrency)


def most_seconds(experiment: Experiment, costs: Mapping[str, Cost], concurrency: int) -> float:
    """How long the jobs can take. Several workers are not assumed to make a trial faster."""
    search, chains = experiment.search, []
    for study in experiment.studies:
        cost = costs[study.name]
        rounds = math.ceil(cost.trials / most_at_once(study.budget(search.trials)))
        chains.append((rounds + _PHASES_AFTER_SEARCH) * cost.longest_seconds)
    # A study that starts from another's model waits for it.
    chain = sum(chains) if any(study.start for study in experiment.studies) else max(chains)
    work = sum(cost.most_trainings * cost.longest_seconds for cost in costs.values())
    seconds = _longest_schedule(work, chain, concurrency)
    if not search.hours:
        return seconds
    # Once the time is up, each study may still finish one trial.
    rest = sum((c.most_trainings - c.trials + 1) * c.longest_seconds for c in costs.values())
    return min(seconds, search.hours * 3600 + _longest_schedule(rest, chain, concurrency))


def most_node_hours(
    layout: Layout, nodes: list[Nodes], searching: float, embedding: float, inferring: float
) -> dict[str, float]:
    """By node type, given the seconds of each part. Groups are inferred on the head alone."""
    seconds = dict.fromkeys((kind.group for kind in nodes), 0.0)
    used = nodes_used(layout, nodes) if searching else [k for k in nodes if not k.on_demand]
    added = [(kind.group, kind.count, searching) for kind in used if kind.on_demand]
    if embedding and (with_gpus := [kind for kind in nodes if kind.gpus and kind.on_demand]):
        added.append((with_gpus[0].group, 1, embedding))
    for group, count, busy in added:
        seconds[group] += count * (busy + _STARTING_AND_IDLE_SECONDS)
    whole = searching + embedding + inferring + len(added) * _STARTING_AND_IDLE_SECONDS
    for kind in used:
        seconds[kind.group] += 0 if kind.on_demand else kind.count * whole
    return {group: total / 3600 for group, total in seconds.items() if total}
