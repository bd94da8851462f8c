"""The phrases, marks and lengths of texts that predict the label."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from ray_ood.evaluation.anonymity import FEWEST_NAMED
from ray_ood.groups.cues.base import Condition, Cue, Sample, flag, split_gain
from ray_ood.groups.cues.columns import Column, best_range
from ray_ood.tables.derived import Derived
from ray_ood.tables.phrases import cut, holds

# Thai, Lao, Japanese and Chinese put no spaces between words, so each character is a token.
_UNSPACED = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
# Python's `\w` leaves out combining accents, and the vowel signs of Indian scripts.
_LETTER = rf"(?:[^\W{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff])"
# A word, or a mark with its repeats.
_TOKEN = re.compile(rf"{_LETTER}+(?:['\u2019]{_LETTER}+)*|(\S)\1*")
_SEED_TOKENS, _MOST_TOKENS = 3, 40
# Phrases are sought in this much of the training text, and then measured on all of the sample.
_MOST_CHARACTERS = 2_000_000
# A token belongs to a phrase if it stands beside it this often.
_NEARLY_ALWAYS = 0.9
_SLICE_WORDS = 300


def tokens(text: str) -> list[str]:
    return [match[0].lower() for match in _TOKEN.finditer(text)]


def phrase_condition(column: str, phrase: str, rows: np.ndarray) -> Condition:
    what = "phrase" if " " in phrase else "word" if any(map(str.isalnum, phrase)) else "mark"
    return Condition(f'{column} has "{phrase}"', rows, f"{column} has a certain {what}")


def phrase_flags(column: str, phrases: Sequence[str]) -> dict[str, str]:
    names = [Derived(column, phrase).name for phrase in phrases]
    return {"drop": flag("drop", *names), "attribute": flag("attribute", names[0])}


def word_conditions(column: str, texts: Sequence[str]) -> Iterator[Condition]:
    """Whether a text has each of the commonest words and marks, for slices."""
    found = [set(tokens(text)) for text in texts]
    counts = Counter(word for words in found for word in sorted(words))
    for word, count in counts.most_common(_SLICE_WORDS):
        if count >= 2 * FEWEST_NAMED:
            yield phrase_condition(column, word, np.array([word in words for words in found]))


class _Corpus:
    """The training texts of one column, and their sequences of up to three tokens."""

    def __init__(self, texts: Sequence[str], label: np.ndarray) -> None:
        from sklearn.feature_extraction.text import CountVectorizer

        step = 1 + sum(map(len, texts)) // _MOST_CHARACTERS
        self.texts, label = texts[::step], label[::step]
        self.tokens = [tokens(text) for text in self.texts]
        # A text of one empty token keeps the vocabulary from being empty.
        vectorizer = CountVectorizer(analyzer=self._sequences, dtype=np.int32)
        counts = vectorizer.fit_transform([*self.tokens, [""]])[:-1].tocsc()
        common = np.flatnonzero(np.diff(counts.indptr) >= FEWEST_NAMED)
        self.names: list[str] = vectorizer.get_feature_names_out()[common].tolist()
        self.counts, self.places = counts[:, common], {n: p for p, n in enumerate(self.names)}
        self.present = (self.counts > 0).T.astype(np.float64)
        self.classes = np.eye(label.max() + 1)[label]
        self.gains = split_gain(self.present @ self.classes, self.classes.sum(0))

    @staticmethod
    def _sequences(words: list[str]) -> list[str]:
        sizes = range(1, _SEED_TOKENS + 1)
        return [" ".join(words[at : at + n]) for n in sizes for at in range(len(words) - n + 1)]

    def _column(self, name: str) -> np.ndarray:
        return np.asarray(self.counts[:, [self.places[name]]].toarray().ravel())

    def _comes_with(self, token: str, rows: np.ndarray) -> bool:
        """Whether these rows have the token once more than the others.

        Every text may end in a full stop before a signature. Were the stop cut out with the
        signature, its absence would be the new shortcut.
        """
        if token not in self.places or rows.all():
            return False
        counts = self._column(token)
        return bool(counts[rows].mean() - counts[~rows].mean() > 0.5)

    def take_best(self) -> str:
        """The strongest sequence, grown to the whole phrase. Its parts are then struck out."""
        best = int(self.gains.argmax())
        seed, rows = self.names[best].split(" "), self._column(self.names[best]) > 0
        spans = [
            (row, at)
            for row in np.flatnonzero(rows)[:500].tolist()
            for at, word in enumerate(self.tokens[row])
            if word == seed[0] and self.tokens[row][at : at + len(seed)] == seed
        ]
        start, stop = 0, len(seed)
        while stop - start > 1 and not self._comes_with(seed[start], rows):
            start += 1
        while stop - start > 1 and not self._comes_with(seed[stop - 1], rows):
            stop -= 1
        while stop - start < _MOST_TOKENS and (kept := self._followed(spans, stop, rows)):
            spans, stop = kept, stop + 1
        while stop - start < _MOST_TOKENS and (kept := self._followed(spans, start - 1, rows)):
            spans, start = kept, start - 1
        row, at = spans[0]
        self._strike_out({*seed, *self.tokens[row][at + start : at + stop]}, rows)
        spellings = Counter(self._spelling(row, at + start, at + stop) for row, at in spans[:50])
        return spellings.most_common(1)[0][0]

    def _followed(
        self, spans: list[tuple[int, int]], offset: int, rows: np.ndarray
    ) -> list[tuple[int, int]]:
        """The occurrences that have the usual token at this offset, if there is a usual one."""
        beside = [
            self.tokens[row][at + offset] if 0 <= at + offset < len(self.tokens[row]) else ""
            for row, at in spans
        ]
        token = Counter(beside).most_common(1)[0][0]
        kept = [span for span, own in zip(spans, beside, strict=True) if own == token]
        usual = len({row for row, _ in kept}) >= _NEARLY_ALWAYS * len({row for row, _ in spans})
        return kept if usual and self._comes_with(token, rows) else []

    def _spelling(self, row: int, start: int, stop: int) -> str:
        matches = list(_TOKEN.finditer(self.texts[row]))
        return " ".join(self.texts[row][matches[start].start() : matches[stop - 1].end()].split())

    def _strike_out(self, words: set[str], rows: np.ndarray) -> None:
        """A sequence that shares a token with the phrase must predict among the other rows."""
        shared = [p for p, name in enumerate(self.names) if not words.isdisjoint(name.split(" "))]
        others = self.classes * ~rows[:, None]
        left = split_gain(self.present[shared] @ others, others.sum(0))
        self.gains[shared] = np.minimum(self.gains[shared], left)


def _cut_out(inputs: np.ndarray, side: int, phrase: str, places: np.ndarray) -> np.ndarray:
    altered: np.ndarray = inputs[places]
    altered[:, side] = cut(pa.array(altered[:, side], pa.large_string()), phrase).to_pylist()
    return altered


def text_cues(
    sample: Sample, inputs: np.ndarray, columns: Sequence[str], most: int
) -> Iterator[Cue]:
    """`inputs` is [places, columns]. Each column gives up to `most` phrases, and its length."""
    for side, column in enumerate(columns):
        corpus = _Corpus(inputs[sample.train, side].tolist(), sample.label[sample.train])
        texts = rest = pa.array(inputs[:, side], pa.large_string())
        tried, seen = len(corpus.names) * len(columns), set()
        for _ in range(most):
            if not tried or not sample.beats_chance(corpus.gains.max(initial=0), tried):
                break
            phrase = corpus.take_best()
            # From here on the rows are those that the flags mean.
            rows = holds(texts, phrase)
            gain, key = sample.gain(rows), rows.tobytes()
            if key in seen or not (sample.is_common(rows) and sample.beats_chance(gain, tried)):
                continue
            seen.add(key)
            rest = cut(rest, phrase)
            yield Cue(
                "phrase",
                phrase,
                phrase_condition(column, phrase, rows),
                gain,
                column,
                phrase_flags(column, [phrase]),
                partial(_cut_out, inputs, side, phrase),
                "it is cut out",
            )
        # Without the phrases, or a long one would count twice.
        name = f"length of {column}"
        lengths = np.array([len(text) for text in rest.to_pylist()], float)
        found = best_range(sample, Column(f"{name} in characters", lengths))
        if found and sample.beats_chance(found.gain, found.tried * len(columns)):
            yield Cue("length", name, found.condition, found.gain, column)
