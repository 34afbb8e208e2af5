"""One step of acting as a function of tensors, with all history explicit. Exports trace this."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.connectors.base import Augmentation
from offline_rl.connectors.graph.chain import Chain, Steps
from offline_rl.connectors.graph.stage import Stage
from offline_rl.core import column_names
from offline_rl.core.specs import Spaces, Spec
from offline_rl.models.actions import ActionComponent, Distribution
from offline_rl.models.networks import PolicyNetwork

Tensors = dict[str, Tensor]
# Both belong to the step before: they are not known for the present one.
_LATE = ("action", "reward")


@dataclasses.dataclass(frozen=True)
class EnvSpec:
    """What the environment takes and gives."""

    actions: Spaces
    # Where they are known. They may differ from the data's by axes of length 1.
    observations: dict[str, Spec] = dataclasses.field(default_factory=dict)
    # Whether the data's continuous actions are in [-1, 1], to be stretched over `actions`.
    normalized: bool = False


def acting_keys(chain: Chain, model_inputs: Mapping[str, Spec]) -> dict[str, str]:
    return {n: key for n, key in chain.outputs.items() if n in model_inputs or n == "action_mask"}


def acting_stages(chain: Chain, model_inputs: Mapping[str, Spec]) -> list[Stage]:
    undone = [
        stage
        for name in column_names.under("action", chain.outputs)
        for stage in chain.inverses(name)
    ]
    stages = chain.stages_for(
        [*acting_keys(chain, model_inputs).values(), *(s.output for s in undone)]
    )
    return [stage for stage in stages if not isinstance(stage.connector, Augmentation)]


class Actor(nn.Module):
    """Its chain starts from arrays. Every episode starts from a state of all zeros."""

    def __init__(self, chain: Chain, network: PolicyNetwork, env_spec: EnvSpec) -> None:
        super().__init__()
        self.chain, self.network, self.env_spec = chain, network, env_spec
        self.keys = acting_keys(chain, network.trunk.encoder.specs)
        self.depths = {name: -span[0] for name, span in chain.reach(self.keys.values()).items()}
        self.bounds = nn.ModuleList(ActionComponent(space) for space in env_spec.actions.values())

    @property
    def input_specs(self) -> dict[str, Spec]:
        names = [
            name
            for name in self.chain.inputs
            if name in self.depths and column_names.root(name) != "action"
        ]
        return {
            name: self.env_spec.observations.get(name, self.chain.inputs[name]) for name in names
        }

    @property
    def state_specs(self) -> dict[str, Spec]:
        specs = {}
        for name, spec in self.chain.inputs.items():
            if rows := self.depths.get(name, 0) - (name == "reward" and name in self.depths):
                specs[f"history/{name}"] = Spec((rows, *spec.shape), spec.dtype)
        if any(self.depths.values()):
            specs["steps"] = Spec((), "int64")
        if memory := self.network.trunk.memory:
            specs["memory"] = Spec(((1 + memory.is_lstm) * memory.size,), "float32")
        return specs

    def forward(
        self, inputs: Tensors, state: Tensors, noise: Tensor | None = None
    ) -> tuple[Tensors, Tensors]:
        """The environment's action and the next state. With no `noise`, the action is greedy."""
        distribution, state = self.observe(inputs, state)
        return self.commit(
            distribution.mode() if noise is None else distribution.sample(noise), state
        )

    def model_inputs(self, inputs: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        """What the chain gives, and the state with these inputs in its history."""
        windows, state = {}, dict(state)
        for name in self.depths:
            history, spec = state.get(f"history/{name}"), self.chain.inputs[name]
            rows = [] if history is None else [history]
            if name in inputs:
                rows.append(inputs[name].reshape(-1, 1, *spec.shape).to(getattr(torch, spec.dtype)))
            windows[name] = torch.cat(rows, 1)
            if history is not None and name in inputs:
                state[f"history/{name}"] = windows[name][:, 1:]
        reader = _Recent(windows, state.get("steps"))
        if "steps" in state:
            state["steps"] = state["steps"] + 1
        return {name: self.chain.value(key, reader) for name, key in self.keys.items()}, state

    def observe(self, inputs: Tensors, state: Tensors) -> tuple[Distribution, Tensors]:
        values, state = self.model_inputs(inputs, state)
        features, memory = self.network.trunk.step(values, state.get("memory"))
        state |= {} if memory is None else {"memory": memory}
        return self.network.head(features, values.get("action_mask")), state

    def in_data_units(self, name: str, action: Tensor) -> Tensor:
        for stage in self.chain.inverses(name):
            action = stage.invert(action)
        return action

    def commit(self, chosen: Any, state: Tensors) -> tuple[Tensors, Tensors]:
        """Turns the model's action into the environment's, and remembers it."""
        parts = {
            n: self.in_data_units(n, part)
            for n, part in column_names.flatten("action", chosen).items()
        }
        actions = {}
        for name, component in zip(self.env_spec.actions, self.bounds, strict=True):
            assert isinstance(component, ActionComponent)
            flat = parts[name].reshape(-1, component.space.size)
            if component.space.discrete:
                actions[name] = component.shaped(flat.long())
            elif self.env_spec.normalized:
                actions[name] = component.from_unit(flat)
            else:
                actions[name] = component.shaped(flat.float().clamp(component.low, component.high))
        return actions, self.remember(parts, state)

    def remember(self, actions: Tensors, state: Tensors) -> Tensors:
        state = dict(state)
        for name, action in actions.items():
            if (history := state.get(f"history/{name}")) is not None:
                newest = action[:, None].to(history.dtype)
                state[f"history/{name}"] = torch.cat([history[:, 1:], newest], 1)
        return state


@dataclasses.dataclass
class _Recent:
    """The last few steps of each environment, as the chain reads them."""

    windows: Tensors
    steps: Tensor | None

    def holds(self, key: str) -> bool:
        return key in self.windows

    def stored(self, key: str, offsets: Steps) -> Tensor:
        window = self.windows[key]
        now = window.shape[1] - (column_names.root(key) not in _LATE)
        values = torch.stack([window[:, now + offset] for offset in offsets], 1)
        # The history starts as zeros. Only a reward given at the first step needs removing.
        return self.padded(values, offsets) if key == "reward" else values

    def padded(self, values: Tensor, offsets: Steps) -> Tensor:
        if self.steps is None or min(offsets) >= 0:
            return values
        begun = torch.stack([self.steps >= -offset for offset in offsets], 1)
        begun = begun.reshape(-1, len(offsets), *[1] * (values.ndim - 2))
        return torch.where(begun, values, torch.zeros_like(values))

    def draws(self, stage: Stage) -> None:
        return None
