"""`prepare images`: a folder of images, labelled by their paths or by a table."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa

from ray_ood.data.image_files import (
    ImageColumn,
    cause,
    is_hidden,
    list_files,
    may_be_image,
    read_file,
)
from ray_ood.data.images import BadImage, UnsupportedImage
from ray_ood.errors import UserError
from ray_ood.ingest.entities import find_entity
from ray_ood.ingest.findings import Prepared
from ray_ood.ingest.folder_rows import HOW_TO_LABEL, FolderRows, read_rows
from ray_ood.ingest.given import split_column
from ray_ood.ingest.image_tables import metadata_files
from ray_ood.ingest.images import (
    Scan,
    encode_images,
    image_contents,
    image_inputs,
    in_threads,
    scan,
)
from ray_ood.ingest.options import FolderOptions
from ray_ood.ingest.splits import Splits
from ray_ood.ingest.targets import Targets, check_label, make_source, read_targets
from ray_ood.io.storage import Folder, Location
from ray_ood.tables import Cells, unlabelled


def prepare_folders(source: Location, options: FolderOptions) -> Prepared:
    root = Folder.at(source)
    image_inputs(options)  # Refuses a wrong size before any image is read.
    if not root.names():
        raise UserError(f"{root} is empty or does not exist. {HOW_TO_LABEL}")
    everything = list_files(root)
    metadata = set(metadata_files(everything).values())
    skipped = {f: reason for f in everything if f not in metadata and (reason := _unusable(f))}
    files = [file for file in everything if file not in skipped and file not in metadata]
    if not files:
        raise _no_images(root, skipped)
    remarks: list[str] = []
    # The layout and the table come before the images, since a mistake in them is soon found.
    found = read_rows(root, everything, files, options, remarks)
    options, labelled = found.options, _labelled(found, files, skipped, remarks)
    scans = _scan(root, [files[row] for row in labelled], options, skipped)
    if not scans:
        raise _no_images(root, skipped)
    remarks += _counted(skipped)
    rows = np.array([row for row in labelled if files[row] in scans])
    files, cells = [files[row] for row in rows], found.cells.take(rows)
    if found.table and (absent := found.absent[rows]).any():
        example = files[int(np.argmax(absent))]
        remarks.append(
            f"{found.table} has no row for {absent.sum():,} image(s), such as {example}."
        )
    in_paths = [found.splits[row] or "" for row in rows]
    contents = image_contents([*scans.values()])
    targets, options = _read_targets(found, cells, in_paths, contents, remarks)
    # As a struct, the paths are read as they are, and not trimmed as a table's text is.
    paths = pa.table({"image": [{"bytes": None, "path": file} for file in files]})
    column = ImageColumn(replace(cells, data=paths), "image", root.uri)
    warnings: list[str] = []
    inputs, steps, written = encode_images(
        column,
        [*scans.values()],
        lambda part: [files[row] for row in part],
        targets,
        options,
        remarks,
        warnings,
    )
    made = make_source(PurePosixPath(root.uri).name, inputs, steps, targets, options, written)
    prepared = Prepared(made, remarks=remarks, warnings=warnings)
    if root.is_local:  # A link may lead to a folder that is more private than the root.
        folders = {(root / file).uri.rpartition("/")[0] for file in files}
        prepared.read += sorted(f for f in folders if os.path.realpath(f) != f)
    prepared.describe(cells, options.attribute, targets)
    return prepared


def _unusable(file: str) -> str | None:
    if is_hidden(file) or not may_be_image(file):
        return "not an image"
    try:
        file.encode()
    except UnicodeEncodeError:
        return "its name is not UTF-8"
    return None


def _counted(skipped: dict[str, str]) -> list[str]:
    examples = {reason: name for name, reason in reversed(skipped.items())}
    return [
        f"Skipped {count:,} file(s), such as {examples[reason]!r}: {reason}."
        for reason, count in Counter(skipped.values()).items()
    ]


def _no_images(root: Folder, skipped: dict[str, str]) -> UserError:
    return UserError(
        " ".join([f"{root} holds no images with a label.", *_counted(skipped), HOW_TO_LABEL])
    )


def _labelled(
    found: FolderRows, files: list[str], skipped: dict[str, str], remarks: list[str]
) -> list[int]:
    """The rows that have a split and a label. A split with no labels at all is named."""
    blank = unlabelled(found.cells, found.label, found.options.coding)
    # Hugging Face hides a split's labels by writing -1 for each.
    hides = np.array([value == "-1" for value in found.cells.text(found.label).to_pylist()])
    if hides[[split == "train" for split in found.splits]].any():
        hides[:] = False
    with_labels = {s for s, none in zip(found.splits, blank | hides, strict=True) if not none}
    no_label = (
        f"it has no {found.label}"
        if found.label in found.columns
        else "it is not in a class folder"
    )
    weight = found.options.weight
    counts = found.cells.parse_numbers(weight).values != 0 if weight else np.ones(len(files), bool)
    rows: list[int] = []
    hidden: dict[str, list[str]] = {}
    for row, (file, split) in enumerate(zip(files, found.splits, strict=True)):
        if split is None:
            skipped[file] = "it is not in a split's folder"
        elif split != "train" and split not in with_labels:
            hidden.setdefault(split, []).append(file)
        elif blank[row]:
            skipped[file] = no_label
        elif not counts[row]:
            skipped[file] = f"its {weight} is 0"
        else:
            rows.append(row)
    for split, names in hidden.items():
        remarks.append(
            f"Left out the {split} folder, since its {len(names):,} image(s), such as "
            f"{names[0]!r}, have no labels. `ray-ood predict` can score them. If that folder is a "
            "class, pass --layout class."
        )
    return rows


def _scan(
    root: Folder, files: list[str], options: FolderOptions, skipped: dict[str, str]
) -> dict[str, Scan]:
    """A damaged file is skipped. An error of the disk or the store stops the command."""

    def check(file: str) -> Scan | str:
        try:
            return scan(read_file(root / file), options.first_frame)
        except UnsupportedImage as error:
            raise UserError(f"Cannot read {root / file}: {error}.") from error
        except (BadImage, FileNotFoundError) as error:
            return cause(error, file)

    results = dict(zip(files, in_threads(check, files), strict=True))
    skipped |= {file: result for file, result in results.items() if isinstance(result, str)}
    return {file: result for file, result in results.items() if isinstance(result, Scan)}


def _read_targets(
    found: FolderRows, cells: Cells, in_paths: list[str], contents: np.ndarray, remarks: list[str]
) -> tuple[Targets, FolderOptions]:
    """A table's column of splits, and one of entities, are found as in `prepare table`."""
    options, label = found.options, found.label
    if label in found.columns:
        check_label(cells, label, vouched=label in options.category)
    taken = {label, options.split, options.entity, *options.drop, *options.keep}
    free = [column for column in found.columns if column not in taken]
    column = None if options.split or options.draw_splits else split_column(cells, free)
    if options.split:
        splits = Splits.from_column(cells, options.split)
    elif column:
        splits = Splits.from_column(cells, column, in_paths)
        splits.how[0] += ", and from the images' paths" * (set(in_paths) != {"train"})
    else:
        splits = Splits.from_paths(in_paths, "taken from the images' paths")
    targets = read_targets(cells, label, options, splits, contents)
    free = [] if options.entity else [c for c in free if c not in (column, *options.named)]
    if entity := find_entity(cells, free, targets, remarks):
        options = options.model_copy(update={"entity": entity})
        targets = read_targets(cells, label, options, splits, contents)
    if options.table is not None and not (column or options.named or label in found.columns):
        listed = ", ".join(found.columns[:30])
        raise UserError(
            f"Say what to take from {found.table} with --attribute or --label: {listed}."
        )
    return targets, options
