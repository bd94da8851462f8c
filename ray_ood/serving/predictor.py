"""The object that `ray_ood.load` returns."""

from typing import Any, Unpack

import numpy as np
import pyarrow as pa

from ray_ood.errors import UserError
from ray_ood.io import process_state
from ray_ood.io.console import print_event
from ray_ood.io.events import listening, note
from ray_ood.serving.scoring import Scoring
from ray_ood.serving.sources import Options, PredictOptions
from ray_ood.serving.table_model import Scorer
from ray_ood.tables import TableSource
from ray_ood.tables.columnar import in_order, is_frame, is_ray_dataset


class Predictor:
    """A trained model with its preprocessing, as `ray_ood.load` returns it.

    It runs in this process, and can be pickled. Calling it is the same as calling `predict`.

    Attributes
    ----------
    classes : list of str
        The values of the label, spelled as in the training data.
    columns : list of str
        The columns that the model reads. Empty unless it was trained on your own table.

    Methods
    -------
    predict
        Add the prediction and the probabilities to rows.
    inputs
        Encode rows as the network reads them.

    Examples
    --------
    >>> import ray_ood
    >>> from sklearn.datasets import load_iris
    >>> iris = load_iris(as_frame=True).frame
    >>> data = ray_ood.prepare("table", source=iris, label="target", out="data/iris")
    >>> results = ray_ood.train(data, method="erm", out="run", overrides={"training.steps": 50})
    >>> model = ray_ood.load("run")
    >>> sorted(model.columns)
    ['petal length (cm)', 'petal width (cm)', 'sepal length (cm)', 'sepal width (cm)']
    """

    def __init__(self, network: Scorer) -> None:
        self._network = network

    def __repr__(self) -> str:
        model, kind = self._network.saved.settings.name, self._network.inputs.kind
        return f"<Predictor: {model} on {kind}, {len(self.classes)} classes>"

    @property
    def classes(self) -> list[str]:
        """The label's values, spelled as in the training data."""
        return list(self._network.saved.classes)

    @property
    def columns(self) -> list[str]:
        """The columns that the model reads. Empty unless it was trained on your own table."""
        steps = self._network.saved.preprocessing
        return list(steps.needed) if steps else []

    @process_state.preserved()
    @listening(print_event)
    def predict(self, source: TableSource, **options: Unpack[PredictOptions]) -> Any:
        """Add the model's prediction and its probability for each class to rows.

        Parameters
        ----------
        source : DataFrame, Arrow table, Ray Dataset, path, dict or list
            The rows. A dict is one row. A list holds dicts, texts, pairs of texts, paths or PIL
            images.
        **options
            As for `ray_ood.predict`.

        Returns
        -------
        DataFrame, Arrow table or Ray Dataset
            The rows in their order, with `prediction` and one `probability_CLASS` for each class.
            An Arrow table or a Ray Dataset keeps its type, and anything else becomes a DataFrame.

        Examples
        --------
        >>> import ray_ood
        >>> from sklearn.datasets import load_iris
        >>> iris = load_iris(as_frame=True).frame
        >>> data = ray_ood.prepare("table", source=iris, label="target", out="data/iris")
        >>> results = ray_ood.train(data, method="erm", out="run", overrides=["training.steps=50"])
        >>> scored = ray_ood.load("run").predict(iris.head(2), prefix="model_")
        >>> scored["model_prediction"].tolist()
        [0, 0]
        """
        settings = Options.given(options)
        if is_ray_dataset(source):
            from ray_ood.backend.stream import predict_on_ray

            return predict_on_ray(
                self, in_order(source), settings.model_dump(exclude_defaults=True)
            )
        scoring = Scoring(self._network, source, settings)
        scored = pa.concat_tables([scoring.schema.empty_table(), *scoring.tables()])
        note(*scoring.notes())
        if is_frame(source):
            return source.assign(**{n: scored[n].to_numpy() for n in scoring.added.names})
        return scored if isinstance(source, pa.Table | pa.RecordBatch) else scored.to_pandas()

    __call__ = predict

    @process_state.preserved()
    @listening(print_event)
    def inputs(self, source: TableSource, **options: Unpack[PredictOptions]) -> np.ndarray:
        """Encode rows as the network reads them, for example to feed an exported model.

        Parameters
        ----------
        source : DataFrame, Arrow table, Ray Dataset, path, dict or list
            The rows, as for `predict`.
        **options
            As for `ray_ood.predict`.

        Returns
        -------
        numpy.ndarray
            For a table, float32 [rows, features]. For images, uint8 [rows, 3, height, width].
            For texts, strings [rows, texts].

        Examples
        --------
        >>> import ray_ood
        >>> from sklearn.datasets import load_iris
        >>> iris = load_iris(as_frame=True).frame
        >>> data = ray_ood.prepare("table", source=iris, label="target", out="data/iris")
        >>> results = ray_ood.train(data, method="erm", out="run", overrides=["training.steps=50"])
        >>> ray_ood.load("run").inputs(iris).shape
        (150, 4)
        """
        scoring = Scoring(self._network, source, Options.given(options))
        parts = [inputs for _, inputs, _ in scoring.blocks()]
        if scoring.unread or not parts:
            raise UserError(f"{[*scoring.unread, 'There are no rows'][0]}.")
        return np.concatenate(parts)
