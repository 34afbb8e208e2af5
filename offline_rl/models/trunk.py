"""The layers before a network's head: an encoder, dense layers and an optional recurrent core."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from offline_rl.core import column_names
from offline_rl.core.specs import Spaces, Spec
from offline_rl.models.config import Model
from offline_rl.models.encoders import Encoder
from offline_rl.models.mlp import mlp


class RecurrentCore(nn.Module):
    """An LSTM or a GRU. Its state is one vector: an LSTM's is h, then c."""

    def __init__(self, kind: str, features: int, size: int) -> None:
        super().__init__()
        self.is_lstm = kind == "lstm"
        self.size = size
        self.state_size = 2 * size if self.is_lstm else size
        rnn_class = nn.LSTM if self.is_lstm else nn.GRU
        self.rnn = rnn_class(features, size, batch_first=True)
        with torch.no_grad():
            # Biases the LSTM's forget gate, or the GRU's update gate, towards keeping the state.
            self.rnn.get_parameter("bias_hh_l0")[size : 2 * size] += 2

    def forward(self, features: Tensor, state: Tensor | None) -> Tensor:
        """Maps `[B, T, F]` to `[B, T, size]`, from a `[B, state_size]` state or from zeros."""
        outputs, _ = self.run(features, state)
        return outputs

    def run(self, features: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """As `forward`, with the state after the last step."""
        initial: Any = None
        if state is not None:
            parts = tuple(part[None].contiguous() for part in state.split(self.size, -1))
            initial = parts if self.is_lstm else parts[0]
        with torch.autocast(features.device.type, enabled=False):
            outputs, last = self.rnn(features.float(), initial)
        return outputs, (torch.cat(last, -1) if self.is_lstm else last)[0]

    def step(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Returns one step's output and the next state.

        It uses only plain operations, which every export format has.
        """
        input_weight, state_weight, input_bias, state_bias = self.rnn.parameters()
        h = state[:, : self.size]
        from_input = linear(features, input_weight, input_bias)
        from_state = linear(h, state_weight, state_bias)
        gates = from_input + from_state
        if self.is_lstm:
            input_gate, forget_gate, candidate, output_gate = gates.split(self.size, 1)
            kept = forget_gate.sigmoid() * state[:, self.size :]
            c = kept + input_gate.sigmoid() * candidate.tanh()
            h = output_gate.sigmoid() * c.tanh()
            return h, torch.cat([h, c], 1)
        reset_gate, update_gate, _ = gates.sigmoid().split(self.size, 1)
        last_third = slice(2 * self.size, None)
        candidate = (from_input[:, last_third] + reset_gate * from_state[:, last_third]).tanh()
        h = (1 - update_gate) * candidate + update_gate * h
        return h, h


class Trunk(nn.Module):
    """Maps a batch to `width` features for each step.

    With `layers=False` the caller applies the `hidden` layers itself, so they are left out here
    unless a recurrent core follows them.
    """

    def __init__(
        self, model: Model, specs: Mapping[str, Spec], actions: Spaces, layers: bool = True
    ) -> None:
        super().__init__()
        self.encoder = Encoder(model, specs, actions)
        self._specs = self.encoder.specs
        self._roots = list(dict.fromkeys(map(column_names.root, specs)))
        self.hidden = _default_hidden(self.encoder) if model.hidden is None else model.hidden
        hidden = self.hidden if layers or model.memory else ()
        self.dense = mlp(self.encoder.width, hidden)
        dense_width = hidden[-1] if hidden else self.encoder.width
        self.memory = (
            RecurrentCore(model.memory, dense_width, model.memory_size) if model.memory else None
        )
        self.width = model.memory_size if model.memory else dense_width

    def forward(self, batch: Mapping[str, Any], at: str = "") -> Tensor:
        """Returns `[B, width]`, or `[B, T, width]` for a batch of sequences.

        `at` names a view, such as "next" for `next_obs`. For sequences, "last" gives
        `[B, 1, width]`.
        """
        prefix = f"{at}_" if at else ""
        inputs = self._inputs(batch, prefix)
        if self._has_time_axis(inputs):
            return self._over_time(batch, inputs, at)
        features: Tensor = self.dense(self.encoder(inputs))
        return features

    def _over_time(self, batch: Mapping[str, Any], inputs: dict[str, Tensor], at: str) -> Tensor:
        if at == "next" and self.memory is not None:
            # The recurrent layer has to have seen the first observation as well.
            current = self._inputs(batch, "")
            from_first = {
                name: torch.cat([current[name][:, :1], values], 1)
                for name, values in inputs.items()
            }
            return self._sequence_features(from_first, batch.get("state_in"))[:, 1:]

        features = self._sequence_features(
            inputs, batch.get(f"{at}_state_in" if at else "state_in")
        )
        if at == "last":
            return features.take_along_dim(batch["last_index"][:, None, None], 1)
        return features

    def step(
        self, inputs: Mapping[str, Tensor], state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """For acting: one step's `[N, width]` features, and the next recurrent state if any."""
        features = self.dense(self.encoder(inputs))
        if self.memory is None or state is None:
            return features, None
        return self.memory.step(features, state)

    def _inputs(self, batch: Mapping[str, Any], prefix: str) -> dict[str, Tensor]:
        """The encoder's inputs by flat name, from the batch's entries that have this prefix."""
        inputs: dict[str, Tensor] = {}
        for root in self._roots:
            # A condition, such as the goal, is the same for `obs` and `next_obs`, so has no prefix.
            name = root if root in self.encoder.conditions else prefix + root
            inputs |= column_names.flatten(root, batch[name])
        return {name: inputs[name] for name in self._specs}

    def _has_time_axis(self, inputs: Mapping[str, Tensor]) -> bool:
        name, spec = next(iter(self._specs.items()))
        return inputs[name].ndim != len(spec.shape) + 1

    def _sequence_features(self, inputs: Mapping[str, Tensor], states: Tensor | None) -> Tensor:
        """Maps `[B, T, ...]` inputs to `[B, T, width]`, starting from the first of `states`."""
        batch_and_time = next(iter(inputs.values())).shape[:2]
        steps = {name: values.flatten(0, 1) for name, values in inputs.items()}
        features: Tensor = self.dense(self.encoder(steps)).unflatten(0, batch_and_time)
        if self.memory is None:
            return features
        initial_state = None if states is None else states[:, 0]
        return self.memory(features, initial_state)


def _default_hidden(encoder: Encoder) -> tuple[int, ...]:
    if encoder.own is not None:
        return ()
    if encoder.pictures:
        return (512,)
    return (256, 256)
