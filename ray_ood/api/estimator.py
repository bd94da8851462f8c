"""`RobustClassifier`: the search of `tune` as a scikit-learn estimator."""

import contextlib
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from ray_ood.api.tune import execute, request_for
from ray_ood.config.files import Overrides, parse_overrides
from ray_ood.data.writer import write_dataset
from ray_ood.errors import UserError
from ray_ood.ingest.frames import attribute_frame, prepare_frame
from ray_ood.io import process_state
from ray_ood.io.console import print_event
from ray_ood.io.events import Event, Note, listening
from ray_ood.io.storage import Folder, Location
from ray_ood.reporting.html.files import PAGE, write_page
from ray_ood.reporting.terminal.metrics import fairness_remarks
from ray_ood.runs.winners import find_winner
from ray_ood.serving.network import Network
from ray_ood.serving.scoring import Scoring
from ray_ood.serving.sources import Options

_WARNING = "Warning: "


class InputError(UserError, ValueError):
    """A `UserError` of the kind that scikit-learn's tools expect."""


class RobustClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A scikit-learn classifier that searches robust methods, and keeps the recommended model.

    `fit` splits the rows into training, validation and test rows, and runs the search of `tune`.

    Parameters
    ----------
    methods : list of str, optional
        The methods to search. The default is those that `tune` chooses for the data.
    trials : int, optional
        The number of trials for each method. The default is that of `tune`.
    select : str, optional
        The metric to maximise on validation, such as "worst_group" or "accuracy".
    limit : dict, optional
        The largest gaps between the sensitive groups, such as ``{"equalized_odds": 0.03}``.
    shares : tuple of three numbers, default (0.75, 0.15, 0.1)
        The shares of training, validation and test rows.
    overrides : dict or list of str, optional
        Any other settings of an experiment, such as ``{"model.name": "mlp"}``.
    ray : bool, default False
        Run the trials on Ray. Otherwise they run in this process.
    out : path, optional
        A folder in which to keep the dataset and the run, as `data` and `run`.
    random_state : int, RandomState or None, default 0
        Seeds the split and the search.
    verbose : bool, default False
        Print what `tune` prints.

    Attributes
    ----------
    classes_ : numpy.ndarray
        The values of the label, sorted.
    results_ : dict
        What `tune` returns. ``results_["recommended"]`` names the study whose model predicts.
    n_features_in_, feature_names_in_
        The number of columns of `X`, and their names if it had any.

    Examples
    --------
    >>> import ray_ood
    >>> from sklearn.datasets import load_breast_cancer
    >>> X, y = load_breast_cancer(return_X_y=True, as_frame=True)
    >>> is_rough = X.pop("mean texture") > 19
    >>> model = ray_ood.RobustClassifier(methods=["rcsv"], trials=2)
    >>> model.fit(X, y, sensitive_features=is_rough).score(X, y) > 0.9
    True
    >>> model.results_["recommended"]
    'rcsv'
    """

    def __init__(
        self,
        *,
        methods: Sequence[str] | None = None,
        trials: int | None = None,
        select: str | None = None,
        limit: Mapping[str, float] | None = None,
        shares: Sequence[float] = (0.75, 0.15, 0.1),
        overrides: Overrides | None = None,
        ray: bool = False,
        out: Location | None = None,
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = False,
    ) -> None:
        self.methods = methods
        self.trials = trials
        self.select = select
        self.limit = limit
        self.shares = shares
        self.overrides = overrides
        self.ray = ray
        self.out = out
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        sensitive_features: Any = None,
        groups: Any = None,
        weights: Any = None,
    ) -> Self:
        """Search the methods, and keep the model that does best on the validation rows.

        Parameters
        ----------
        X : DataFrame or array
            The inputs. A DataFrame may hold categories, dates and gaps. Every column is read.
        y : array
            The labels.
        sensitive_features : array, Series, DataFrame or dict, optional
            The attribute of each row. Several columns are intersected. Without any, groups are
            inferred.
        groups : array, optional
            Rows with the same value, such as a patient's id, stay in one split.
        weights : array, optional
            How much each row counts. A weighted row lies in one split, unlike copies of it, so
            this is not scikit-learn's `sample_weight`.

        Returns
        -------
        RobustClassifier
            This estimator.
        """
        frame = self._frame(X, reset=True)
        if y is None:
            raise ValueError("RobustClassifier requires y to be passed, but the target y is None.")
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
        check_classification_targets(y)
        attributes = attribute_frame(sensitive_features)
        check_consistent_length(frame, y, attributes, groups, weights)
        classes, label = np.unique(y, return_inverse=True)
        if len(classes) == 1:
            raise ValueError(f"y has one class, {classes[0]}. It needs two or more.")
        if weights is not None and not (totals := np.bincount(label, weights)).all():
            raise ValueError(
                f"Every row of class {classes[totals == 0][0]} has weight 0. Leave them out."
            )
        with self._working() as warned, tempfile.TemporaryDirectory() as scratch:
            seed, folder = self._seed(), Folder.at(self.out or scratch)
            names = [str(name) for name in classes]
            prepared = prepare_frame(
                frame, label, names, attributes, groups, weights, self.shares, seed
            )
            dataset = write_dataset(prepared.source, folder / "data")
            run, settings = folder / "run", self._settings(seed)
            request = request_for(dataset.folder.uri, run, self.methods, settings)
            results = execute(request, quiet=not self.verbose)
            self._network, self._page = Network.load(find_winner(run.uri, None)), run.read(PAGE)
            remarks = fairness_remarks(results["recommended"], results["methods"])
            warned += [text for text in remarks if text.startswith(_WARNING)]
        self._attribute_names = [] if attributes is None else list(attributes)
        self.classes_, self.results_ = classes, results
        return self

    def predict(self, X: Any, *, sensitive_features: Any = None) -> np.ndarray:
        """Predict each row's class.

        Parameters
        ----------
        X : DataFrame or array
            Rows with the columns that `fit` was given.
        sensitive_features : array, Series, DataFrame or dict, optional
            Needed only with the override ``decision.threshold=per_attribute``.

        Returns
        -------
        numpy.ndarray
            One of `classes_` for each row.
        """
        likeliest = self.predict_proba(X, sensitive_features=sensitive_features).argmax(1)
        return np.asarray(self.classes_[likeliest])

    def predict_proba(
        self, X: Any, *, sensitive_features: Any = None, calibrated: bool = False
    ) -> np.ndarray:
        """Give each row a probability for each of `classes_`.

        Parameters
        ----------
        X, sensitive_features
            As for `predict`.
        calibrated : bool, default False
            By default the largest probability is the predicted class's, so the probabilities lean
            towards a rare class, as with ``class_weight="balanced"``. Calibrated ones match the
            classes' frequencies instead, as those of `ray_ood.predict` do.

        Returns
        -------
        numpy.ndarray
            The probabilities, as [rows, classes].
        """
        check_is_fitted(self)
        frame, decision = self._frame(X, reset=False), self._network.saved.decision
        with self._working() as warned:
            own = None if calibrated else decision.per_attribute
            if own:
                given = attribute_frame(sensitive_features)
                if given is None or given.shape[1] != len(own.columns):
                    raise UserError(
                        "This model has a threshold for each attribute. Pass sensitive_features "
                        "with the columns that `fit` was given."
                    )
                check_consistent_length(frame, given)
                if set(given) == set(self._attribute_names):
                    given = given[self._attribute_names]
                frame = pd.concat([frame, given.set_axis(own.columns, axis=1)], axis=1)
            # A fold, or a single row, may hold only categories that training never saw.
            steps = self._network.saved.preprocessing
            unseen = [f.column for f in (steps.features if steps else ()) if f.kind == "category"]
            scoring = Scoring(self._network, frame, Options(prefix="ray_ood.", allow_unseen=unseen))
            parts = []
            for cells, inputs, _ in scoring.blocks():
                logits = self._network.logits(inputs)
                attribute = scoring.attributes.read(cells) if own and scoring.attributes else None
                parts.append(
                    decision.probabilities(logits)
                    if calibrated
                    else decision.shifted_probabilities(logits, attribute)
                )
            warned += scoring.notes()
        return np.concatenate(parts)

    def report(self, path: Location = PAGE) -> str:
        """Write the search's report, a single HTML page.

        Parameters
        ----------
        path : path, default "report.html"
            The file to write. It replaces only an earlier report.

        Returns
        -------
        str
            The file's path.
        """
        check_is_fitted(self)
        write_page(file := Folder.at(path), self._page)
        return file.uri

    def _frame(self, X: Any, reset: bool) -> pd.DataFrame:
        """`X` with a name for each column. Only a DataFrame may hold more than numbers."""
        if not isinstance(X, pd.DataFrame) and hasattr(X, "to_pandas"):
            X = X.to_pandas()
        if isinstance(X, pd.DataFrame) and X.size:
            validate_data(self, X, reset=reset, skip_check_array=True)
        else:
            X = validate_data(
                self,
                X,
                reset=reset,
                dtype=np.float64,
                ensure_all_finite="allow-nan",
                ensure_min_samples=3 if reset else 1,
            )
        numbered = [f"x{place}" for place in range(X.shape[1])]
        names = list(getattr(self, "feature_names_in_", numbered))
        return pd.DataFrame(X).set_axis(names, axis=1).reset_index(drop=True)

    def _seed(self) -> int:
        if isinstance(self.random_state, int | np.integer):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**30))

    def _settings(self, seed: int) -> dict[str, Any]:
        settings = {
            "search.trials": None if self.trials is None else int(self.trials),
            "search.select": self.select,
            "search.limit": dict(self.limit) if self.limit else None,
            "search.seed": seed,
            "resources.ray": bool(self.ray),
        }
        given = {key: value for key, value in settings.items() if value is not None}
        return given | parse_overrides(self.overrides)

    @contextlib.contextmanager
    def _working(self) -> Iterator[list[str]]:
        """Leave the process as it was, and turn the work's warnings and errors into Python's."""
        warned: list[str] = []

        def collect(event: Event) -> None:
            if isinstance(event, Note) and event.text.startswith(_WARNING):
                warned.append(event.text)

        try:
            with process_state.preserved(), listening(print_event if self.verbose else collect):
                yield warned
        except UserError as error:
            raise InputError(str(error)) from error
        for text in dict.fromkeys(warned):
            warnings.warn(text.removeprefix(_WARNING), stacklevel=4)
