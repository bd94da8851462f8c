"""`prepare` and `embed`."""

import contextlib
import os
from dataclasses import replace
from typing import Any, Unpack

from ray_ood.config.files import Overrides, one_line, parse_overrides
from ray_ood.config.sections import EmbedSettings, ResourceSettings
from ray_ood.data.dataset import Dataset, read_manifest
from ray_ood.data.manifest import MANIFEST
from ray_ood.data.pins import without_paths
from ray_ood.data.preparation import keep_preparation, preparation
from ray_ood.data.preprocessing import Preprocessing
from ray_ood.data.writer import check_target, write_dataset
from ray_ood.datasets import BENCHMARKS, read_benchmark
from ray_ood.errors import UserError, unknown
from ray_ood.ingest.findings import Prepared
from ray_ood.ingest.folders import prepare_folders
from ray_ood.ingest.options import FolderOptions, PrepareOptions, TableOptions, flag
from ray_ood.ingest.table import prepare_table
from ray_ood.io.checksums import DamagedFile
from ray_ood.io.storage import Folder, Location
from ray_ood.reporting.terminal.tables import print_groups, print_prepared, say
from ray_ood.tables import TableSource

_OWN_DATA = ("table", "images")


def prepare(
    name: str,
    *,
    out: Location | None = None,
    source: TableSource = None,
    settings: Overrides | None = None,
    **options: Unpack[PrepareOptions],
) -> str:
    """Turn a table, a folder of images or a benchmark into a dataset, and print its groups.

    Parameters
    ----------
    name : str
        "table" or "images" for your own data, or the name of a benchmark from `ray_ood.list()`.
    out : path, optional
        The folder to write. The default is `data/NAME`.
    source : path, DataFrame, Arrow table or Ray Dataset, optional
        For "table", the rows: a path may be a file or a folder of parts. For "images", a folder
        with one subfolder for each class. For a benchmark, its archive or folder; without one,
        the benchmark is downloaded.
    settings : dict or list of "key=value", optional
        Changes to a benchmark's recipe, such as `{"correlation": 0.9}` for "toy".
    **options
        For your own data, the flags of `ray-ood prepare`, listed below. Where a flag may be
        repeated, its keyword also takes a list.

    Returns
    -------
    str
        The dataset's folder, which `tune` and `train` take.

    Other Parameters
    ----------------
    label : str
        The column to predict.
    attribute : str or list of str
        The columns that define the groups. A group is one class with one value of the attribute.
        "age:25,45,65" bins a number, "review~sent from my" is whether a text holds that phrase,
        and "income:missing" is whether the cell is empty.
    attribute_as_input : bool
        Let the model read the attribute columns.
    environment : str
        The column that says where each row was collected, for methods such as IRM.
    entity : str
        Rows with the same value in this column, such as a patient's id, stay in one split.
    weight : str
        The column that says how much each row counts, in training and in every metric.
    split : str
        The column that gives each row's split.
    validation, test : path or table
        The rows of that split, if they are in a separate table.
    time : str
        A column of dates or numbers. The latest rows become validation and test, and periods
        become the environments.
    time_order : bool
        As `time`, for rows that are in order of time.
    holdout : str
        "COLUMN=VALUE": test on these rows, and never train on them.
    draw_splits : bool
        Ignore the splits that file names or a column give, and draw all three at random.
    shares, seed
        The sizes of the splits that are drawn, by default (70, 15, 15), and their seed.
    text, image : str
        The column of texts or of images. The model then reads no other column.
    image_root : path
        The folder that image paths are relative to. The default is the table's folder.
    drop : str or list of str
        Columns to leave out. "review~sent from my" cuts only that phrase out, in `predict` too.
    keep : str or list of str
        Columns to use as inputs even though they look like an id, an entity or the label.
    category, number, date : str or list of str
        Columns to read as that type.
    unknown : value or list of values
        Values that mean "unknown" in the label, the attributes and the environment.
    exact : str or list of str
        Columns whose values are taken exactly as written, so that no two spellings are merged.
    ignore_case : str or list of str
        Columns in which values that differ only in letter case are merged.
    columns : list of str
        The column names, for a file that has no header.
    sheet : str
        The sheet to read from a workbook.
    decimal, dates : str
        "point" or "comma", and "day-first" or "month-first", for a file that is ambiguous.
    table : path or table
        For "images", a table with a row for each image. The default is their `metadata.csv`.
    layout : str
        For "images", what each level of folders means, such as "environment/class".
    size, resize : int
        The side of the square image that the model reads, by default 224, and a larger side to
        resize to before cropping the centre.
    fit : {"stretch", "crop", "pad"}
        How an image is made square.
    augment : bool
        Crop and mirror images at random during fine-tuning.
    first_frame : bool
        Read the first frame of an animation or a multi-page TIFF, which is otherwise refused.

    Examples
    --------
    >>> import ray_ood
    >>> from sklearn.datasets import load_iris
    >>> iris = load_iris(as_frame=True).frame
    >>> ray_ood.prepare("table", source=iris, label="target", out="data/iris")
    '...iris'
    >>> ray_ood.prepare("toy", settings={"correlation": 0.9})
    '...toy'
    """
    if name in _OWN_DATA:
        given = {k: v for k, v in (parse_overrides(settings) | options).items() if v is not None}
        return _prepare_own(name, source, out, given)
    if name not in BENCHMARKS:
        raise unknown("benchmark", name, [*_OWN_DATA, *BENCHMARKS])
    if options:
        raise UserError(
            f"{flag(next(iter(options)))} is for `prepare table` and `prepare images`. "
            "A benchmark's recipe is changed with key=value."
        )
    path = _one_path(source, name)
    rows = read_benchmark(name, path, parse_overrides(settings))
    folder = Folder.at(out or f"data/{name}").as_private_as(*filter(None, [path]))
    dataset = write_dataset(rows, folder)
    recipe = [f"{key}={one_line(value)}" for key, value in parse_overrides(settings).items()]
    keep_preparation(folder, ["prepare", name, *recipe], {"source": path})
    print_groups(dataset)
    return dataset.folder.uri


def _one_path(source: Any, name: str) -> Any:
    if isinstance(source, list | tuple) and len(source) == 1:
        source = source[0]
    if not isinstance(source, str | os.PathLike | None):
        raise UserError(f"`prepare {name}` takes one path as its source.")
    return source


def _read(
    name: str, source: Any, given: dict[str, Any], earlier: Preprocessing | None = None
) -> Prepared:
    if name == "table":
        prepared = prepare_table(source, TableOptions.given(given, name), earlier)
    else:
        root, options = _one_path(source, name), FolderOptions.given(given, name)
        prepared = prepare_folders(root, options)
        tables = options.table if isinstance(options.table, list | tuple) else [options.table]
        prepared.read += [os.fspath(p) for p in (root, *tables) if isinstance(p, str | os.PathLike)]
    return prepared


def _first_format_steps(folder: Folder) -> Preprocessing | None:
    """The preprocessing of a table or of images that an earlier release prepared in `folder`."""
    try:
        manifest = read_manifest(folder) if folder.has(MANIFEST) else None
    except DamagedFile:
        return None
    if not manifest or manifest.inputs.kind == "text" or not (steps := manifest.preprocessing):
        return None
    return steps if steps.reading.version == 1 and steps.pixels is None else None


def _read_as_before(
    name: str, source: Any, given: dict[str, Any], steps: Preprocessing
) -> Prepared:
    """A stored dataset keeps its encoding, so the command that made it still finds it the same."""
    if steps.features:
        prepared = _read(name, source, given, steps)
    else:
        size = int(given.get("size", FolderOptions().size))
        prepared = _read(name, source, {"resize": round(size * 8 / 7)} | given)
        description = prepared.source.description
        now = description.preprocessing or steps
        update = {"preprocessing": now.model_copy(update={"pixels": None})}
        prepared.source = replace(
            prepared.source, description=description.model_copy(update=update)
        )
    prepared.remarks.append(
        "An earlier release prepared this dataset, and it keeps that release's encoding. "
        "To encode it as this release does, prepare it into a new --out."
    )
    return prepared


def _prepare_own(name: str, source: Any, out: Location | None, given: dict[str, Any]) -> str:
    if source is None:
        raise UserError(f"`prepare {name}` needs your data. Name it with --source.")
    if out is not None:
        check_target(Folder.at(out))  # Writing would refuse it too, but only after all the work.
    prepared = _read(name, source, given)
    folder = Folder.at(out or f"data/{prepared.source.description.name}")
    if earlier := _first_format_steps(folder):
        prepared = _read_as_before(name, source, given, earlier)
    folder = folder.as_private_as(*prepared.read)
    dataset = write_dataset(prepared.source, folder)
    keep_preparation(folder, ["prepare", name], {"source": source} | given)
    print_prepared(dataset, prepared.columns, prepared.remarks, prepared.warnings)
    return dataset.folder.uri


def embed(
    data: Location,
    *,
    backbone: str,
    out: Location,
    max_tokens: int | None = None,
    image_size: int | None = None,
    focus: str | None = None,
    attention_backbone: str | None = None,
    precision: str | None = None,
) -> str:
    """Run a frozen backbone over a dataset, and write its features as a new dataset.

    Each row's features are cached, so an interrupted call continues, and only new rows cost time.

    Parameters
    ----------
    data : path
        A prepared dataset of images or texts.
    backbone : str
        A pretrained model: a torchvision name such as "resnet50", a Hugging Face id, or a folder.
    out : path
        The folder to write.
    max_tokens : int, optional
        The most tokens to read of each text.
    image_size : int, optional
        The side, in pixels, at which the backbone reads an image.
    focus : {"tokens", "crop"}, optional
        Embed the foreground: the most attended quarter of the patches, or a square about them.
    attention_backbone : str, optional
        The model whose attention finds the foreground. Default: "facebook/dinov2-small".
    precision : {"auto", "float32", "bfloat16", "int8"}, optional
        The backbone's arithmetic. Default: bfloat16 where the hardware has it, else float32. On
        some CPUs, DINOv2-small takes int8 instead, unless this is "auto".

    Returns
    -------
    str
        The new dataset's folder, which `tune` and `train` take.

    Examples
    --------
    A tiny untrained network stands in for a pretrained one here, so that nothing is downloaded.

    >>> import ray_ood
    >>> from transformers import ViTConfig, ViTImageProcessor, ViTModel
    >>> config = ViTConfig(image_size=16, hidden_size=12, intermediate_size=12, num_hidden_layers=1)
    >>> ViTModel(config).save_pretrained("tiny")
    >>> files = ViTImageProcessor(size=16).save_pretrained("tiny")
    >>> data = ray_ood.prepare("digits")
    >>> ray_ood.embed(data, backbone="tiny", out="data/features")
    '...features'
    """
    # These import torch, which `prepare` does without.
    from ray_ood.backend.cluster import has_cluster
    from ray_ood.backend.executor import choose_executor
    from ray_ood.models.default_precision import takes_int8
    from ray_ood.models.embedding import Embedding

    asked = {"backbone": backbone, "max_tokens": max_tokens, "image_size": image_size}
    asked |= {"focus": focus, "attention_backbone": attention_backbone, "precision": precision}
    embedding = Embedding.of(Dataset.open(Folder.at(data)), EmbedSettings.parse(asked, ""))
    folder = Folder.at(out).as_private_as(data)
    if not precision and takes_int8(embedding, _stored_precision(folder), has_cluster()):
        embedding, asked["precision"] = replace(embedding, precision="int8"), "int8"
    dataset = embedding.write(folder, choose_executor(ResourceSettings()).embed)
    options = without_paths(asked)[0]
    keep_preparation(folder, ["embed", "PREPARED"], options, preparation(Folder.at(data)))
    views = [f"{name} ({shape[0]})" for name, shape in dataset.manifest.inputs.views.items()]
    say(f"Wrote {dataset.folder}. Views, the default first: {', '.join(views)}.")
    return dataset.folder.uri


def _stored_precision(features: Folder) -> str | None:
    with contextlib.suppress(DamagedFile):
        if features.has(MANIFEST):
            embedded = read_manifest(features).embedded
            return embedded.precision if embedded else "auto"
    return None
