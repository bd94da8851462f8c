"""A table's encoding as ONNX nodes, from its raw columns to the vectors that `Encoder` gives."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_ood.data.columns import CategoryReader
from ray_ood.data.features import CYCLE_DAYS
from ray_ood.data.preprocessing import Category, Date, Number, Preprocessing, Words
from ray_ood.serving.export.graph import BOOL, DOUBLE, FLOAT, INT64, STRING, Graph
from ray_ood.serving.export.made_up_rows import SECONDS_IN_A_DAY
from ray_ood.tables import Vocabulary

# What ends a word in `split_words`.
_BREAK = r"(?:[^\pL\pM\pN]|\p{Han})"


def input_names(steps: Preprocessing, outputs: Collection[str]) -> list[str]:
    """The columns' own names. ONNX does not let an input share its name with an output."""
    return [f"{name} (input)" if name in outputs else name for name in steps.needed]


def add_encoding(graph: Graph, steps: Preprocessing, names: list[str]) -> tuple[str, str]:
    """Add an input for each column. Return the vectors, and which rows hold an unknown category."""
    blocks, unknown = [], []
    for feature, name in zip(steps.features, names, strict=True):
        kind = DOUBLE if isinstance(feature, Number | Date) else STRING
        cells = graph.input(name, kind)
        if isinstance(feature, Category):
            reader = CategoryReader(feature, steps.reading.matching_of(feature.column), True)
            codes = _codes(graph, reader, cells)
            unknown.append(graph("Less", codes, -1 if feature.gaps else 0))
            places = [*range(len(feature.values)), *[Vocabulary.UNKNOWN] * feature.others]
            own = [graph("Equal", codes, places + [-1] * feature.gaps)]
        elif isinstance(feature, Words):
            own = _words(graph, feature, graph("Unsqueeze", cells, [1]))
        else:
            values = graph("Unsqueeze", cells, [1])
            if steps.reading.version == 1:
                values = graph("Where", graph("IsInf", values), np.nan, values)
            own = (
                _date(graph, feature, values)
                if isinstance(feature, Date)
                else _ramps(graph, feature, values)
            )
        blocks += [graph("Cast", block, to=FLOAT) for block in own]
    flags = [_zeros(graph, names[0]), *(graph("Cast", flag, to=INT64) for flag in unknown)]
    count = graph("ReduceSum", graph("Concat", *flags, axis=1), [1], keepdims=0)
    return graph("Concat", *blocks, axis=1), graph("Cast", count, to=BOOL)


def _ramps(graph: Graph, number: Number, values: str) -> list[str]:
    gaps, knots, blocks = graph("IsNaN", values), np.array(number.knots), []
    if len(knots) > 1:
        filled = graph("Where", gaps, float(number.fill), values)
        shares = graph("Div", graph("Sub", filled, knots[:-1]), np.diff(knots))
        blocks.append(graph("Clip", shares, 0.0, 1.0))
    return blocks + [gaps] * number.gaps


def _date(graph: Graph, date: Date, seconds: str) -> list[str]:
    days = graph("Div", seconds, float(SECONDS_IN_A_DAY))
    blocks = _ramps(graph, date.days, days)
    if date.cycles:
        periods = np.array([CYCLE_DAYS[cycle] for cycle in date.cycles])
        rest = graph("Mod", days, periods, fmod=1)
        rest = graph("Where", graph("Less", rest, 0.0), graph("Add", rest, periods), rest)
        angles = graph("Div", graph("Mul", rest, 2 * np.pi), periods)
        # Not every runtime has a cosine in float64.
        for turned in (angles, graph("Add", angles, np.pi / 2)):
            blocks.append(graph("Where", graph("IsNaN", angles), 0.0, graph("Sin", turned)))
    return blocks


def _codes(graph: Graph, reader: CategoryReader, cells: str) -> str:
    """[rows, 1]. Splitting at no space trims a cell. If all are empty, it leaves no column."""
    trimmed = graph("StringSplit", cells, maxsplit=0, outputs=2)
    spellings = {"": -1} | reader.spellings()
    above_gap = graph(
        "LabelEncoder",
        trimmed,
        keys_strings=list(spellings),
        values_int64s=[code + 1 for code in spellings.values()],
        default_int64=Vocabulary.UNKNOWN + 1,
    )
    padded = graph("Concat", above_gap, _zeros(graph, cells), axis=1)
    return graph("Sub", graph("Gather", padded, [0], axis=1), 1)


def _zeros(graph: Graph, cells: str) -> str:
    """int64 [rows, 1]."""
    return graph("Expand", [0], graph("Concat", graph("Shape", cells), [1], axis=0))


def _words(graph: Graph, feature: Words, texts: str) -> list[str]:
    """A word holds only letters, marks and digits, so none of it needs escaping."""
    is_han = pc.match_substring_regex(pa.array(feature.words), r"\p{Han}").to_pylist()
    # Lower case makes an i of İ, which RE2 does not fold.
    words = [word.replace("i", "[iİ]") for word in feature.words]
    patterns = [
        f"(?s).*{word}.*" if han else f"(?s)(?:.*{_BREAK})?(?i:{word})(?:{_BREAK}.*)?"
        for word, han in zip(words, is_han, strict=True)
    ]
    # onnxruntime turns a DataFrame's gaps into these words.
    given = graph("Not", graph("RegexFullMatch", texts, pattern="nan|None|<NA>"))
    return [graph("And", given, graph("RegexFullMatch", texts, pattern=p)) for p in patterns]
