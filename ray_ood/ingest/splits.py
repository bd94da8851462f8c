"""Puts each row in a split: the user's where there is one, else a seeded draw."""

import copy
from collections.abc import Collection, Sequence

import numpy as np

from ray_ood.errors import UserError, unknown
from ray_ood.ingest.options import Options
from ray_ood.ingest.split_names import (
    choose_main_splits,
    is_in_distribution,
    is_plain_further_test,
    split_marked_by,
    split_named,
)
from ray_ood.tables import Cells, Vocabulary, affirms, label_key
from ray_ood.tables.names import distinct

TRAIN, VALIDATION, TEST = range(3)
LEFT_OUT = -1
SPLITS = ("train", "validation", "test")
# WILDS numbers up to five splits. What 3 and 4 mean differs between its datasets.
NUMBERED = dict(zip("01234", [*SPLITS, "split_3", "split_4"], strict=True))


class Splits:
    """`codes` has each row's place in `names`, or `LEFT_OUT`.

    `how` says how the rows came to be there. `notes` and `warnings` are stored with the dataset.
    """

    def __init__(
        self,
        given: Sequence[str],
        places: np.ndarray,
        how: str | None,
        further: Collection[str] = (),
        by_time: bool = False,
    ) -> None:
        """Row `i` is in the split `given[places[i]]`. Those in `further` keep their names."""
        present = {given[place] for place in np.unique(places)}
        main = choose_main_splits(present, further)
        self.names = [*SPLITS, *sorted(present - {*SPLITS, *main})]
        codes = [self.names.index(main.get(n, n)) if n in present else LEFT_OUT for n in given]
        self.codes = np.array(codes)[places]
        self.how, self.by_time = [how] if how else [], by_time
        self.notes = [f"The {role} split is the one given as {n}." for n, role in main.items()]
        self.warnings: list[str] = []
        # The training rows, before any split is drawn from them.
        self.pool = np.flatnonzero(self.codes == TRAIN)

    @classmethod
    def undrawn(cls, rows: int) -> "Splits":
        return cls(["train"], np.zeros(rows, int), None)

    @classmethod
    def from_paths(cls, names: Sequence[str], how: str) -> "Splits":
        """`names` has the split that each row's path gives it."""
        given, places = np.unique(names, return_inverse=True)
        return cls(given.tolist(), places, how if len(given) > 1 else None)

    @classmethod
    def from_column(cls, cells: Cells, column: str, by_path: Sequence[str] = ()) -> "Splits":
        """A row that its path holds out, as `by_path` says, is never a training row."""
        values, places = distinct(cells.text(column))
        names = [*(split_of_value(column, value) or "" for value in values), ""]
        further = [name for name in names if is_plain_further_test(name)]
        places = np.where(places < 0, len(values), places)
        if set(by_path) - {"train"}:
            others, own = np.unique(by_path, return_inverse=True)
            silent = np.array([name in ("", "train") for name in names])[places]
            is_placed = (others != "train")[own] | (places == len(values))
            places = np.where(silent & is_placed, len(names) + own, places)
            names += others.tolist()
        if (wrong := np.array([not name for name in names])[places]).any():
            fix = (
                "A split is train, validation, test or test_NAME, or else 0, 1 or 2. Fix the cell, "
                "or pass --draw-splits to have the splits drawn."
            )
            raise cells.refusal(column, wrong, fix)
        numbers = [f"{v} is {NUMBERED[v]}" for v in sorted(map(label_key, values)) if v in NUMBERED]
        how = f"taken from the column {column}"
        how += f", where {', '.join(numbers)}" if numbers and not split_marked_by(column) else ""
        return cls(names, places, how, further)

    def completed(
        self,
        cells: Cells,
        options: Options,
        entity: np.ndarray,
        strata: np.ndarray,
        contents: np.ndarray | None = None,
    ) -> "Splits":
        """These splits with what `options` hold out, and a draw of any that is still missing.

        Rows with one code in `entity` stay together, and no code in `contents` is both trained on
        and held out. `options` spells columns as `cells` does.
        """
        done = copy.deepcopy(self)
        if options.entity:
            fix = "Fix the splits, or pass --draw-splits to have them drawn."
            done.refuse_divided(cells, options.entity, entity, fix)
        if options.entity and self.by_time:
            done._leave_out_returning(options.entity, entity)
        if options.holdout:
            done._hold_out(cells, options, entity)
        done.pool = np.flatnonzero(done.codes == TRAIN)
        if not len(done.pool):
            raise UserError(f"No row is left for training: the splits were {'; '.join(done.how)}.")
        if contents is not None and len(np.unique(contents)) == len(contents):
            contents = None
        excused = done._draw_missing(options, entity, strata, contents)
        if contents is not None:
            done._leave_out_copies(cells, contents, excused)
        return done

    def divided(self, entity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which rows are in another split than their entity's first row, and that first row."""
        shared = [code for code, name in enumerate(self.names) if is_in_distribution(name)]
        rows = np.flatnonzero(~np.isin(self.codes, [LEFT_OUT, *shared]))
        first = np.arange(len(entity))
        _, starts, owner = np.unique(entity[rows], return_index=True, return_inverse=True)
        first[rows] = rows[starts][owner]
        return self.codes != self.codes[first], first

    def refuse_divided(self, cells: Cells, column: str, entity: np.ndarray, fix: str) -> None:
        divided, first = self.divided(entity)
        if divided.any() and not self.by_time:
            other = cells.where(first[np.argmax(divided)])
            raise cells.refusal(column, divided, f"It is in another split at {other}. {fix}")

    def _leave_out_returning(self, column: str, entity: np.ndarray) -> None:
        """An entity stays in the earliest split that it has rows in."""
        earliest = np.full(entity.max() + 1, TEST)
        np.minimum.at(earliest, entity, self.codes)
        returning = self.codes > earliest[entity]
        self.codes[returning] = LEFT_OUT
        fix = f"If the model will meet them again, pass --drop '{column}' in place of --entity."
        if not np.isin([VALIDATION, TEST], self.codes).all():
            raise UserError(f"Every {column} of validation or test has earlier rows too. {fix}")
        if returning.any():
            self.warnings.append(
                f"Left out {returning.sum():,} validation and test rows, since their {column} is "
                f"in an earlier split. {fix}"
            )

    def _hold_out(self, cells: Cells, options: Options, entity: np.ndarray) -> None:
        held = np.zeros(len(cells), bool)
        for column, value in options.held_out:
            values = Vocabulary.of(cells.text(column), matching=options.coding.matching(column))
            if (code := values.code(value)) < 0:
                raise unknown(f"value of {column}", value, values.names)
            held |= values.codes(cells.text(column)) == code
        whole = np.isin(entity, entity[held])
        name = "test_holdout" if (self.codes[~whole] == TEST).any() else "test"
        self.names += [name] * (name not in self.names)
        self.codes[whole] = self.names.index(name)
        how = f"{name} is {', '.join(options.holdout)}"
        if joined := int(whole.sum() - held.sum()):
            how += f", with the {joined:,} other row(s) of each {options.entity} found there"
        self.how.append(how)

    def _draw_missing(
        self, options: Options, entity: np.ndarray, strata: np.ndarray, contents: np.ndarray | None
    ) -> list[int]:
        """Returns the drawn splits that hold copies, since the distinct inputs are too few."""
        missing = [code for code in (VALIDATION, TEST) if not (self.codes == code).any()]
        if not missing:
            return []
        pool = self.pool
        shares = np.array([options.shares[code] * (code in (TRAIN, *missing)) for code in range(3)])
        drawn = " and ".join(SPLITS[code] for code in missing)
        whole = [f"each {options.entity} whole"] if options.entity else []
        choices = [(entity[pool], whole)]
        if contents is not None:
            together = join(entity[pool], contents[pool])
            # A few common texts can chain most entities together. The copies then leave instead.
            if not options.entity or np.bincount(together).max() <= len(pool) / 10:
                choices.insert(0, (together, [*whole, "equal inputs together"]))
        for attempt, (units, kept) in enumerate(choices):
            self.codes[pool] = draw(units, strata[pool], shares, options.seed)
            if np.isin(missing, self.codes[pool]).all():
                keeping = f", keeping {' and '.join(kept)}" if kept else ""
                self.how.append(
                    f"{drawn} drawn within each group with seed {options.seed}{keeping}"
                )
                if attempt and contents is not None:
                    self.warnings.append(
                        f"There are only {len(np.unique(contents[pool])):,} distinct inputs, so "
                        f"the {drawn} rows are copies of training rows. Scores on them show what "
                        "the model remembers, and not how it does on new inputs."
                    )
                return missing if attempt else []
        count = len(np.unique(entity[pool]))
        what = f"values of {options.entity}" if options.entity else "rows"
        raise UserError(f"{count} {what} are too few to draw {drawn} rows from. Add more data.")

    def _leave_out_copies(self, cells: Cells, contents: np.ndarray, excused: list[int]) -> None:
        """Validation loses its copies of training rows, and other splits their copies of either."""
        before = self.codes.copy()
        for code, name in enumerate(self.names):
            if code == TRAIN or code in excused:
                continue
            seen = (before == TRAIN) | ((before == VALIDATION) & (code != VALIDATION))
            rows = before == code
            if not (copies := rows & np.isin(contents, contents[seen])).any():
                continue
            what = "a training row" if code == VALIDATION else "a training or validation row"
            if copies.sum() == rows.sum():
                first = int(np.argmax(copies))
                original = int(np.argmax(seen & (contents == contents[first])))
                raise UserError(
                    f"Each of the {rows.sum():,} {name} rows is a copy of {what}: "
                    f"{cells.where(first)} has the same input as {cells.where(original)}. Give "
                    f"{name} rows of its own, or pass --draw-splits to have the splits drawn."
                )
            self.codes[copies] = LEFT_OUT
            self.warnings.append(
                f"Left out {copies.sum():,} of the {rows.sum():,} {name} rows, since each is a "
                f"copy of {what}."
            )


def split_of_value(column: str, value: str) -> str | None:
    """The split that a cell names: by a word, by a number, or by a yes or no under `is_train`."""
    if (marked := split_marked_by(column)) and (answer := affirms(value)) is not None:
        return marked if answer else "test" if marked == "train" else "train"
    return split_named(value) or NUMBERED.get(label_key(value))


def join(entity: np.ndarray, contents: np.ndarray) -> np.ndarray:
    """One code for all rows that are linked by sharing an entity or an input."""
    from scipy.sparse import coo_array, csgraph  # Few tables need it, and it is slow to import.

    left, right = (np.unique(codes, return_inverse=True)[1] for codes in (entity, contents))
    start = left.max() + 1
    size = start + right.max() + 1
    links = coo_array((np.ones(len(left), bool), (left, start + right)), shape=(size, size))
    joined: np.ndarray = csgraph.connected_components(links, directed=False)[1][left]
    return joined


def draw(entity: np.ndarray, strata: np.ndarray, shares: np.ndarray, seed: int) -> np.ndarray:
    """Deal whole entities out within each stratum, so that the splits' rows keep to `shares`.

    An entity belongs to the rarest stratum among its rows. A stratum with enough entities gives
    every split at least one.
    """
    _, owner, sizes = np.unique(entity, return_inverse=True, return_counts=True)
    rarity = np.argsort(np.argsort(np.bincount(strata), kind="stable"))[strata]
    home = np.full(len(sizes), rarity.max())
    np.minimum.at(home, owner, rarity)
    order = np.random.default_rng(seed).permutation(len(sizes))
    order = order[np.argsort(home[order], kind="stable")]
    open_splits = np.flatnonzero(shares)
    edges = np.cumsum(shares[open_splits])[:-1] / shares.sum()
    dealt = np.zeros(len(sizes), int)
    for members in np.split(order, np.flatnonzero(np.diff(home[order])) + 1):
        middles = (np.cumsum(sizes[members]) - sizes[members] / 2) / sizes[members].sum()
        counts = np.bincount(np.searchsorted(edges, middles), minlength=len(open_splits))
        for empty in np.flatnonzero(counts == 0):
            if counts.max() > 1 or empty == TRAIN:
                counts[counts.argmax()] -= 1
                counts[empty] += 1
        dealt[members] = np.repeat(open_splits, counts)
    result: np.ndarray = dealt[owner]
    return result
