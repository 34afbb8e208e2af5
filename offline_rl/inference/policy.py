"""`Policy`, which maps an environment's observations to its actions and keeps the history."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from offline_rl.core import column_names
from offline_rl.core.errors import UserError
from offline_rl.core.memory import budget_bytes
from offline_rl.core.specs import Array, Spec, squeezed
from offline_rl.core.terminal import lines
from offline_rl.inference.actor import Actor, Tensors, as_condition, zeros
from offline_rl.inference.critic import Critic
from offline_rl.inference.features import Features
from offline_rl.inference.provenance import Provenance


class Policy:
    """A trained policy with its connectors. Get one from `load_policy` or from `train`."""

    def __init__(
        self,
        actor: Actor,
        env: str | None = None,
        features: Features | None = None,
        critic: Critic | None = None,
    ) -> None:
        self._actor = actor.eval()
        self._env = env
        self._features = features or Features()
        self._critic = critic
        self._provenance = Provenance()
        specs = actor.input_specs
        self._inputs = {
            name: spec
            for name, spec in specs.items()
            if column_names.root(name) not in actor.conditions
        }
        # The keywords of `act` that it needs.
        self._extra_names = {column_names.root(name) for name in specs} - {"obs", "reward"}
        self._text_decoders = self._features.text_decoders(actor.chain.connectors)
        self._state: Tensors = {}
        self._generator = torch.Generator().manual_seed(0)

    def __repr__(self) -> str:
        labels = self._features.labels
        spaces = self._actor.env_spec.actions
        actions = ", ".join(f"{name}: {labels.get(name, space)}" for name, space in spaces.items())
        return lines([f"Policy giving {actions}, through this chain:", self._actor.chain])

    def reset(self, done: Any = None, *, seed: int | None = None) -> None:
        """Starts a new episode: in every environment, or in those for which `done` is true.

        `seed` restarts the randomness of sampled actions.
        """
        if seed is not None:
            self._generator.manual_seed(seed)
        if done is None or not self._state:
            self._state = {}
            return
        ended = torch.from_numpy(np.array(done).reshape(-1))
        count = _row_count(self._state)
        if ended.dtype != torch.bool or len(ended) != count:
            raise UserError(
                f"done needs one true or false for each of {count} environments: {done}."
            )
        rows = ended.nonzero()[:, 0].to(self._actor.device)
        self._state = {name: value.index_fill(0, rows, 0) for name, value in self._state.items()}

    def act(self, obs: Any, *, reward: Any = None, greedy: bool = True, **extras: Any) -> Any:
        """The action for one observation, or the actions for a batch from a vector environment.

        If the data was a table, `obs` may be a dict or a DataFrame with its column names.
        `reward` is the last action's, for a chain with `PrevActionReward`. `extras` are other
        columns that the chain reads, such as `action_mask`, and the `goal` of a policy that was
        trained with goals. A `Flow` policy always samples: from
        the seed of `reset`, or from `noise=`, which is what its export takes.
        """
        given_noise = extras.pop("noise", None) if self._actor.noise_spec else None
        inputs, batched = self._checked_inputs(obs, reward, extras)
        noise = self._noise(_row_count(inputs), greedy, given_noise)
        with torch.no_grad():
            actions, self._state = self._actor(inputs, self._state_for(inputs), noise)
        return self._for_env(actions, batched)

    def _sample(
        self, obs: Any, reward: Any, extras: dict[str, Any], added_noise: float
    ) -> tuple[Any, Any]:
        """`act(greedy=False)` with a wider distribution, and that distribution."""
        inputs, batched = self._checked_inputs(obs, reward, extras)
        noise = self._noise(_row_count(inputs), False, None)
        with torch.no_grad():
            observed = self._actor.observe(inputs, self._state_for(inputs))
            observed.outputs["policy"].widen(added_noise)
            actions, self._state = self._actor.choose(observed, noise)
        return self._for_env(actions, batched), observed.outputs["policy"]

    def _was_played(self, actions: Mapping[str, Array]) -> None:
        """Puts the actions that exploring played in the history, in the place of those chosen."""
        if not any(f"history/{name}" in self._state for name in actions):
            return
        for name, rows in self._as_logged(actions).items():
            if (history := self._state.get(f"history/{name}")) is not None:
                newest = rows[:, None].to(history)
                self._state[f"history/{name}"] = torch.cat([history[:, :-1], newest], 1)

    @torch.no_grad()
    def _log_prob(self, distribution: Any, action: Mapping[str, Array]) -> float:
        """The log-probability of one action, given by column name in the environment's units."""
        logged = self._as_logged({name: value[None] for name, value in action.items()})
        log_prob = distribution.log_prob(column_names.nest("action", logged), clip=False)
        stretched = self._actor.bounds if self._actor.env_spec.normalized else ()
        return float(
            log_prob - sum(each.radius.log().sum() for each in stretched if not each.space.discrete)
        )

    def _as_logged(self, actions: Mapping[str, Array]) -> Tensors:
        """The inverse of `_for_env`: rows of the environment's actions, as the chain takes them."""
        logged = {}
        actor = self._actor
        for name, component in zip(actor.env_spec.actions, actor.bounds, strict=True):
            vocabulary = self._features.labels.get(name)
            rows = torch.tensor(vocabulary.encode(actions[name]) if vocabulary else actions[name])
            if actor.env_spec.normalized and not component.space.discrete:
                rows = component.to_unit(rows.to(actor.device)).cpu()
            logged[name] = rows.reshape(-1, *actor.chain.inputs[name].shape)
        return logged

    def values(self, obs: Any, *, reward: Any = None, **extras: Any) -> Any:
        """The critic's expected return: for each choice of a discrete action, or else the state's.

        It takes what `act` takes, and leaves the episode as it is. Values are in the units of the
        logged rewards, discounted by the algorithm's `gamma`. Choices are in order, and labels
        sorted. One that is masked out, or was never logged, has NaN.
        """
        critic = self._required_critic()
        if any(network.trunk.memory for network in critic.networks.values()):
            raise UserError("A recurrent critic needs whole episodes. Use predict(values=True).")
        inputs, batched = self._checked_inputs(obs, reward, extras)
        count = _row_count(inputs)
        state = self._state_for(inputs) if self._actor.state_specs else {}
        noise = self._actor.noise(count, True, torch.Generator().manual_seed(0))
        with torch.no_grad():
            observed = self._actor.observe(inputs, state, critic.networks)
            chosen = self._actor.rule.choose(observed.outputs, self._actor.network.head, noise)
            values = critic.values(observed.outputs, chosen, observed.mask).numpy()
        return values if batched else values[0]

    def predict(
        self,
        table: Any,
        *,
        values: bool = False,
        memory_budget: int | str | None = None,
        progress: bool = True,
        **options: Any,
    ) -> Any:
        """Each row's greedy `action`, and its `probability_CHOICE`s, beside the row's own keys.

        `table` is a pandas, Polars or Arrow table, which gives one of its kind, or files, which
        give an Arrow table. The rows keep their order, and any order gives the same history. They
        are read as the run read its own, unless `options` has other keywords of `read`.
        `values` adds what `Policy.values` gives, as `value_CHOICE`s or as `value`.
        """
        from offline_rl.inference.predicting import predict

        budget = budget_bytes(memory_budget)
        critic = self._required_critic() if values else None
        return predict(
            self._actor, self._features, critic, self._provenance, table, options, budget, progress
        )

    def _new_player(self) -> "Policy":
        """A policy that shares these weights, but has its own episode state and no critic."""
        return Policy(self._actor, self._env, self._features)

    def _required_critic(self) -> Critic:
        if self._critic is None:
            raise UserError(
                "This policy has no critic to give values. Train IQL, which has one. A run from "
                "before critics were saved gets its own when you resume it for one more step."
            )
        return self._critic

    def _checked_inputs(
        self, obs: Any, reward: Any, extras: dict[str, Any]
    ) -> tuple[Tensors, bool]:
        """The actor's inputs on its device, and whether a batch came."""
        if unused := [name for name in extras if name not in self._extra_names]:
            known = ", ".join(f"{name}=" for name in ["reward", "greedy", *self._extra_names])
            raise UserError(f"This policy's act() takes no {unused[0]}=. It takes {known}.")
        conditions = {name: extras.pop(name, None) for name in self._actor.conditions}
        inputs, batched = self._tensors(self._inputs, obs, reward, extras)
        count = _row_count(inputs)
        for name, value in conditions.items():
            inputs |= self._condition_tensors(name, value, count)
        return {name: each.to(self._actor.device) for name, each in inputs.items()}, batched

    def _noise(self, count: int, greedy: bool, given: Any) -> torch.Tensor | None:
        """The actor's noise: new, unless the caller has `given` it."""
        spec, device = self._actor.noise_spec, self._actor.device
        if spec is None or given is None:
            drawn = self._actor.noise(count, greedy, self._generator)
            return None if drawn is None else drawn.to(device)
        noise = torch.tensor(np.asarray(given), dtype=torch.float32)
        if squeezed(noise.shape) != squeezed((count, *spec.shape)):
            raise UserError(f"noise needs shape {[count, *spec.shape]}, not {[*noise.shape]}.")
        return noise.reshape(count, *spec.shape).to(device)

    def _state_for(self, inputs: Tensors) -> Tensors:
        """The state of the episodes under way, or a new one with a row for each observation."""
        count = _row_count(inputs)
        if not self._state:
            return zeros(self._actor.state_specs, count, self._actor.device)
        if _row_count(self._state) != count:
            raise UserError(
                f"The policy is in the middle of {_row_count(self._state)} episodes, but got "
                f"{count} observations. Call reset() first."
            )
        return self._state

    def _at_first_step(self) -> bool:
        """Whether no environment has taken a step in its episode yet."""
        steps = self._state.get("steps")
        return steps is None or not steps.any()

    def _condition_tensors(self, condition: str, value: Any, count: int) -> Tensors:
        """The actor's inputs for a condition such as a goal, given once or for each environment."""
        if value is None:
            raise UserError(f"The policy needs a {condition}. Pass act(obs, {condition}=...).")
        specs = {name: self._inputs[name] for name in column_names.of_condition(self._inputs)}
        is_part = column_names.under(column_names.ACHIEVED_GOAL, specs)
        if is_part and not (isinstance(value, Mapping) and "achieved_goal" in value):
            value = {"achieved_goal": value}
        tensors, _ = self._tensors(specs, value, None, {})
        if _row_count(tensors) not in (1, count):
            raise UserError(f"Give one {condition}, or one for each of the {count} observations.")
        return {
            as_condition(condition, name): values.expand(count, *values.shape[1:])
            for name, values in tensors.items()
        }

    def _tensors(
        self, specs: Mapping[str, Spec], obs: Any, reward: Any, extras: Mapping[str, Any]
    ) -> tuple[Tensors, bool]:
        """Checks the arguments of `act`. Returns the actor's inputs, and whether a batch came."""
        given = self._by_column(obs, reward, extras)
        inputs: Tensors = {}
        batched = False
        # What is not given comes last, since it takes its length from the others.
        for name in sorted(specs, key=lambda name: name == "reward" or name not in given):
            if name == "reward" and reward is None and self._at_first_step():
                inputs[name] = torch.zeros(_row_count(inputs))
                continue
            implied = self._features.implied_code(name)
            if name not in given and implied is not None and inputs:
                inputs[name] = torch.full((_row_count(inputs),), implied)
                continue
            is_label = name in self._features.labels or name in self._text_decoders
            may_be_missing = self._features.fills and column_names.root(name) == "obs"
            if name not in given or (given[name] is None and not (may_be_missing or is_label)):
                raise _missing_input(name, self._features.sources_of(name), given)
            spec = specs[name]
            if name in self._text_decoders:
                array = self._features.decoded_text(name, given[name], self._text_decoders[name])
            else:
                array = self._features.as_numbers(name, given[name])
            is_batch = _is_batch(array, spec)
            if not is_batch:
                _check_shape(name, array, spec)
            _check_values(name, array, spec, may_be_missing and spec.is_float)
            inputs[name] = torch.from_numpy(array.astype(spec.dtype).reshape(-1, *spec.shape))
            if is_batch and name != "reward":
                batched = True
        counts = {len(tensor) for tensor in inputs.values()}
        if len(counts) > 1:
            raise UserError(f"The policy's inputs {list(inputs)} have different lengths: {counts}.")
        return inputs, batched

    def _by_column(self, obs: Any, reward: Any, extras: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments of `act` under the chain's names. They may have the table's instead."""
        obs = self._features.as_columns(obs)
        given = column_names.flatten("", {**extras, "obs": self._as_stored(obs), "reward": reward})
        # A whole table would be found as `obs`, with its columns in any order.
        sought = {
            name: self._inputs[name] for name in self._inputs if name == "obs" or name not in given
        }
        return given | self._features.by_name(obs, sought)

    def _as_stored(self, obs: Any) -> Any:
        """Gives a tuple or list the structure that observations had in the training data."""
        if not isinstance(obs, tuple | list):
            return obs
        # JSON logs keep no difference between a Tuple of numbers and a vector.
        if "obs" not in self._inputs:
            return tuple(obs)
        if isinstance(obs, tuple):
            # A vector environment's tuple holds a batch for each element.
            return np.moveaxis(np.asarray(obs), 0, -1)
        return np.asarray(obs)

    def _for_env(self, actions: Tensors, batched: bool) -> Any:
        """The actor's actions as NumPy arrays or plain numbers, nested like the action space."""
        parts = {}
        for name, space in self._actor.env_spec.actions.items():
            array = actions[name].cpu().numpy().astype(space.dtype)
            if name in self._features.labels:
                array = self._features.labels[name].rows[array]
            if batched:
                parts[name] = array
            elif array.ndim > 1:
                parts[name] = array[0]
            else:
                parts[name] = array[0].item()
        return column_names.nest("action", parts)


def _row_count(tensors: Tensors) -> int:
    return len(next(iter(tensors.values())))


def _missing_input(name: str, sources: tuple[str, ...], given: Mapping[str, Any]) -> UserError:
    if column_names.root(name) == "obs":
        advice = f"It got {[each for each in given if each != 'reward']}"
    else:
        advice = f"Pass act(obs, {name}=...)"
    column = "" if sources == (name,) else f", the column {', '.join(map(repr, sources))}"
    return UserError(f"The policy needs '{name}'{column}. {advice}.")


def _is_batch(array: Array, spec: Spec) -> bool:
    """Whether the array is rows of this spec along a first axis, ignoring axes of length 1."""
    if array.ndim == 0 or array.shape == spec.shape:
        return False
    return squeezed(array.shape[1:]) == squeezed(spec.shape)


def _check_shape(name: str, array: Array, spec: Spec) -> None:
    """Raises unless the array is one row of this spec, ignoring axes of length 1."""
    if squeezed(array.shape) == squeezed(spec.shape):
        return
    hint = " For Atari, make the environment with make_env." if len(spec.shape) > 1 else ""
    raise UserError(
        f"The policy expects '{name}' of shape {list(spec.shape)}, or a batch of "
        f"those, but got {list(array.shape)}.{hint}"
    )


def _check_values(name: str, array: Array, spec: Spec, may_be_missing: bool) -> None:
    """Raises for floats that are not finite, or not whole where the policy takes uint8."""
    if array.dtype.kind != "f":
        return
    if not np.isfinite(array).all() and (not may_be_missing or np.isinf(array).any()):
        raise UserError(f"'{name}' holds NaN or infinity, which the policy cannot act on.")
    if spec.dtype == "uint8" and (array % 1).any():
        raise UserError(f"The policy expects '{name}' as whole numbers from 0 to 255.")
