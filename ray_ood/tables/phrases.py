"""Finds a phrase in texts, and cuts it out. Letter case and the kind of white space are ignored."""

import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_THAI_AND_LAO = range(0x0E00, 0x0F00)


def _is_part_of_a_word(character: str) -> bool:
    """Chinese, Japanese and Thai put no spaces between words, so a phrase may begin anywhere."""
    unspaced = unicodedata.east_asian_width(character) == "W" or ord(character) in _THAI_AND_LAO
    return character.isalnum() and not unspaced


def _pattern(phrase: str) -> re.Pattern[str]:
    words = phrase.split()
    before = r"(?<![^\W_])" * _is_part_of_a_word(words[0][0])
    after = r"(?![^\W_])" * _is_part_of_a_word(words[-1][-1])
    return re.compile(before + r"\s+".join(map(re.escape, words)) + after, re.IGNORECASE)


def holds(texts: pa.Array, phrase: str) -> np.ndarray:
    """Which texts hold the phrase as whole words: `no` is not in `nothing`."""
    longest = max(phrase.split(), key=len)
    possible = pc.match_substring(texts, longest, ignore_case=True).fill_null(False)
    found, pattern = np.array(possible, bool), _pattern(phrase)
    found[found] = [bool(pattern.search(text)) for text in texts.filter(possible).to_pylist()]
    return found


def cut(texts: pa.Array, phrase: str) -> pa.Array:
    """The texts without the phrase. It leaves one space behind, and none at a text's ends."""
    found, pattern = pa.array(holds(texts, phrase)), _pattern(phrase)
    rest = [
        " ".join(filter(None, map(str.strip, pattern.split(text))))
        for text in texts.filter(found).to_pylist()
    ]
    return pc.replace_with_mask(texts, found, pa.array(rest, texts.type))
