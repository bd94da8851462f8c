"""Made-up rows of a table, with gaps and unseen values, on which an export is checked."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ray_ood.data.features import Encoder, Values
from ray_ood.data.preprocessing import Category, Date, Number, Preprocessing
from ray_ood.tables import Vocabulary

SECONDS_IN_A_DAY = 86_400
_ROWS, _SHARE_OF_GAPS = 64, 0.1
_UNSEEN = "a value that training never saw"


@dataclass(frozen=True)
class MadeUpRows:
    # Each column as an exported graph takes it, and the rows as `predict` encodes them.
    columns: list[np.ndarray]
    vectors: np.ndarray

    @classmethod
    def of(cls, steps: Preprocessing) -> "MadeUpRows":
        generator, columns = np.random.default_rng(0), []
        read: list[Values] = []
        for feature in steps.features:
            if isinstance(feature, Number):
                columns.append(_numbers(feature, generator))
                read.append(columns[-1])
            elif isinstance(feature, Date):
                columns.append((_numbers(feature.days, generator) * SECONDS_IN_A_DAY).round())
                read.append(columns[-1] / SECONDS_IN_A_DAY)
            elif isinstance(feature, Category):
                read.append(generator.integers(Vocabulary.UNKNOWN, len(feature.values), _ROWS))
                columns.append(np.array([*feature.values, _UNSEEN, ""], object)[read[-1]])
            else:
                words = generator.choice(feature.words, (_ROWS, 3))
                columns.append(np.array([", ".join(row) for row in words], object))
                read.append(pa.array(columns[-1]))
        return cls(columns, Encoder(steps.features, steps.reading).encode(read, np.arange(_ROWS)))


def _numbers(number: Number, generator: np.random.Generator) -> np.ndarray:
    places = generator.uniform(0, len(number.knots) - 1, _ROWS)
    values = np.interp(places, np.arange(len(number.knots)), number.knots)
    return np.where(generator.random(_ROWS) < _SHARE_OF_GAPS, np.nan, values)
