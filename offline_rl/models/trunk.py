"""What all of an algorithm's networks begin with: encoder, dense layers, memory."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from offline_rl.core import column_names
from offline_rl.core.specs import Spaces, Spec
from offline_rl.models.config import Model
from offline_rl.models.dense import dense
from offline_rl.models.encoders import Encoder


class RecurrentCore(nn.Module):
    """An LSTM or a GRU. Its state is one vector: an LSTM's is h, then c."""

    def __init__(self, kind: str, features: int, size: int) -> None:
        super().__init__()
        self.is_lstm, self.size = kind == "lstm", size
        self.rnn = (nn.LSTM if self.is_lstm else nn.GRU)(features, size, batch_first=True)
        with torch.no_grad():
            # The second gate of both keeps the old state. Open at first, it lets early cues last.
            self.rnn.get_parameter("bias_hh_l0")[size : 2 * size] += 2

    def forward(self, features: Tensor, state: Tensor | None) -> Tensor:
        start: Any = None
        if state is not None:
            start = tuple(part[None].contiguous() for part in state.split(self.size, -1))
            start = start if self.is_lstm else start[0]
        with torch.autocast(features.device.type, enabled=False):
            outputs: Tensor = self.rnn(features.float(), start)[0]
        return outputs

    def step(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step in plain operations, which every export format has."""
        input_weight, state_weight, input_bias, state_bias = self.rnn.parameters()
        h = state[:, : self.size]
        new, old = linear(features, input_weight, input_bias), linear(h, state_weight, state_bias)
        if self.is_lstm:
            write, keep, value, show = (new + old).split(self.size, 1)
            c = keep.sigmoid() * state[:, self.size :] + write.sigmoid() * value.tanh()
            h = show.sigmoid() * c.tanh()
            return h, torch.cat([h, c], 1)
        reset, keep, _ = (new + old).sigmoid().split(self.size, 1)
        value = (new[:, 2 * self.size :] + reset * old[:, 2 * self.size :]).tanh()
        h = (1 - keep) * value + keep * h
        return h, h


class Trunk(nn.Module):
    def __init__(
        self, model: Model, specs: Mapping[str, Spec], actions: Spaces, layers: bool = True
    ) -> None:
        super().__init__()
        self.encoder = Encoder(model, specs, actions)
        usual = (
            () if self.encoder.own is not None else (512,) if self.encoder.pictures else (256, 256)
        )
        self.hidden = usual if model.hidden is None else model.hidden
        hidden = self.hidden if layers or model.memory else ()
        self.dense = dense(self.encoder.width, hidden)
        self.width = hidden[-1] if hidden else self.encoder.width
        self.memory = (
            RecurrentCore(model.memory, self.width, model.memory_size) if model.memory else None
        )
        self.width = model.memory_size if model.memory else self.width

    def forward(self, batch: Mapping[str, Any], at: str = "") -> Tensor:
        """Features for each step. `at` is "next" for `next_obs`, or "last" for `last_obs`."""
        prefix = f"{at}_" if at else ""
        inputs, state = self._inputs(batch, prefix), batch.get(prefix + "state_in")
        name, spec = next(iter(self.encoder.specs.items()))
        if inputs[name].ndim == len(spec.shape) + 1:
            return self.dense(self.encoder(inputs))
        continues = at == "next" and self.memory is not None
        if continues:
            # The memory has to have seen the first observation as well.
            first, state = self._inputs(batch, ""), batch.get("state_in")
            inputs = {n: torch.cat([first[n][:, :1], values], 1) for n, values in inputs.items()}
        steps = {n: values.flatten(0, 1) for n, values in inputs.items()}
        features: Tensor = self.dense(self.encoder(steps)).unflatten(0, inputs[name].shape[:2])
        if self.memory is not None:
            features = self.memory(features, None if state is None else state[:, 0])
        if at == "last":
            return features.take_along_dim(batch["last_index"][:, None, None], 1)
        return features[:, 1:] if continues else features

    def step(
        self, inputs: Mapping[str, Tensor], state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        features = self.dense(self.encoder(inputs))
        if self.memory is None or state is None:
            return features, None
        return self.memory.step(features, state)

    def _inputs(self, batch: Mapping[str, Any], prefix: str) -> dict[str, Tensor]:
        inputs: dict[str, Tensor] = {}
        for root in dict.fromkeys(map(column_names.root, self.encoder.specs)):
            inputs |= column_names.flatten(root, batch[prefix + root])
        return {name: inputs[name] for name in self.encoder.specs}
