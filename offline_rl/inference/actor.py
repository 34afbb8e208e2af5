"""One step of acting as a function of tensors, with all history explicit. Exports trace this."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from offline_rl.connectors.base import Augmentation
from offline_rl.connectors.graph.chain import Chain, StepReader, Steps
from offline_rl.connectors.graph.stage import Stage, as_tuple
from offline_rl.core import column_names
from offline_rl.core.specs import Spaces, Spec
from offline_rl.models.action_rules import ActionRule
from offline_rl.models.actions import ActionComponent
from offline_rl.models.base import Network
from offline_rl.models.networks import PolicyNetwork

Tensors = dict[str, Tensor]
# These are not known for the present step, so their latest values are the previous step's.
_KNOWN_A_STEP_LATE = ("action", "reward")


@dataclasses.dataclass(frozen=True)
class EnvSpec:
    """The environment's action spaces and observation specs."""

    actions: Spaces
    # Empty if they are not known. They may differ from the data's by axes of length 1.
    observations: dict[str, Spec] = dataclasses.field(default_factory=dict)
    # Whether the data's continuous actions are in [-1, 1], to be stretched over `actions`.
    normalized: bool = False
    # A fixed action mask, which forbids the choices that never occur in the data.
    allowed: tuple[bool, ...] | None = None


def zeros(specs: Mapping[str, Spec], count: int, device: torch.device | None = None) -> Tensors:
    """For each spec, `count` rows of zeros."""
    return {
        name: torch.zeros((count, *spec.shape), dtype=getattr(torch, spec.dtype), device=device)
        for name, spec in specs.items()
    }


def acting_keys(chain: Chain, model_inputs: Mapping[str, Spec]) -> dict[str, str]:
    """The chain's key for each column that acting needs: the model's inputs and the action mask."""
    return {
        name: key
        for name, key in chain.outputs.items()
        if name in model_inputs or name == "action_mask"
    }


def undoing_stages(chain: Chain) -> list[Stage]:
    """The stages whose inverses map a model's actions back to the data's units."""
    names = column_names.under("action", chain.outputs)
    return [stage for name in names for stage in chain.inverses(name)]


def acting_stages(chain: Chain, model_inputs: Mapping[str, Spec]) -> list[Stage]:
    """The stages that acting runs: those for the model's inputs, and those undone on actions."""
    keys = list(acting_keys(chain, model_inputs).values())
    keys += [stage.output for stage in undoing_stages(chain)]
    stages = chain.stages_for(keys)
    return [stage for stage in stages if not isinstance(stage.connector, Augmentation)]


def as_condition(condition: str, name: str) -> str:
    """The actor's input for an observation column of a condition: `goal/arm` for `obs/arm`."""
    return condition + name.removeprefix("obs")


def _memory_name(network: str) -> str:
    return "memory" if network == "policy" else f"memory/{network}"


class Observed(NamedTuple):
    """The networks' outputs for one step, before an action is chosen."""

    # By network, as `Network.from_features` gives it. That of `policy` is a distribution.
    outputs: dict[str, Any]
    history: StepReader
    state: Tensors
    mask: Tensor | None


class Actor(nn.Module):
    """A chain and a policy's networks as one function: `(inputs, state) -> (actions, next state)`.

    Its chain starts from decoded arrays. Every tensor has a row for each environment, and every
    episode starts from a state of all zeros. If the policy gives chunks of actions, the first
    `play` of a chunk are returned over as many calls, and then a new chunk is chosen.
    """

    def __init__(
        self,
        chain: Chain,
        networks: Mapping[str, Network],
        rule: ActionRule,
        env_spec: EnvSpec,
        play: int = 1,
    ) -> None:
        super().__init__()
        self.device = next(networks["policy"].parameters()).device
        self.chain = chain.to(self.device)
        self.networks: Any = nn.ModuleDict(networks)
        self.rule = rule
        self.env_spec = env_spec
        encoder = self.network.trunk.encoder
        self.keys = acting_keys(chain, encoder.specs)
        self.conditions = [root.removesuffix("_obs") for root in encoder.conditions]
        self.play = play
        # For each input column that acting reads: how many steps back it looks.
        self.depths = {
            name: -offsets.earliest for name, offsets in chain.reach(self.keys.values()).items()
        }
        for stage in undoing_stages(chain):
            for key, offsets in stage.inverse_inputs:
                for name, reach in chain.reach([key]).items():
                    depth = -reach.earliest - min(as_tuple(offsets))
                    self.depths[name] = max(depth, self.depths.get(name, 0))
        self.bounds: Any = nn.ModuleList(map(ActionComponent, env_spec.actions.values()))
        self.bounds.to(self.device)
        self.allowed: Tensor | None
        allowed = env_spec.allowed and torch.tensor(env_spec.allowed, device=self.device)
        self.register_buffer("allowed", allowed, persistent=False)  # type: ignore[arg-type]

    @property
    def network(self) -> PolicyNetwork:
        """The network called `policy`."""
        network: PolicyNetwork = self.networks["policy"]
        return network

    @property
    def has_probabilities(self) -> bool:
        """Whether the action is a draw from the distribution that `network` gives for one step."""
        is_usual = type(self.rule) is ActionRule
        return is_usual and self.network.head.has_density and not self.chain.chunk

    @property
    def has_env_probabilities(self) -> bool:
        """Whether it has probabilities of the played action, which no connector may then change."""
        return self.has_probabilities and not undoing_stages(self.chain)

    @property
    def input_specs(self) -> dict[str, Spec]:
        """The columns that the caller gives at each step. The actor remembers its own actions."""
        specs = {}
        for name, spec in self.chain.inputs.items():
            if name in self.depths and column_names.root(name) != "action":
                specs[name] = self.env_spec.observations.get(name, spec)
        for condition in self.conditions:
            observed = column_names.of_condition(specs)
            specs |= {as_condition(condition, name): specs[name] for name in observed}
        return specs

    @property
    def state_specs(self) -> dict[str, Spec]:
        """The state's tensors, of which each is there only if it is needed.

        `history/NAME` is a column's recent steps, `steps` counts the episode's steps so far,
        `memory` is the recurrent state, and `queue/NAME` has a chunk's next actions, of which
        `queued` are still to be played.
        """
        specs = {}
        for name, spec in self.chain.inputs.items():
            if name not in self.depths:
                continue
            # The previous step's reward comes as an input, so it needs no row in the history.
            rows = self.depths[name] - 1 if name == "reward" else self.depths[name]
            if rows:
                specs[f"history/{name}"] = Spec((rows, *spec.shape), spec.dtype)
        if any(self.depths.values()):
            specs["steps"] = Spec((), "int64")
        for name, network in self.networks.items():
            if network.trunk.memory is not None:
                specs[_memory_name(name)] = Spec((network.trunk.memory.state_size,), "float32")
        if self.play > 1:
            for name in self.env_spec.actions:
                spec = self.chain.inputs[name]
                specs[f"queue/{name}"] = Spec((self.play - 1, *spec.shape), self._queue_type(name))
            specs["queued"] = Spec((), "int64")
        return specs

    @property
    def noise_spec(self) -> Spec | None:
        """For a policy that always samples: the standard normal noise that it takes."""
        shape = self.rule.noise_shape(self.network.head)
        return None if shape is None else Spec(shape, "float32")

    def noise(self, count: int, greedy: bool, generator: torch.Generator) -> Tensor | None:
        """The rule's random input for `count` environments, normal or uniform. None if greedy."""
        if self.noise_spec is not None:
            return torch.randn((count, *self.noise_spec.shape), generator=generator)
        if greedy:
            return None
        shape = (count, *self.network.head.uniform_shape)
        return torch.rand(shape, generator=generator).clamp(1e-6, 1 - 1e-6)

    def forward(
        self, inputs: Tensors, state: Tensors, noise: Tensor | None = None
    ) -> tuple[Tensors, Tensors]:
        """The environment's action and the next state. With no `noise`, the action is greedy."""
        if self._only_plays_queue(state):
            _, state = self._with_inputs(inputs, state)
            return self._commit(*self._pop(None, state))
        return self.choose(self.observe(inputs, state), noise)

    def model_inputs(self, inputs: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        """Runs the chain. Returns its outputs, and the state with `inputs` in its history."""
        reader, state = self._with_inputs(inputs, state)
        return self._values(reader), state

    def observe(
        self, inputs: Tensors, state: Tensors, critics: Mapping[str, Network] | None = None
    ) -> Observed:
        """Runs the chain and the networks, and any `critics` beside those."""
        reader, state = self._with_inputs(inputs, state)
        values = self._values(reader)
        for condition in self.conditions:
            values |= self._condition_values(condition, inputs, state)
        mask = values.get("action_mask", self.allowed)
        outputs = {}
        for name, network in {**self.networks, **(critics or {})}.items():
            features, memory = network.trunk.step(values, state.get(_memory_name(name)))
            if memory is not None:
                state[_memory_name(name)] = memory
            outputs[name] = network.from_features(features, mask)
        return Observed(outputs, reader, state, mask)

    def choose(self, observed: Observed, noise: Tensor | None) -> tuple[Tensors, Tensors]:
        """Applies the action rule, and turns its action or chunk into the environment's action."""
        outputs, history, state, _ = observed
        parts = column_names.flatten("action", self.rule.choose(outputs, self.network.head, noise))
        actions = {name: self.chain.undone(name, parts[name], history) for name in parts}
        if self.chain.chunk:
            actions, state = self._pop(actions, state)
        return self._commit(actions, state)

    def _with_inputs(self, inputs: Tensors, state: Tensors) -> tuple[StepReader, Tensors]:
        """A reader over the history and this step's inputs, and the state that includes them."""
        state = dict(state)
        windows = {}
        for name in self.depths:
            history = state.get(f"history/{name}")
            rows = [] if history is None else [history]
            if name in inputs:
                spec = self.chain.inputs[name]
                newest = inputs[name].reshape(-1, 1, *spec.shape)
                rows.append(newest.to(getattr(torch, spec.dtype)))
            windows[name] = torch.cat(rows, 1)
            if history is not None and name in inputs:
                state[f"history/{name}"] = windows[name][:, 1:]
        reader = _HistoryReader(windows, state.get("steps"))
        if "steps" in state:
            state["steps"] = state["steps"] + 1
        return reader, state

    def _values(self, reader: StepReader) -> Tensors:
        return {name: self.chain.value(key, reader) for name, key in self.keys.items()}

    def _condition_values(self, condition: str, inputs: Tensors, state: Tensors) -> Tensors:
        """Runs the chain on a condition, as on the first observation of an episode."""
        names = column_names.of_condition(inputs)
        given = {name: inputs[as_condition(condition, name)] for name in names}
        no_history = {name: torch.zeros_like(values) for name, values in state.items()}
        reader, _ = self._with_inputs(inputs | given, no_history)
        names = column_names.of_condition(self.keys)
        return {f"{condition}_{name}": self.chain.value(self.keys[name], reader) for name in names}

    def _queue_type(self, name: str) -> str:
        return "int64" if self.env_spec.actions[name].discrete else "float32"

    def _only_plays_queue(self, state: Tensors) -> bool:
        """Whether all environments have a queued action, so that the networks can be skipped.

        They cannot be if a recurrent state needs updating, or in an export, which is one graph.
        """
        if self.play == 1 or "memory" in state or torch.compiler.is_exporting():
            return False
        return bool(state["queued"].all())

    def _pop(self, chunks: Tensors | None, state: Tensors) -> tuple[Tensors, Tensors]:
        """Each environment's next action: from its queue, or if that is empty from its chunk."""
        if chunks is not None and self.play == 1:
            return {name: chunk[:, 0] for name, chunk in chunks.items()}, state
        state = dict(state)
        is_empty = state["queued"] == 0
        actions = {}
        for name in self.env_spec.actions:
            queue = state[f"queue/{name}"]
            coming = torch.cat([queue, torch.zeros_like(queue[:, :1])], 1)
            if chunks is not None:
                new = chunks[name][:, : self.play].to(queue.dtype)
                other_axes = [1] * (new.ndim - 1)
                coming = torch.where(is_empty.reshape(-1, *other_axes), new, coming)
            actions[name] = coming[:, 0]
            state[f"queue/{name}"] = coming[:, 1:]
        state["queued"] = torch.where(is_empty, self.play, state["queued"]) - 1
        return actions, state

    def _commit(self, actions: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        """Turns actions in the data's units into the environment's, and remembers them."""
        return self.in_env_space(actions), self.remember(actions, state)

    def in_env_space(self, actions: Tensors) -> Tensors:
        env_actions = {}
        for name, component in zip(self.env_spec.actions, self.bounds, strict=True):
            env_actions[name] = self._in_env_space(component, actions[name])
        return env_actions

    def _in_env_space(self, component: ActionComponent, action: Tensor) -> Tensor:
        """Gives an action in the data's units the environment's shape, type and bounds."""
        flat = action.reshape(-1, component.space.size)
        if component.space.discrete:
            return component.shaped(flat.long())
        if self.env_spec.normalized:
            return component.from_unit(flat)
        return component.shaped(flat.float().clamp(component.low, component.high))

    def remember(self, actions: Tensors, state: Tensors) -> Tensors:
        """Returns the state with these actions, in the data's units, in its history."""
        state = dict(state)
        for name, action in actions.items():
            history = state.get(f"history/{name}")
            if history is not None:
                newest = action[:, None].to(history.dtype)
                state[f"history/{name}"] = torch.cat([history[:, 1:], newest], 1)
        return state


@dataclasses.dataclass
class _HistoryReader:
    """A `StepReader` over the last few steps of each environment."""

    # For each column, `[N, recent steps, ...]` with the oldest first.
    windows: Tensors
    # `[N]`: how many steps each episode has had before this one.
    steps: Tensor | None

    def holds(self, key: str) -> bool:
        return key in self.windows

    def stored(self, key: str, offsets: Steps) -> Tensor:
        window = self.windows[key]
        newest = window.shape[1] - 1
        now = newest + 1 if column_names.root(key) in _KNOWN_A_STEP_LATE else newest
        values = torch.stack([window[:, now + offset] for offset in offsets], 1)
        # The history starts as zeros. Only a reward given at the first step needs removing.
        return self.padded(values, offsets) if key == "reward" else values

    def padded(self, values: Tensor, offsets: Steps) -> Tensor:
        if self.steps is None or min(offsets) >= 0:
            return values
        in_episode = torch.stack([self.steps >= -offset for offset in offsets], 1)
        feature_axes = [1] * (values.ndim - 2)
        in_episode = in_episode.reshape(-1, len(offsets), *feature_axes)
        return torch.where(in_episode, values, torch.zeros_like(values))

    def draws(self, stage: Stage) -> None:
        return None
