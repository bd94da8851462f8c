"""`load` and `predict`."""

import hashlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Unpack

import pyarrow as pa

from ray_ood.errors import UserError
from ray_ood.io.events import note, progress
from ray_ood.io.storage import Folder, Location
from ray_ood.reporting.terminal.tables import say
from ray_ood.runs.winners import find_winner
from ray_ood.serving.predictor import Predictor
from ray_ood.serving.scoring import Scoring
from ray_ood.serving.sources import Options, PredictOptions
from ray_ood.serving.table_model import load_scorer
from ray_ood.tables import Table, TableSource
from ray_ood.tables.writing import Output


def load(
    run: Location,
    *,
    method: str | None = None,
    backbone: Location | None = None,
    trust_code: bool = False,
) -> Predictor:
    """Load a trained model, with its preprocessing. Ray is not started.

    Parameters
    ----------
    run : path
        The folder of a run, or of one model in its `winners/`.
    method : str, optional
        The study whose model to load. The default is the study that the run recommends.
    backbone : path, optional
        The folder of the frozen backbone, if it has moved since training.
    trust_code : bool, default False
        Allow the Python file that was saved with a custom model to run. Such a model does not
        load without this.

    Returns
    -------
    Predictor
        An object with the methods `predict` and `inputs`.

    Examples
    --------
    >>> import ray_ood
    >>> from sklearn.datasets import load_iris
    >>> iris = load_iris(as_frame=True).frame
    >>> data = ray_ood.prepare("table", source=iris, label="target", out="data/iris")
    >>> results = ray_ood.train(data, method="erm", out="run", overrides={"training.steps": 50})
    >>> ray_ood.load("run").classes
    ['0', '1', '2']
    """
    return Predictor(load_scorer(find_winner(run, method), backbone, trust_code))


def predict(
    run: Location,
    source: TableSource,
    *,
    out: Location | None = None,
    method: str | None = None,
    backbone: Location | None = None,
    trust_code: bool = False,
    **options: Unpack[PredictOptions],
) -> Any:
    """Add a model's prediction and its probability for each class to raw rows or images.

    Parameters
    ----------
    run : path
        The folder of a run, or of one model in its `winners/`.
    source : path, DataFrame, Arrow table, Ray Dataset or list
        The rows to score. A path may be a table, an image, or a folder of either. Without `out`,
        it may be anything that `Predictor.predict` takes. With `out`, a list holds tables or paths.
    out : path, optional
        A .csv, .tsv, .jsonl, .xlsx or .parquet file to write. The rows are streamed to it, so they
        need not fit in memory.
    method, backbone, trust_code : optional
        Which model to take and how to load it, as for `load`.
    **options
        The flags of `ray-ood predict`, listed below.

    Returns
    -------
    str or table
        With `out`, the path of that file. Otherwise the rows, as `Predictor.predict` returns
        them. The new columns are `prediction` and one `probability_CLASS` for each class.

    Other Parameters
    ----------------
    prefix : str
        Text to put before the names of the new columns.
    text, image : str
        The column to read, if it had another name in training. For pairs of texts, a list of two.
    allow_unseen : str or list of str
        Categorical columns to score even though training saw none of their values.
    image_root, columns, sheet, decimal, dates
        How to read the table, as for `prepare`.

    Examples
    --------
    >>> import ray_ood
    >>> from sklearn.datasets import load_iris
    >>> iris = load_iris(as_frame=True).frame
    >>> data = ray_ood.prepare("table", source=iris, label="target", out="data/iris")
    >>> results = ray_ood.train(data, method="erm", out="run", overrides={"training.steps": 50})
    >>> scored = ray_ood.predict("run", iris)
    >>> list(scored.columns[-4:])
    ['prediction', 'probability_0', 'probability_1', 'probability_2']
    >>> ray_ood.predict("run", iris, out="scored.csv")
    '...scored.csv'
    """
    if out is None:
        predictor = load(run, method=method, backbone=backbone, trust_code=trust_code)
        return predictor.predict(source, **options)
    settings = Options.given(options)
    winner, output = find_winner(run, method), Output(out)
    sources = [*source] if isinstance(source, list | tuple) else [source]
    for place, item in enumerate(sources):
        if isinstance(item, str | os.PathLike):
            if Folder.at(item) == output.place:
                raise UserError(f"{output.place} is the source too. Write to another file.")
            sources[place] = item if "://" in os.fspath(item) else Path(item)
    scoring = Scoring(load_scorer(winner, backbone, trust_code), sources, settings)

    def counted() -> Iterator[pa.Table]:
        with progress("Predicting", None) as advance:
            for table in scoring.tables():
                yield table
                advance(table.num_rows)

    paths = [item for item in sources if isinstance(item, str | os.PathLike)]
    rows = [Folder.at(path).uri for path in paths]
    if len(paths) < len(sources):
        rows.append(_first_rows_digest(scoring.table))
    purpose = repr([Folder.at(run).uri, method, rows, settings.sheet])
    output.write(scoring.schema, counted(), purpose, paths)
    note(*scoring.notes())
    pairs = zip(scoring.network.saved.classes, scoring.counts, strict=True)
    counts = f" ({'; '.join(f'{n}: {c:,}' for n, c in pairs)})" if len(scoring.counts) <= 10 else ""
    say(f"Wrote {scoring.counts.sum():,} predictions{counts} of {winner} to {output.place}.")
    return output.place.uri


def _first_rows_digest(table: Table) -> str:
    """A table in memory has no path, so its first few thousand rows stand for it."""
    digest = hashlib.sha256()
    for cells in itertools.islice(table.chunks(), 1):
        for batch in cells.data.to_batches():
            digest.update(batch.serialize())
    return digest.hexdigest()
