"""Text backbones from transformers. A text beyond the model's limit is read in windows."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import tokenizers
import torch
import transformers
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ray_ood.data.pins import Pin
from ray_ood.errors import UserError
from ray_ood.models.backbones.base import Batch, unavailable
from ray_ood.models.backbones.hub import HubBackbone, load, quiet
from ray_ood.models.backbones.sentence import SentenceFiles, last_layers, pool
from ray_ood.models.hardware import send

_VERSION_1_TOKENS = 128
# What one more forward pass costs, and the most that one holds, in tokens: on a CPU and on a GPU.
_PASS_TOKENS = (64, 4096)
_MOST_TOKENS = (8192, 32768)
# The window of a model that states no limit, such as T5.
_USUAL_TOKENS = 512
# A batch with more characters is tokenised row by row, to bound the tokenizer's memory.
_MOST_CHARACTERS = 1 << 20
# The encoders that hand a mask of four dimensions to their attention, and read it nowhere else.
_TAKE_FINISHED_MASKS = ("bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta")


@dataclass(frozen=True)
class Window:
    """The tokens of one forward pass over a row, or over a part of it."""

    row: int
    ids: np.ndarray
    type_ids: np.ndarray


def windows_of(row: int, encoding: Any, limit: int, prompt_tokens: int) -> list[Window]:
    """The fewest windows of at most `limit` tokens that hold every token, in equal parts.

    Each has the special tokens and the prompt. Of a pair, each has a part of both texts, or the
    whole of the shorter one if that fills at most half of it.
    """
    ids, type_ids = np.array(encoding.ids, np.int64), np.array(encoding.type_ids, np.int64)
    if len(ids) <= limit:
        return [Window(row, ids, type_ids)]
    text = np.array([-1 if number is None else number for number in encoding.sequence_ids])
    text[:prompt_tokens] = -1
    shorter, longer = sorted((np.flatnonzero(text == number) for number in (0, 1)), key=len)
    always = np.flatnonzero(text < 0)
    room = limit - len(always)
    if 2 * len(shorter) <= room:
        count = math.ceil(len(longer) / (room - len(shorter)))
        beside = [shorter] * count
    else:
        # One token is spare, since the parts of both texts may be rounded up.
        count = math.ceil((len(longer) + len(shorter)) / max(1, room - 1))
        beside = np.array_split(shorter, count)
    places = (
        np.sort(np.concatenate([always, *parts]))
        for parts in zip(beside, np.array_split(longer, count), strict=True)
    )
    return [Window(row, ids[kept], type_ids[kept]) for kept in places]


def length_cuts(lengths: np.ndarray, pass_tokens: int) -> list[int]:
    """Where to cut rows sorted by length, so that each cut saves more padding than a pass costs."""
    saved = np.arange(1, len(lengths) + 1) * (lengths[-1] - lengths)
    cut = int(saved.argmax()) + 1
    if saved[cut - 1] <= pass_tokens:
        return []
    later = [cut + place for place in length_cuts(lengths[cut:], pass_tokens)]
    return [*length_cuts(lengths[:cut], pass_tokens), cut, *later]


def passes(lengths: np.ndarray, pass_tokens: int, most_tokens: float) -> list[np.ndarray]:
    """The windows of each forward pass: of like length, and at most `most_tokens` when padded."""
    order = np.argsort(lengths, kind="stable")
    found = []
    for alike in np.split(order, length_cuts(lengths[order], pass_tokens)):
        size = int(min(len(alike), max(1, most_tokens / lengths[alike[-1]])))
        found += np.split(alike, range(size, len(alike), size))
    return found


def _token_limit(network: Any, tokenizer: Any) -> int:
    """The most tokens that the model can read at once, and that fit into one pass."""
    positions = getattr(network.config, "max_position_embeddings", None) or 0
    table = getattr(getattr(network, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1  # RoBERTa numbers its positions from there.
    stated = [limit for limit in (positions, tokenizer.model_max_length) if 0 < limit < 1 << 30]
    return int(min(*(stated or [_USUAL_TOKENS]), _MOST_TOKENS[0]))


def _separate_pairs(plain: tokenizers.Tokenizer, separator: str) -> None:
    """Put `separator` between two texts, if the tokenizer would run them together, as GPT-2's."""
    pair = plain.encode("a", "a")
    first, second = (pair.sequence_ids.index(n) if n in pair.sequence_ids else 0 for n in (0, 1))
    if None in pair.sequence_ids[first:second]:
        return
    single = plain.encode("a")
    parts = list(zip(single.tokens, single.sequence_ids, strict=True))
    start = single.sequence_ids.index(0)
    before = [token for token, _ in parts[:start]]
    after = [token for token, text in parts[start:] if text is None]
    plain.post_processor = tokenizers.processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", separator, "$B:1", *after],
        special_tokens=[(t, plain.token_to_id(t)) for t in sorted({*before, separator, *after})],
    )


def _reading(network: Any, tokenizer: Any, sentence: dict[str, Any] | None) -> dict[str, Any]:
    """The entries of `architecture` that make texts reach the model whole, and as it expects."""
    plain = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    plain.no_padding()
    plain.no_truncation()
    if separator := tokenizer.sep_token or tokenizer.eos_token:
        _separate_pairs(plain, separator)
    limit = _token_limit(network, tokenizer)
    padding = [tokenizer.pad_token_id, tokenizer.eos_token_id, 0]
    reading = {
        "max_tokens": None,
        "token_limit": limit,
        "window": limit,
        "pad_id": next(token for token in padding if token is not None),
    }
    if network.config.model_type.startswith("siglip"):
        # It pools the last position, and was trained on texts that are padded to its limit.
        masks = "attention_mask" in tokenizer.model_input_names
        reading |= {"pooled": True, "pad_to_limit": True, "masks": masks}
    elif tokenizer.cls_token is None and any(
        getattr(module, "is_causal", False) for module in network.modules()
    ):
        # GPT-2 would add the embeddings of the words 0 and 1 for the token types.
        reading |= {"last_token": True, "token_types": False}
    if sentence:
        reading |= {"sentence": sentence, "window": min(sentence["max_seq_length"] or limit, limit)}
        if sentence["do_lower_case"]:
            steps = [tokenizers.normalizers.Lowercase(), plain.normalizer]
            plain.normalizer = tokenizers.normalizers.Sequence([s for s in steps if s is not None])
    return reading | {"tokenizer": plain.to_str()}


class TextTransformer(HubBackbone):
    """Takes raw strings: the tokenizer is part of the architecture, so it is saved with it.

    An architecture of version 1 has no `window`, and cuts each text where one pass ends.
    """

    TOWER, PROJECTION = "text_model", "text_projection"

    def __init__(self, architecture: dict[str, Any], model: Any = None) -> None:
        super().__init__(architecture, model)
        self.tokenizer = tokenizers.Tokenizer.from_str(architecture["tokenizer"])
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self.sentence: dict[str, Any] = architecture.get("sentence", {})
        self.last_layers = last_layers(self.sentence.get("layers", []))
        self.prompt: str = self.sentence.get("prompt", "")
        marks = self.tokenizer.encode(self.prompt).sequence_ids if self.prompt else []
        # The prompt's tokens, with the special ones before it.
        self.prompt_tokens = max((at + 1 for at, text in enumerate(marks) if text == 0), default=0)

    @classmethod
    @quiet()
    def named(cls, name: str, pretrained: bool, pin: Pin) -> Self:
        model, tokenizer = load(name, pretrained, pin, transformers.AutoTokenizer)
        network = cls.tower(model)
        if not hasattr(tokenizer, "backend_tokenizer") or network.main_input_name != "input_ids":
            raise UserError(
                f"'{name}' has no tokenizer, and the data is text. "
                "Name a text encoder, such as google-bert/bert-base-uncased."
            )
        architecture = {
            "config": cls.config_of(model),
            "tokenizer": tokenizer.backend_tokenizer.to_str(),
            "pad_id": tokenizer.pad_token_id or 0,
            "class_token": tokenizer.cls_token is not None,
            "token_types": "token_type_ids" in tokenizer.model_input_names,
            "max_tokens": _VERSION_1_TOKENS,
            "token_limit": min(tokenizer.model_max_length, 1 << 20),
        }
        if pin.version == 1:
            return cls(architecture, model)
        files = SentenceFiles(name, pin.revision)
        try:
            sentence = files.settings() if pin.sentence_modules or os.path.isdir(name) else None
            reading = _reading(network, tokenizer, sentence)
            backbone = cls(architecture | {"pooled": cls.projects(model)} | reading, model)
            if pretrained:
                files.load_weights(backbone.last_layers)
        except (OSError, ValueError, KeyError, RuntimeError) as error:
            raise unavailable(name, pin, error) from error
        return backbone

    def example(self) -> np.ndarray:
        return np.array([["a"]], dtype=object)

    @property
    def max_tokens(self) -> int | None:
        asked: int | None = self.architecture["max_tokens"]
        return asked if "window" in self.architecture else self.window

    @property
    def window(self) -> int:
        """The most tokens that are read at once."""
        asked = self.architecture["max_tokens"] or self.architecture["window"]
        return int(min(asked, self.architecture["token_limit"]))

    def _encode(self, texts: np.ndarray, max_tokens: int | None) -> Iterator[Any]:
        if max_tokens:
            self.tokenizer.enable_truncation(max_tokens)
        else:
            self.tokenizer.no_truncation()
        rows = [(self.prompt + t[0], t[1]) if len(t) == 2 else self.prompt + t[0] for t in texts]
        is_large = sum(map(len, texts.flat)) > _MOST_CHARACTERS
        for batch in [[row] for row in rows] if is_large else [rows]:
            yield from self.tokenizer.encode_batch_fast(batch)

    def cut_rows(self, inputs: np.ndarray) -> int:
        if not (limit := self.max_tokens):
            return 0
        return sum(len(encoding) > limit for encoding in self._encode(inputs, None))

    def windows(self, texts: np.ndarray) -> list[Window]:
        return [
            window
            for row, encoding in enumerate(self._encode(texts, self.max_tokens))
            for window in windows_of(row, encoding, self.window, self.prompt_tokens)
        ]

    def tensors(self, windows: list[Window]) -> dict[str, Tensor]:
        """The network's arguments, padded on the right, where no token's position moves."""
        lengths = np.array([len(window.ids) for window in windows])
        length = max(1, lengths.max())
        if self.architecture.get("pad_to_limit"):
            length = self.architecture["token_limit"]
        mask = np.arange(length) < lengths[:, None]
        arrays = {
            "input_ids": np.full(mask.shape, self.architecture["pad_id"], np.int64),
            "attention_mask": mask.astype(np.int64),
        }
        arrays["input_ids"][mask] = np.concatenate([window.ids for window in windows])
        if self.architecture["token_types"]:
            arrays["token_type_ids"] = np.zeros(mask.shape, np.int64)
            arrays["token_type_ids"][mask] = np.concatenate([w.type_ids for w in windows])
        device = next(self.parameters()).device
        return {name: send(torch.from_numpy(array), device) for name, array in arrays.items()}

    def _pass(self, windows: list[Window]) -> tuple[dict[str, Tensor], bool]:
        """`tensors`, and whether any row of them is padded."""
        tokens = self.tensors(windows)
        return tokens, any(len(window.ids) < tokens["input_ids"].shape[1] for window in windows)

    def forward(self, texts: np.ndarray) -> dict[str, Tensor]:
        windows, device = self.windows(texts), next(self.parameters()).device
        lengths = np.array([max(1, len(window.ids)) for window in windows])
        on_gpu = device.type != "cpu"
        most = _MOST_TOKENS[on_gpu] if "window" in self.architecture else math.inf
        groups = passes(lengths, _PASS_TOKENS[on_gpu], most)
        # The backward pass then computes each group again, so only one's activations are held.
        recompute = torch.is_grad_enabled() and lengths.sum() > most
        parts = [
            checkpoint(self._of_windows, tokens, padded, use_reentrant=False)
            if recompute
            else self._of_windows(tokens, padded)
            for tokens, padded in (self._pass([windows[at] for at in group]) for group in groups)
        ]
        back = send(torch.from_numpy(np.argsort(np.concatenate(groups))), device)
        views = {name: torch.cat([part[name] for part in parts])[back] for name in parts[0]}
        if len(windows) > len(texts):
            rows = np.array([window.row for window in windows])
            shares = lengths / np.bincount(rows, lengths)[rows]
            views = {name: _mean_by_row(view, rows, shares) for name, view in views.items()}
        return self._finished(views)

    def views(self, tokens: dict[str, Tensor]) -> dict[str, Tensor]:
        """The views of texts that each fit into one window."""
        return self._finished(self._of_windows(tokens))

    def _attention_mask(self, mask: Tensor, padded: bool) -> Tensor | None:
        """transformers looks into a plain mask to see if it is needed, which waits for a GPU."""
        config = self.network.config
        if not self.architecture.get("masks", True):
            return None
        if mask.is_cpu or config.model_type not in _TAKE_FINISHED_MASKS:
            return mask
        if getattr(config, "is_decoder", False) or config._attn_implementation != "sdpa":
            return mask
        return mask.bool()[:, None, None] if padded else None

    def _of_windows(self, tokens: dict[str, Tensor], padded: bool = True) -> dict[str, Tensor]:
        def through(batch: Batch) -> Any:
            attention_mask = self._attention_mask(batch["attention_mask"], padded)
            return self.network(**batch | {"attention_mask": attention_mask})

        mask, output = tokens["attention_mask"], self.run(through, tokens)
        hidden, views = output.last_hidden_state, {}
        if self.sentence:
            skipped = 0 if self.sentence["include_prompt"] else self.prompt_tokens
            pooled = mask * (torch.arange(mask.shape[1], device=mask.device) >= skipped)
            modes = self.sentence["modes"]
            views["pooled"] = torch.cat([pool(mode, hidden, pooled) for mode in modes], 1)
        elif self.architecture.get("pooled"):
            views["pooled"] = self.pooled(output)
        if self.architecture["class_token"]:
            views["class_token"] = hidden[:, 0]
        views["mean_token"] = pool("mean", hidden, mask)
        if self.architecture.get("last_token"):
            views["last_token"] = pool("lasttoken", hidden, mask)
        return views

    def _finished(self, views: dict[str, Tensor]) -> dict[str, Tensor]:
        return views | {"pooled": self.last_layers(views["pooled"])} if self.sentence else views


def _mean_by_row(view: Tensor, rows: np.ndarray, shares: np.ndarray) -> Tensor:
    """Each row's mean over its windows, summed in float32 or better."""
    view = view.to(torch.promote_types(view.dtype, torch.float32))
    weighted = view * send(torch.from_numpy(shares).to(view.dtype), view.device).unsqueeze(1)
    return torch.stack([part.sum(0) for part in weighted.split(np.bincount(rows).tolist())])
