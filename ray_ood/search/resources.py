"""What each job gets of the machines, how many run at once, and which trials share one."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ray_ood.config.sections import ResourceSettings
from ray_ood.errors import UserError
from ray_ood.io.events import note
from ray_ood.models.hardware import has_apple_gpu, local_cpus, unusable_gpus, usable_gpus
from ray_ood.runs.experiment import Experiment
from ray_ood.training.family import family_of
from ray_ood.training.trial import TrialConfig

_MOST_CPUS_FOR_A_GPU = 8
# Optuna learns only between waves: with fewer, the search would be merely random.
_FEWEST_WAVES, _PLAIN_WAVES = 4, 8
_LARGE_SEARCH = 500
# Up to this size a pack costs little more than one trial, so nothing is gained by cutting it.
_SMALL_PACK = 16
# With more slots than this, too many would wait for each wave's slowest job.
_MOST_SLOTS_FOR_WAVES = 4
# Without waves, trials are asked for in batches: one for so many slots, or for so many trials.
_SLOTS_FOR_AN_ASK, _TRIALS_FOR_AN_ASK = 16, 256


@dataclass(frozen=True)
class Nodes:
    cpus: float
    gpus: float
    count: int = 1
    # The autoscaler's name for their type, and whether it starts them only when they are needed.
    group: str = ""
    on_demand: bool = False


def this_machine() -> Nodes:
    return Nodes(local_cpus(), usable_gpus())


def total(nodes: list[Nodes], resource: str) -> float:
    return float(sum(getattr(kind, resource) * kind.count for kind in nodes))


@dataclass(frozen=True)
class Layout:
    """`cpus` and `gpus` are for each worker, or for the trial's own process if it has none."""

    workers: int
    cpus: float
    gpus: float
    concurrency: int


def plan_layout(asked: ResourceSettings, nodes: list[Nodes], heavy: bool, jobs: int) -> Layout:
    """Fill in what was left open. `heavy` models use a GPU, or spare cores, where there are any."""
    nodes = [kind for kind in nodes if kind.count]
    ranks = max(1, asked.workers)
    if asked.gpus != 0 and (reason := unusable_gpus()):
        note(reason)
    # Apple's GPU cannot serve several workers.
    has_gpus = total(nodes, "gpus") > (ranks > 1 and has_apple_gpu())
    gpus = float(heavy and has_gpus) if asked.gpus is None else asked.gpus
    if gpus > 1 and total(nodes, "gpus"):
        note(
            f"Warning: each process holds {gpus:g} GPUs, and ray-ood computes on one. To train on "
            f"them all, set resources.workers={ranks * gpus:g} and resources.gpus=1."
        )
    jobs = min(jobs, asked.max_concurrent or jobs)
    cpus = asked.cpus or (_spare_cpus(nodes, gpus, ranks * jobs) if heavy or gpus else 1.0)
    slots = _slots(nodes, cpus, gpus)
    if slots < ranks:
        each = f"{cpus:g} CPU" + (f" and {gpus:g} GPU" if gpus else "")
        need = f"{ranks} workers with {each} each" if ranks > 1 else each
        if gpus and not total(nodes, "gpus"):
            fix = "Set resources.gpus=0"
        else:
            fix = f"Set resources.workers={slots}, or lower" if slots else "Lower"
            fix += " resources.cpus" + (" or resources.gpus" if gpus else "")
        raise UserError(
            f"A trial needs {need}, but there are at most {total(nodes, 'cpus'):g} CPUs and "
            f"{total(nodes, 'gpus'):g} GPUs here. {fix}."
        )
    layout = Layout(asked.workers, cpus, gpus, concurrency=1)
    return replace(layout, concurrency=concurrency(layout, nodes, jobs))


def layout_of(experiment: Experiment, nodes: list[Nodes], most_jobs: int | None = None) -> Layout:
    studies, search = experiment.studies, experiment.search
    models = {trial.model for study in studies for trial in study.extremes()}
    heavy = any(family_of(model).is_heavy(model) for model in models)
    jobs = sum(max(study.budget(search.trials), search.seeds) for study in studies)
    return plan_layout(experiment.resources, nodes, heavy, most_jobs or jobs)


def _slots(nodes: list[Nodes], cpus: float, gpus: float) -> int:
    return sum(
        kind.count
        * math.floor(min(kind.cpus / cpus, kind.gpus / gpus if gpus else math.inf) + 1e-9)
        for kind in nodes
    )


def _jobs_on_one(layout: Layout, kind: Nodes) -> int:
    return _slots([replace(kind, count=1)], layout.cpus, layout.gpus) // max(1, layout.workers)


def fits_one_node(layout: Layout, nodes: list[Nodes]) -> bool:
    """Whether a trial's GPUs can be those of one node, so that no step crosses the network."""
    return layout.gpus > 0 and any(_jobs_on_one(layout, kind) for kind in nodes)


def _without_gpus_on_demand(nodes: list[Nodes]) -> list[Nodes]:
    return [kind for kind in nodes if not (kind.gpus and kind.on_demand)]


def nodes_for(layout: Layout, nodes: list[Nodes]) -> list[Nodes]:
    """The nodes that jobs may fill. A GPU node is started for its cores only as a last resort."""
    if layout.gpus:
        return [kind for kind in nodes if kind.gpus]
    chosen = _without_gpus_on_demand(nodes)
    for kind in sorted((kind for kind in nodes if kind not in chosen), key=lambda kind: kind.gpus):
        missing = max(1, layout.workers) - _slots(chosen, layout.cpus, 0)
        if missing > 0 and (each := _slots([replace(kind, count=1)], layout.cpus, 0)):
            chosen.append(replace(kind, count=min(kind.count, math.ceil(missing / each))))
    return chosen


def jobs_that_fit(layout: Layout, nodes: list[Nodes]) -> int:
    nodes = nodes_for(layout, nodes)
    if fits_one_node(layout, nodes):
        return sum(kind.count * _jobs_on_one(layout, kind) for kind in nodes)
    return _slots(nodes, layout.cpus, layout.gpus) // max(1, layout.workers)


def concurrency(layout: Layout, nodes: list[Nodes], most: int | None) -> int:
    """The jobs that fit on these nodes. One at least, to wait for nodes that have gone."""
    jobs = jobs_that_fit(layout, nodes)
    return max(1, min(jobs, most or jobs))


def nodes_used(layout: Layout, nodes: list[Nodes]) -> list[Nodes]:
    """The most nodes that are up during a search: each job may keep its own from shutting down."""
    left, used = layout.concurrency * max(1, layout.workers), []
    if fits_one_node(layout, nodes):
        left = layout.concurrency
    for kind in nodes_for(layout, nodes):
        if kind.on_demand and (count := min(kind.count, left)):
            used.append(replace(kind, count=count))
            left -= count
    return [kind for kind in nodes if not kind.on_demand] + used


def _spare_cpus(nodes: list[Nodes], gpus: float, processes: int) -> float:
    if gpus:
        shares = [kind.cpus * gpus / kind.gpus for kind in nodes if kind.gpus]
        share = min(*shares, _MOST_CPUS_FOR_A_GPU) if shares else 1
        return float(math.floor(share)) if share >= 1 else max(0.01, math.floor(share * 100) / 100)
    largest = max((kind.cpus for kind in _without_gpus_on_demand(nodes)), default=1)
    return float(max(1, int(largest) // processes))


def wave_size(budget: int, limit: int, slots: int) -> int:
    """The trials to ask for before any of them is told, given `slots` for this study's jobs."""
    if limit > 1:
        # Many waves save steps, and full packs save time, which matters more in a large search.
        wanted = budget if budget > _LARGE_SEARCH else max(_SMALL_PACK, math.ceil(budget / 10))
        return min(wanted, math.ceil(budget / _FEWEST_WAVES), limit * max(2, slots))
    return min(most_at_once(budget), max(slots, min(4, math.ceil(budget / _PLAIN_WAVES))))


def is_large(budget: int, slots: int) -> bool:
    """Whether a study has so many trials and slots that waves would leave many slots idle."""
    return budget > _LARGE_SEARCH and slots > _MOST_SLOTS_FOR_WAVES


def rolling_pack(budget: int, limit: int, slots: int) -> int:
    """The trials in each job of a study without waves."""
    return min(limit, max(_SMALL_PACK, most_at_once(budget) // slots))


def rolling_ask(pack: int, slots: int, ended: int) -> int:
    """The trials that such a study asks for at a time. An ask's cost grows with those `ended`."""
    return pack if pack > 1 else max(1, slots // _SLOTS_FOR_AN_ASK, ended // _TRIALS_FOR_AN_ASK)


def most_at_once(budget: int) -> int:
    """However large the cluster, later trials must be able to learn from earlier ones."""
    return max(4, math.ceil(budget / _FEWEST_WAVES))


def split_into_packs(
    trials: Sequence[TrialConfig], limits: Sequence[int], slots: int
) -> list[list[int]]:
    """The places of the trials in each job. Packs are split further to give each slot one."""
    alike = defaultdict(list)
    for place, (trial, limit) in enumerate(zip(trials, limits, strict=True)):
        alike[trial.pack_key if limit > 1 else place].append(place)
    packs = []
    for places in alike.values():
        count = max(
            math.ceil(len(places) / limits[places[0]]), min(slots, len(places) // _SMALL_PACK)
        )
        cuts = [len(places) * part // count for part in range(count + 1)]
        packs += [places[cuts[part] : cuts[part + 1]] for part in range(count)]
    return packs
