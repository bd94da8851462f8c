"""Gives each image of a folder a row: what its path says, and what a table says about it."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from ray_ood.errors import StorageError, UserError
from ray_ood.ingest.image_tables import Joined, NamesNoImages, join, metadata_files
from ray_ood.ingest.layouts import Layout, Place, label_in_name, listed
from ray_ood.ingest.options import FolderOptions, derived_groups, spelt_as
from ray_ood.io.storage import Folder
from ray_ood.tables import Cells, Table, open_table
from ray_ood.tables.cells import Origin
from ray_ood.tables.derived import check_variation, possible_columns, with_derived

HOW_TO_LABEL = (
    "Lay the images out as FOLDER/CLASS/x.jpg or FOLDER/train/CLASS/x.jpg, or name a table of "
    "their labels with --table and its column with --label."
)
# In a metadata file, the first three are the label even beside class folders.
_LABELS = ("label", "labels", "class", "y", "target", "category")


@dataclass(frozen=True)
class FolderRows:
    """`cells` has a row for each file, and `options` spells its columns as `cells` does."""

    cells: Cells
    label: str
    options: FolderOptions
    # The split that each file's folder names. It is None for a file outside those folders.
    splits: list[str | None]
    # The table's columns, except the one that names the images.
    columns: list[str]
    # The table's name, and the files for which it has no row.
    table: str | None
    absent: np.ndarray


def read_rows(
    root: Folder, everything: list[str], files: list[str], options: FolderOptions, notes: list[str]
) -> FolderRows:
    """`files` are the images among `everything` in the folder."""
    layout = Layout.of(files, options.layout)
    if "train" not in layout.splits:
        raise UserError(
            f"{root} has no training images, only {listed(set(filter(None, layout.splits)))}. "
            "Add a folder named train, or say what the folders are with --layout, such as "
            "--layout any/class."
        )
    if options.label and {"class", "name"} & set(layout.levels):
        raise UserError("Take the classes either from --layout or from --label.")
    joined, label = _read_tables(root, everything, layout, options, notes)
    places = layout.places(has_labels=label is not None)
    cells = joined.cells
    columns = [name for name in cells.data.column_names if name not in joined.naming]
    in_paths = [place.label for place in places]
    if label and not options.label and _same_classes(in_paths, cells.text(label).to_pylist()):
        label = None  # The folders' names say more than a table's 0 and 1.
    table = cells.origins[1].name if joined.naming else None
    if label is None and not _has_classes(places):
        label = _only_label(root, layout, table, joined, options)
    added: dict[str, list[str | None]] = {}
    if label is None:
        label = _free_name("class", cells.data.column_names)
        added[label] = in_paths
    else:
        others = " and the other tables" * (options.table is None and len(cells.origins) > 2)
        notes.append(f"The classes are the column {label} of {table}{others}.")
    if any(environments := [place.environment for place in places]):
        environment = _free_name("environment", cells.data.column_names)
        added[environment] = environments
        if not options.environment:
            options = options.model_copy(update={"environment": environment})
            notes.append(
                f"The folders {listed(set(filter(None, environments)))} are environments. To test "
                f"on one of them, pass --holdout {shlex.quote(environment + '=NAME')}."
            )
    arrays = [*cells.data.columns, *(pa.array(v, pa.large_string()) for v in added.values())]
    fields = [*cells.data.schema, *(pa.field(name, pa.large_string()) for name in added)]
    cells = replace(cells, data=pa.table(arrays, schema=pa.schema(fields)))
    options = _keep_folders_apart(added, _spelt(cells, table, options))
    derived = derived_groups(_header(cells), options)
    cells = with_derived(cells, derived, options.unknown)
    check_variation(cells, derived)
    return FolderRows(cells, label, options, layout.splits, columns, table, joined.absent)


def _free_name(name: str, columns: Sequence[str]) -> str:
    return f"{name} folder" if name in map(str.casefold, columns) else name


def _has_classes(places: Sequence[Place]) -> bool:
    return len({place.label for place in places if place.split == "train"} - {None}) > 1


def _same_classes(in_paths: Sequence[str | None], in_table: Sequence[str | None]) -> bool:
    pairs = {pair for pair in zip(in_paths, in_table, strict=True) if pair[1] is not None}
    folders, values = {pair[0] for pair in pairs}, {pair[1] for pair in pairs}
    return None not in folders and len(pairs) == len(folders) == len(values) > 1


def _read_tables(
    root: Folder, everything: list[str], layout: Layout, options: FolderOptions, notes: list[str]
) -> tuple[Joined, str | None]:
    """The table's rows in the order of the files, and its label column if that is to be used."""
    home = Origin(str(root), "image")
    nothing = join(layout.files, home, {}, None)
    given = options.table is not None
    sources = {"": options.table} if given else {
        folder: (root / name).uri for folder, name in metadata_files(everything).items()
    }  # fmt: skip
    if not sources:
        if options.label:
            raise UserError(f"{options.label} must be a column of a table. Name that with --table.")
        return nothing, None
    asked = bool(given or options.label or options.image or options.named)
    expect = [*possible_columns(options.named), *filter(None, [options.label, options.image])]
    is_optional = not asked and _has_classes(layout.places(has_labels=True))
    try:
        tables = {folder: _open(source, expect, options) for folder, source in sources.items()}
    except UserError as error:
        if isinstance(error, StorageError) or not is_optional:
            raise
        notes.append(f"Ignored the metadata. {error}")
        return nothing, None
    label = None
    if options.label:
        holders = [table for table in tables.values() if table.get(options.label)]
        label = (holders or [*tables.values()])[0].find(options.label)
    elif not given and not {"class", "name"} & set(layout.levels):
        found = (table.get(name) for name in _LABELS[:3] for table in tables.values())
        label = next(filter(None, found), None)
    try:
        joined = join(layout.files, home, tables, options.image)
    except UserError as error:
        matters = label or any(table.get("split") for table in tables.values())
        if isinstance(error, StorageError) or not is_optional:
            raise
        if matters and not isinstance(error, NamesNoImages):
            raise
        notes.append(f"Ignored the metadata. {error}")
        return nothing, None
    notes += [*(note for table in tables.values() for note in table.notes), *joined.notes]
    return joined, label and _header(joined.cells).find(label)


def _open(source: object, expect: list[str], options: FolderOptions) -> Table:
    return open_table(
        source, expect=expect, columns=options.columns, sheet=options.sheet, decimal=options.decimal
    )


def _header(cells: Cells) -> Table:
    """Finds the columns of `cells` by any of their spellings."""
    return open_table(cells.data.slice(0, 1))


def _only_label(
    root: Folder, layout: Layout, table: str | None, joined: Joined, options: FolderOptions
) -> str:
    """Where the paths give no classes, a table's column must, or else the user."""
    if table:
        header = _header(joined.cells)
        named = [*possible_columns(options.named), *options.drop, *joined.naming, "split"]
        taken = {header.get(name) for name in named}
        free = [column for column in header.columns if column not in taken]
        usual = [column for name in _LABELS if (column := header.get(name)) in free]
        if len(found := usual or free) == 1:
            return str(found[0])
        raise UserError(
            f"Say which column to predict with --label. {table} has: "
            f"{', '.join(header.columns[:30])}."
        )
    train = [f for f, split in zip(layout.files, layout.splits, strict=True) if split == "train"]
    starts = Counter(filter(None, map(label_in_name, train)))
    advice = HOW_TO_LABEL
    if "name" not in layout.levels and 1 < len(starts) <= starts.total() / 2:
        advice = (
            f"The files' names begin with {listed(starts)}. If those are the classes, pass "
            "--layout name. Otherwise, name a table of the labels with --table and --label."
        )
    elif not layout.levels and layout.gives_splits and any(layout.folders):
        advice += " If a folder named like a split is a class, pass --layout class."
    raise UserError(f"Found fewer than two classes among the training images of {root}. {advice}")


def _spelt(cells: Cells, table: str | None, options: FolderOptions) -> FolderOptions:
    header = _header(cells)
    if table:
        header.name = table
    elif unknown := [
        name for name in options.named if not any(map(header.get, possible_columns([name])))
    ]:
        raise UserError(
            f"{unknown[0]} must be a column of a table. Name that with --table. The folders give "
            f"only: {', '.join(header.columns)}."
        )
    return spelt_as(header, options.model_copy(update={"image": None}))


def _keep_folders_apart(
    added: dict[str, list[str | None]], options: FolderOptions
) -> FolderOptions:
    """A person made each folder, so `071` and `0071` are two, and `NA` is no gap."""
    exact = list(options.exact)
    for column, values in added.items():
        if column in (*exact, *options.ignore_case):
            continue
        first: dict[str, str] = {}
        for name in sorted(set(filter(None, values))):
            if (other := first.setdefault(name.casefold(), name)) != name:
                flag = shlex.quote(column)
                raise UserError(
                    f"The names {other} and {name} differ only in case. Pass --exact {flag} to "
                    f"keep them apart, or --ignore-case {flag} to join them."
                )
        exact.append(column)
    return options.model_copy(update={"exact": exact})
