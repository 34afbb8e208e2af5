"""Connectors that turn pictures and text into vectors, with frozen Hugging Face models."""

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from offline_rl.connectors.base import Connector, Decoder
from offline_rl.connectors.builtin import pretrained
from offline_rl.core import serialization
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Array, Spec
from offline_rl.data.storage.store import Storage

_BATCH = 32
_MOST_REMEMBERED = 2**16
# By the hash of the weights, and then by text.
_text_vectors: dict[str, dict[str, Array]] = {}


@dataclasses.dataclass(frozen=True)
class Embedding(Connector):
    """Base class of the connectors that run a frozen model, which is loaded on construction.

    `weights` is set to a hash of the model's weights, which identifies it in caches and runs.
    """

    model: str
    weights: str = dataclasses.field(default="", kw_only=True)
    # The class of `transformers` that opens the model's own preprocessing.
    _processor: ClassVar[str]

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", os.fspath(self.model))
        if not self.weights:
            object.__setattr__(self, "weights", pretrained.opened(self.model, self._processor)[0])
        if not re.fullmatch("[0-9a-f]+", self.weights):
            raise UserError(f"weights must be left out, or be a hash, but is {self.weights!r}.")

    @property
    def _encoder(self) -> pretrained.Encoder:
        return pretrained.opened(self.model, self._processor, self.weights)[1]

    def __getstate__(self) -> Any:
        # Also send where the run's copy of the model is, since a worker may not reach the Hub.
        return vars(self), pretrained.saved_copies.get(self.weights)

    def __setstate__(self, state: Any) -> None:
        fields, copy = state
        vars(self).update(fields)
        if copy:
            pretrained.saved_copies[self.weights] = copy


@dataclasses.dataclass(frozen=True)
class EmbedImage(Embedding):
    """Turns each grey or RGB picture into the vector that a pretrained model gives for it."""

    cpu_only: ClassVar[bool] = True
    _processor: ClassVar[str] = "AutoImageProcessor"

    def __call__(self, pictures: Array) -> Array:
        if pictures.ndim != 4 or pictures.shape[1] not in (1, 3, 4) or pictures.dtype != np.uint8:
            raise ValueError(
                "it needs single pictures of uint8, so put it before FrameStack and NormalizeObs"
            )
        # Grey is repeated, and an alpha channel is dropped.
        rgb = pictures[:, [0, 0, 0]] if pictures.shape[1] == 1 else pictures[:, :3]
        starts = range(0, len(rgb), _BATCH)
        return np.concatenate(
            [self._encoder.of_pictures([*rgb[at : at + _BATCH]]) for at in starts]
        )

    def _suits(self, name: str, spec: Spec) -> bool:
        return spec.is_image


@dataclasses.dataclass(frozen=True)
class EmbedText(Embedding, Decoder):
    """Turns each text into the vector that a pretrained model gives for it."""

    _processor: ClassVar[str] = "AutoTokenizer"

    def __call__(self, texts: Sequence[str]) -> Array:
        known = _text_vectors.setdefault(self.weights, {})
        if len(known) > _MOST_REMEMBERED:
            known = _text_vectors[self.weights] = {}
        # Texts of like length need little padding.
        new = sorted((text for text in dict.fromkeys(texts) if text not in known), key=len)
        for start in range(0, len(new), _BATCH):
            batch = new[start : start + _BATCH]
            known.update(zip(batch, self._encoder.of_texts(batch).numpy(), strict=True))
        return np.stack([known[text] for text in texts])

    def _decode(self, column: pa.Array, spec: Spec) -> Array:
        coded = column.dictionary_encode()
        return self(coded.dictionary.to_pylist())[coded.indices.to_numpy()]

    def _suits(self, name: str, spec: Spec) -> bool:
        return spec.encoding == "text"


def save_with_run(connectors: Iterable[Any], storage: Storage, run: str) -> None:
    """Writes the models of these connectors into the run's folder, unless it has them."""
    for connector in connectors:
        if isinstance(connector, Embedding):
            path = _folder(run, connector.weights)
            if not pretrained.is_saved(storage, path):
                connector._encoder.save(storage, path)


def find_in_run(described: Iterable[Mapping[str, Any] | None], storage: Storage, run: str) -> None:
    """Registers the run's folder as the place to load these saved connectors' models from."""
    names = set(map(serialization.name_of, serialization.family(Embedding)))
    for each in described:
        if each and each.get("name") in names:
            weights = str((each.get("fields") or {}).get("weights"))
            pretrained.saved_copies[weights] = storage, _folder(run, weights)


def _folder(run: str, weights: str) -> str:
    return f"{run}/pretrained/{weights}"
