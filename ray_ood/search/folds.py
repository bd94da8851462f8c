"""Gives each fold its datasets, cut from rows that are embedded once, and checks them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

from ray_ood.config.plugins import explained
from ray_ood.data.dataset import Dataset
from ray_ood.errors import StorageError, UserError
from ray_ood.evaluation.selection import RULES
from ray_ood.evaluation.support import Support
from ray_ood.ingest.folds import Cut, Cutter
from ray_ood.ingest.pool import Pool, Splits
from ray_ood.io.events import note
from ray_ood.io.storage import Folder
from ray_ood.runs.experiment import Experiment
from ray_ood.search.decision import check_decision, check_limit, rule_of
from ray_ood.search.preflight import check_studies
from ray_ood.training.study import slug


@dataclass(frozen=True)
class Folds:
    """The rows of each fold, and those of the search on all domains, which is `whole`."""

    pool: Pool
    whole: Cut
    cuts: dict[str, Cut]

    @classmethod
    def of(cls, experiment: Experiment, dataset: Dataset) -> "Folds | None":
        if not (settings := experiment.folds):
            return None
        if settings.leaves_one_out:
            _check_leaving_out(experiment)
        cutter = Cutter(Pool(dataset), settings, experiment.search.seed)
        folds = cls(cutter.pool, cutter.whole(), cutter.folds())
        for name, cut in folds.cuts.items():
            with within(f"In the fold {name}"):
                _check_methods(experiment, folds.pool, cut)
        if folds.whole.splits:
            note(
                f"The training rows of {dataset.manifest.name} lack an environment, so the saved "
                "model's splits are drawn again from all rows."
            )
        if left_out := [
            f"{c.left_out:,} in {name}" for name, c in folds.cuts.items() if c.left_out
        ]:
            note(
                "A fold does not train on rows that share an entity or their input with its test "
                f"rows. That leaves out {', '.join(left_out)}."
            )
        return folds


@dataclass(frozen=True)
class FoldData:
    """Writes and checks the datasets of a search. `inputs` is the pool's, as trials read it."""

    pool: Pool
    experiment: Experiment
    inputs: Dataset
    # Gives the pool's features from a backbone.
    embed: Callable[[str], Dataset]

    def dataset(self, splits: Splits, out: Folder) -> Dataset:
        dataset = self.pool.write(splits, out / "inputs", self.inputs)
        if self.experiment.embed and self.experiment.kinds_of_groups:
            # Groups may be inferred from the images or the texts themselves.
            dataset = replace(dataset, names_from=self.pool.write(splits, out / "source"))
        _check(self.experiment, dataset)
        return dataset

    def redrawn(self, splits: Splits, out: Folder) -> tuple[Dataset, Dataset]:
        """The rows before any embedding, which `diagnose` will read, and the trials' inputs."""
        dataset = source = self.pool.write(splits, out)
        if self.experiment.embed:
            dataset = replace(
                self.pool.write(splits, out / "inputs", self.inputs), names_from=source
            )
        _check(self.experiment, dataset)
        return source, dataset

    def features(self, splits: Splits, out: Folder) -> Callable[[str], Dataset]:
        """For inferring groups, where the trials read the images or the texts themselves."""

        def written(backbone: str) -> Dataset:
            dataset = self.pool.write(splits, out / "features", self.embed(backbone))
            return replace(dataset, names_from=self.pool.write(splits, out / "source"))

        return cache(written)

    def inner(self, cut: Cut, out: Folder) -> tuple[Dataset, ...]:
        """The datasets on which leave-one-domain-out scores each trial."""
        datasets = []
        for name, splits in cut.inner.items():
            with within(f"With {name} left out for validation"):
                datasets.append(self.dataset(splits, out / f"without-{slug(name)}"))
        return tuple(datasets)


@contextlib.contextmanager
def within(where: str) -> Iterator[None]:
    """Say in which rows a mistake was found, since the whole dataset does not show it."""
    try:
        yield
    except StorageError:
        raise
    except UserError as error:
        raise UserError(f"{where}: {error}") from error


def _check(experiment: Experiment, dataset: Dataset) -> None:
    """Refuse what the whole dataset allows, but these rows do not."""
    select = experiment.search.select or ""
    if not Support.of(dataset.labels("validation"), needs := RULES[select].needs).known.any():
        raise UserError(
            f"No validation row has an {needs}, which {select} needs. "
            "Set search.select to accuracy or worst_class."
        )
    check_decision(experiment.decision, select, dataset)
    check_limit(rule_of(experiment, dataset), dataset)
    check_studies(replace(experiment, embed=None), dataset)


@explained()
def _check_methods(experiment: Experiment, pool: Pool, cut: Cut) -> None:
    """Before anything is embedded: a method may need more environments than a fold leaves it."""
    trials = [t for study in experiment.studies for t in study.extremes() if not t.groups]
    for splits in filter(None, [cut.splits, *cut.inner.values()]):
        labels = pool.labels_as("train", splits["train"])
        for trial in trials:
            trial.method.check(trial.config, labels.keeping(trial.needs("train")))


def _check_leaving_out(experiment: Experiment) -> None:
    """Whatever is made once for a fold has seen each domain that its trials then leave out."""
    fix = "Leave out folds.select to select on validation rows of the training domains."
    if experiment.kinds_of_groups:
        raise UserError(f"leave_one_domain_out does not work with inferred groups. {fix}")
    for study in experiment.studies:
        if study.start:
            raise UserError(
                f"{study.name} starts from the model of {study.start}, which has seen every domain "
                f"that leave_one_domain_out would validate on. {fix}"
            )
        if any(trial.method.fitted_on_validation() for trial in study.extremes()):
            raise UserError(
                f"{study.name} is fitted on validation rows, so leave_one_domain_out cannot keep "
                f"a domain from it. {fix}"
            )
