"""Cuts a dataset's rows into folds. A fold's test labels play no part in its other splits."""

from dataclasses import dataclass, field

import numpy as np

from ray_ood.config.folds import MOST_FOLDS, FoldSettings
from ray_ood.errors import UserError
from ray_ood.evaluation.anonymity import shareable_labels
from ray_ood.ingest.pool import Pool, Splits
from ray_ood.ingest.splits import SPLITS, draw, join

_SHARES = np.array([70, 15, 15])
# A draw gives validation a row of every stratum, so many small ones would make it too large.
_ROWS_FOR_A_STRATUM = 10


@dataclass(frozen=True)
class Cut:
    """The splits of one search. `inner` has more for each domain that selection leaves out."""

    # None where they are the dataset's own.
    splits: Splits | None
    inner: dict[str, Splits] = field(default_factory=dict)
    # The rows that are in no split, since they share an entity or their input with a test row.
    left_out: int = 0


class Cutter:
    """Every list of rows is in the pool's `order`, on which the draws depend."""

    def __init__(self, pool: Pool, settings: FoldSettings, seed: int) -> None:
        self.pool, self.settings, self.seed = pool, settings, seed
        self.name, origin = pool.dataset.manifest.name, pool.dataset.manifest.origin
        if origin.get("time") or origin.get("time_order"):
            raise UserError(
                f"{self.name} is split by time, and folds would train on later rows to test on "
                "earlier ones. Leave out folds. If the order does not matter, prepare the table "
                "again without --time or --time-order."
            )
        # The name of each fold, and the fold that tests each row. A row in -1 is never tested.
        self.names, self.fold = self._by_environment() if settings.by else self._by_count()

    def folds(self) -> dict[str, Cut]:
        return {name: self._fold(code) for code, name in enumerate(self.names)}

    def whole(self) -> Cut:
        """For the saved model: the dataset's own splits, unless training lacks an environment."""
        pool, environment = self.pool, self.pool.labels.environment
        trained = pool.rows_of("train")
        if (
            not self.settings.by
            or environment is None
            or np.isin(environment[environment >= 0], environment[trained]).all()
        ):
            return Cut(None, self._inner(pool.rows_of("train", "validation")))
        dealt = self._draw(pool.order, _SHARES, "train, validation and test rows")
        splits = {name: pool.order[dealt == code] for code, name in enumerate(SPLITS)}
        return Cut(splits, self._inner(pool.order[dealt < 2]))

    def _by_count(self) -> tuple[list[str], np.ndarray]:
        count, order = self.settings.count or 0, self.pool.order
        fold = np.empty(len(order), int)
        fold[order] = self._draw(order, np.ones(count), f"{count} folds")
        return [str(number + 1) for number in range(count)], fold

    def _by_environment(self) -> tuple[list[str], np.ndarray]:
        codes, count = self.pool.labels.environment, self.settings.count
        present = np.unique(codes[codes >= 0]) if codes is not None else np.zeros(0, int)
        if codes is None or len(present) < 2:
            raise UserError(
                f"folds.by=environment needs two environments or more, and {self.name} has "
                f"{len(present)}. Prepare it with --environment COLUMN, or from folders named "
                "DOMAIN/CLASS. To cross-validate without them, use folds.count=5."
            )
        if count and count > len(present):
            raise UserError(
                f"{self.name} has {len(present)} environments, too few for {count} folds. "
                "Leave out folds.count."
            )
        if (count or len(present)) < 3 and self.settings.leaves_one_out:
            raise UserError(
                "leave_one_domain_out needs three folds or more: one to test on, one to validate "
                "on and one to train on. Leave out folds.select."
            )
        if not count and len(present) > MOST_FOLDS:
            raise UserError(
                f"{self.name} has {len(present):,} environments, and each fold is a whole search. "
                "Add folds.count=5, which deals whole environments into 5 folds."
            )
        homes = np.full(len(self.pool.labels.environments) + 1, -1)
        if not count:
            homes[present] = np.arange(len(present))
            names = shareable_labels(self.pool.dataset)["train"].environments
            return [names[code] for code in present], homes[codes]
        sizes, filled = np.bincount(codes[codes >= 0]), np.zeros(count, int)
        for code in sorted(present, key=lambda code: -sizes[code]):
            homes[code] = filled.argmin()
            filled[homes[code]] += sizes[code]
        return [str(number + 1) for number in range(count)], homes[codes]

    def _fold(self, code: int) -> Cut:
        test, rest = self._held_out(self.pool.order, code)
        share = self.settings.validation
        what = f"the validation rows of the fold {self.names[code]}"
        dealt = self._draw(rest, np.array([1 - share, share]), what)
        splits = {"train": rest[dealt == 0], "validation": rest[dealt == 1], "test": test}
        return Cut(splits, self._inner(rest), len(self.pool) - len(test) - len(rest))

    def _inner(self, rows: np.ndarray) -> dict[str, Splits]:
        inner: dict[str, Splits] = {}
        for code in np.setdiff1d(self.fold[rows], [-1]) if self.settings.leaves_one_out else ():
            validation, train = self._held_out(rows, code)
            inner[self.names[code]] = {"train": train, "validation": validation}
        return inner

    def _held_out(self, rows: np.ndarray, code: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows of one fold, and the others that share no entity and no input with them."""
        entity, copies = self.pool.entity, self.pool.copies
        held, rest = rows[self.fold[rows] == code], rows[self.fold[rows] != code]
        if not len(rest := rest[~np.isin(entity[rest], entity[held])]):
            raise UserError(
                f"No row is left to train on without {self.names[code]}, since every other row "
                "shares its entity with a row there. If the model will meet the same entities "
                f"again, prepare {self.name} with --drop for their column."
            )
        # Where most rows are equal to a held-out one, the inputs are few, and these are no copies.
        copied = np.isin(copies[rest], copies[held])
        return held, rest[~copied] if copied.mean() <= 0.5 else rest

    def _draw(self, rows: np.ndarray, shares: np.ndarray, what: str) -> np.ndarray:
        """Deal out `rows` within each group, keeping entities whole and copies together."""
        entity, labels = self.pool.entity[rows], self.pool.labels.take(rows)
        strata = _renumbered(labels.label + len(labels.classes) * (labels.group + 1))
        if self.settings.by and labels.environment is not None:
            finer = _renumbered(strata + (strata.max() + 1) * (labels.environment + 1))
            strata = finer if finer.max() < len(rows) / _ROWS_FOR_A_STRATUM else strata
        together = join(entity, self.pool.copies[rows])
        # A few common inputs can chain most rows together.
        is_chained = np.bincount(together).max() > max(len(rows) / 10, np.bincount(entity).max())
        units = _renumbered(entity if is_chained else together)
        for within in (strata, 0 * strata):
            dealt = draw(units, within, shares, self.seed)
            if len(np.unique(dealt)) == len(shares):
                return dealt
        raise UserError(
            f"{units.max() + 1} rows or entities of {self.name} are too few to draw {what} from. "
            "Add more data."
        )


def _renumbered(codes: np.ndarray) -> np.ndarray:
    """Numbered in the order of their first rows, so that rows which are not here do not count."""
    _, first, places = np.unique(codes, return_index=True, return_inverse=True)
    ranks: np.ndarray = np.argsort(np.argsort(first))[places]
    return ranks
