"""`Tokenizer`: sentences to a Hugging Face model's inputs."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kerastorch._base.messages import check_count
from kerastorch._base.tree import describe
from kerastorch.preprocessing._base import Preprocessor
from kerastorch.preprocessing._text import as_sentences

# transformers' name of each input, and that of the `tokenizers` library.
_FIELDS = {"input_ids": "ids", "token_type_ids": "type_ids", "attention_mask": "attention_mask"}
_NO_LIMIT = 10**9  # A tokenizer that knows no limit has 1e30 as its model_max_length.
_TRIAL = " It's 1 Café, 好?"


class Tokenizer(Preprocessor):
    """Turn sentences into the inputs of a Hugging Face model.

    The result is a dict with "input_ids", "attention_mask" and, if the model takes them,
    "token_type_ids". Each batch is padded to its longest row. A tokenizer that has no attention
    mask pads to `max_length` instead. A frame or an array with two columns is read as pairs of
    sentences.

    The model's file holds the tokenizer's vocabulary and rules, so loading it needs no download.

    Args:
        tokenizer: A fast tokenizer, as `AutoTokenizer.from_pretrained` returns. One that is written
            in Python is refused. Later changes to it have no effect, so first add any tokens, and a
            padding token if it has none.
        max_length: The maximum number of tokens in a row, including the special ones. Longer rows
            are truncated. The default is the tokenizer's `model_max_length`.

    Example:
        >>> from transformers import BertTokenizer
        >>> from kerastorch.preprocessing import Tokenizer
        >>> words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "film"]
        >>> bert = BertTokenizer(vocab={word: index for index, word in enumerate(words)})
        >>> Tokenizer(bert)(["Good film", "Bad"])["input_ids"]
        tensor([[2, 5, 6, 3],
                [2, 1, 3, 0]])
    """

    takes = "arrays"
    gives_ids = True

    def __init__(self, tokenizer: Any, max_length: int | None = None) -> None:
        if not hasattr(getattr(tokenizer, "backend_tokenizer", None), "to_str"):
            raise TypeError(
                "Tokenizer needs one of transformers' fast tokenizers, whose rules are plain data, "
                f"but got {describe(tokenizer)}. Pass AutoTokenizer.from_pretrained(name), or "
                "PreTrainedTokenizerFast(tokenizer_object=...) for one of the tokenizers library."
            )
        if tokenizer.pad_token is None:
            raise ValueError(
                "This tokenizer has no padding token. Set one first, and tell the network: "
                "tokenizer.pad_token = tokenizer.eos_token; "
                "net.config.pad_token_id = tokenizer.pad_token_id."
            )
        check_count(
            "max_length", max_length, tokenizer.num_special_tokens_to_add() + 1, optional=True
        )
        limit = tokenizer.model_max_length
        self.max_length = max_length or (int(limit) if limit < _NO_LIMIT else None)
        self.inputs = [name for name in _FIELDS if name in tokenizer.model_input_names]
        if self.fixed_shape and self.max_length is None:
            raise ValueError(
                "This tokenizer gives no attention mask, so all rows need one length. "
                "Pass max_length."
            )
        self._rules = tokenizer.backend_tokenizer.to_str()
        self._splits_special_tokens = bool(tokenizer.split_special_tokens)
        self._truncation_side = str(tokenizer.truncation_side)
        self._padding = {
            "direction": str(tokenizer.padding_side),
            "pad_id": int(tokenizer.pad_token_id),
            "pad_type_id": int(tokenizer.pad_token_type_id),
            "length": self.max_length if self.fixed_shape else None,
        }
        self.width = len(tokenizer)
        self._check_agrees(tokenizer)

    @property
    def fixed_shape(self) -> bool:  # type: ignore[override]
        """Whether every row is padded to `max_length`, because there is no attention mask."""
        return "attention_mask" not in self.inputs

    def _check_agrees(self, tokenizer: Any) -> None:
        """Refuse a subclass that does part of its work in Python, which no file can hold."""
        ours = self._backend.encode(_TRIAL)
        ids = [one for one, is_real in zip(ours.ids, ours.attention_mask, strict=True) if is_real]
        cut = {"truncation": self.max_length is not None, "max_length": self.max_length}
        if ids != tokenizer(_TRIAL, **cut)["input_ids"]:
            raise TypeError(
                f"{type(tokenizer).__name__} changes the text or the ids in code of its own, which "
                "cannot be saved as plain data. Call it yourself, and pass fit() its result."
            )

    @cached_property
    def _backend(self) -> Any:
        from tokenizers import Tokenizer as Backend

        backend = Backend.from_str(self._rules)
        backend.encode_special_tokens = self._splits_special_tokens
        backend.enable_padding(**self._padding)
        if self.max_length is None:
            backend.no_truncation()
        else:
            backend.enable_truncation(self.max_length, direction=self._truncation_side)
        return backend

    def transform(self, rows: NDArray[Any]) -> dict[str, Tensor]:
        sentences: list[Any]
        if rows.shape[1:] == (2,):
            sentences = list(zip(*(as_sentences(one, "Tokenizer") for one in rows.T), strict=True))
        else:
            sentences = as_sentences(rows, "Tokenizer")
        encoded = self._backend.encode_batch_fast(sentences)
        for encoding in encoded if not any(map(len, encoded)) else ():
            encoding.pad(**self._padding | {"length": 1})  # No network takes rows of length 0.
        fields = {name: [getattr(one, _FIELDS[name]) for one in encoded] for name in self.inputs}
        return {name: torch.from_numpy(np.array(one, np.int64)) for name, one in fields.items()}
