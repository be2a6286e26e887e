"""`Text`: sentences in any language to ids."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from itertools import chain, repeat
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kerastorch._base.messages import check_choice, check_count
from kerastorch.preprocessing._base import Preprocessor, is_missing

_RESERVED = ["", "[UNK]"]  # Keras's names for padding and for an unknown word.
# The letters of scripts that put no spaces between words: Chinese, Japanese, Thai and their kin.
_UNSPACED = r"[\p{L}&&[\p{lb=ID}\p{lb=CJ}\p{lb=SA}]]"
# Hindi's vowel signs are marks. A bare accent, as when it stands for an apostrophe, starts no word.
_LETTER = rf"[[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}\u0300-\u036f]]"
_WORD = rf"{_LETTER}[{_LETTER}\u0300-\u036f\u200d]*"
_CHARACTER = rf"(?=[{_UNSPACED}\p{{So}}\p{{Sc}}\p{{Extended_Pictographic}}])\X"
# Soft hyphens, marks of direction, variation selectors, and the dot that lowering İ leaves.
_INVISIBLE = r"[\xad\u200c\u200e\u200f\u2060\ufe00-\ufe0f\ufeff]|(?<=i)\u0307"
# For UTF-8 bytes: ASCII's punctuation becomes spaces, but for the one sign of a currency.
_SPACED = bytes(b if b > 127 or chr(b).isalnum() or chr(b) == "$" else 32 for b in range(256))


@cache
def _splitter() -> Callable[[str], list[str]]:
    """Return the function that gives a sentence's words. Its tables take a moment to build."""
    # Unlike re, it knows marks, scripts and whole emoji. But it is slower.
    import regex  # type: ignore[import-untyped]

    invisible, token = re.compile(_INVISIBLE), regex.compile(f"{_WORD}|{_CHARACTER}", regex.V1)
    runs = regex.findall(f"{_LETTER}+", "".join(map(chr, range(0xFE00))), regex.V1)
    needs_rules = re.compile(f"[^ {''.join(f'{run[0]}-{run[-1]}' for run in runs)}]").search

    def split(sentence: str) -> list[str]:
        text = unicodedata.normalize("NFKC", sentence).casefold()
        text = text.encode(errors="ignore").translate(_SPACED).decode()
        if not needs_rules(text):
            return text.split()
        words: list[str] = token.findall(unicodedata.normalize("NFC", invisible.sub("", text)))
        return words

    return split


def as_sentences(rows: NDArray[Any], user: str) -> list[str]:
    """Return one string a row. A missing one is empty, as its cell in a file was."""
    if rows.size != len(rows):
        raise ValueError(
            f"{user} takes one sentence a row, but got an array of shape {rows.shape}. Join a "
            "row's words or columns into one string, or give each column a preprocessor."
        )
    sentences: list[Any] = rows.ravel().tolist()
    for index, one in enumerate(sentences):
        if isinstance(one, str):
            continue
        if not (isinstance(one, bytes) or is_missing(one)):
            raise TypeError(
                f"{user} takes sentences, but got the {type(one).__name__} {str(one)[:40]}. Pass "
                "the raw strings, and not numbers, ids or lists of words."
            )
        sentences[index] = one.decode() if isinstance(one, bytes) else ""
    return sentences


class Text(Preprocessor):
    """Turn sentences in any language into rows of word ids.

    Id 0 is padding, and id 1 is any unknown word. So the network should start with an embedding
    that has `max_tokens` rows and `padding_idx=0`. Without `max_tokens`, call `adapt` first, and
    give the embedding `len(text.vocabulary)` rows.

    Sentences are split into words as follows:

    - Case, ligatures and the encoding of accents make no difference. The accents themselves are
      kept, so "ou" and "où" are different words.
    - Spaces and punctuation separate words, and that includes apostrophes and hyphens.
    - In scripts without spaces, such as Chinese, Japanese and Thai, each character is a word.
    - An emoji, a flag or a currency sign is one word.
    - A missing value is an empty sentence. A number in place of a sentence is an error.

    Args:
        max_tokens: The maximum number of ids, including 0 and 1. The most frequent words are kept.
        max_length: The number of ids in a row. Longer sentences are cut at the end. The default is
            the length of the longest training sentence, so set it if a few are very long.
        pad: "fixed" pads every row to that length, so a sentence's prediction is the same in any
            batch. "batch" pads only to the batch's longest sentence, and cuts only at `max_length`.
            That is faster, but correct only for a network that masks id 0.
        padding_side: "right" puts the padding after the words, as `pack_padded_sequence` expects.
            Use "left" for an LSTM or a GRU whose last step you read, so that this step is a word.

    Attributes:
        vocabulary: The word of each id, with the most frequent words first.
        length: The number of ids in a row. With `pad="batch"` it is `max_length`.

    Example:
        >>> from kerastorch.preprocessing import Text
        >>> text = Text().adapt(["A good film!", "A dull film"])
        >>> text.vocabulary
        ['', '[UNK]', 'a', 'film', 'dull', 'good']
        >>> text(["GOOD music"])
        tensor([[5, 1, 0]])
    """

    takes = "arrays"
    gives_ids = True
    padding_side = "right"

    def __init__(
        self,
        max_tokens: int | None = None,
        max_length: int | None = None,
        *,
        pad: Literal["fixed", "batch"] = "fixed",
        padding_side: Literal["right", "left"] = "right",
    ) -> None:
        check_count("max_tokens", max_tokens, len(_RESERVED) + 1, optional=True)
        check_count("max_length", max_length, optional=True)
        check_choice("pad", pad, ["fixed", "batch"])
        check_choice("padding_side", padding_side, ["right", "left"])
        self.max_tokens, self.max_length, self.pad = max_tokens, max_length, pad
        self.padding_side = padding_side

    @property
    def fixed_shape(self) -> bool:  # type: ignore[override]
        """Whether a sentence gets the same ids in any batch, as it does with `pad="fixed"`."""
        return self.pad == "fixed"

    def reset_state(self) -> None:
        self._counts: Counter[str] = Counter()
        self._longest = 0

    def update_state(self, rows: NDArray[Any]) -> None:
        # A word that is always cut off gets no id: its embedding would never be trained.
        sentences = list(self._words(rows, self.max_length))
        self._counts.update(chain.from_iterable(sentences))
        self._longest = max(self._longest, *map(len, sentences))

    def finish(self) -> None:
        counts, longest = vars(self).pop("_counts"), vars(self).pop("_longest")
        if not counts:
            raise ValueError(
                "Text's vocabulary would be empty: no sentence has a word, only spaces, "
                "punctuation or missing values. Check that the column of the text was passed."
            )
        # Ties go by the alphabet, so that the ids do not depend on the order of the rows.
        words = sorted(sorted(counts), key=counts.get, reverse=True)
        self.vocabulary = [*_RESERVED, *words][: self.max_tokens]
        self.width = len(self.vocabulary)
        self.length = self.max_length or (longest if self.fixed_shape else None)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.vocabulary)}

    def _words(self, rows: NDArray[Any], most: int | None) -> Iterator[list[str]]:
        words = map(_splitter(), as_sentences(rows, "Text"))
        return words if most is None else (one[:most] for one in words)

    def transform(self, rows: NDArray[Any]) -> Tensor:
        look_up, unknown = self._ids.get, repeat(1)
        ids: list[int] = []
        ends = [0]
        for words in self._words(rows, self.length):
            ids += map(look_up, words, unknown)
            ends.append(len(ids))
        lengths = np.diff(ends)
        length: Any = self.length if self.fixed_shape else lengths.max(initial=1)
        result = np.zeros((len(rows), length), np.int64)
        places = np.arange(length)[:: -1 if self.padding_side == "left" else 1]
        result[places < lengths[:, None]] = np.fromiter(ids, np.int64, len(ids))
        return torch.from_numpy(result)

    def inverse(self, values: Any) -> NDArray[Any]:
        """Return the word of each id, as a NumPy array.

        Args:
            values: Ids, of any shape.
        """
        self._check_adapted()
        ids: NDArray[np.int64] = torch.as_tensor(values).numpy(force=True)
        return np.array(self.vocabulary, object)[ids]
