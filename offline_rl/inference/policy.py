"""`Policy`: the environment's observation in, its action out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from offline_rl.core import column_names
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Spec, squeezed
from offline_rl.inference.actor import Actor, Tensors


class Policy:
    """A trained policy with its connectors. Get one from `load_policy` or from `train`."""

    def __init__(self, actor: Actor, env: str | None = None) -> None:
        self._actor, self._env = actor.eval(), env
        self._inputs = actor.input_specs
        self._state: Tensors = {}
        self._generator = torch.Generator().manual_seed(0)

    def __repr__(self) -> str:
        actions = ", ".join(f"{n}: {space}" for n, space in self._actor.env_spec.actions.items())
        return f"Policy giving {actions}, through this chain:\n{self._actor.chain}"

    def reset(self, done: Any = None, *, seed: int | None = None) -> None:
        """Starts a new episode: in every environment, or in those for which `done` is true.

        `seed` restarts the randomness of sampled actions.
        """
        if seed is not None:
            self._generator.manual_seed(seed)
        if done is None or not self._state:
            self._state = {}
            return
        ended, count = torch.from_numpy(np.array(done).reshape(-1)), self._environments
        if ended.dtype != torch.bool or len(ended) != count:
            raise UserError(
                f"done needs one true or false for each of {count} environments: {done}."
            )
        rows = ended.nonzero()[:, 0]
        self._state = {name: value.index_fill(0, rows, 0) for name, value in self._state.items()}

    def act(self, obs: Any, *, reward: Any = None, greedy: bool = True, **extras: Any) -> Any:
        """The action for one observation, or the actions for a batch from a vector environment.

        `reward` is the last action's, for a chain with `PrevActionReward`. `extras` are other
        columns that the chain reads, such as `action_mask`.
        """
        inputs, batched = self._tensors(obs, reward, extras)
        with torch.no_grad():
            noise = None if greedy else self._noise(inputs)
            actions, self._state = self._actor(inputs, self._state_for(inputs), noise)
        return self._for_env(actions, batched)

    @property
    def _environments(self) -> int:
        return len(next(iter(self._state.values())))

    def _noise(self, inputs: Tensors) -> torch.Tensor:
        shape = len(next(iter(inputs.values()))), self._actor.network.head.actions.size
        return torch.rand(shape, generator=self._generator).clamp(1e-6, 1 - 1e-6)

    def _state_for(self, inputs: Tensors) -> Tensors:
        count = len(next(iter(inputs.values())))
        if self._state and self._environments != count:
            raise UserError(
                f"The policy is in the middle of {self._environments} episodes, but got "
                f"{count} observations. Call reset() first."
            )
        return self._state or zeros(self._actor.state_specs, count)

    def _tensors(self, obs: Any, reward: Any, extras: Mapping[str, Any]) -> tuple[Tensors, bool]:
        if isinstance(obs, tuple | list):
            # JSON logs keep no difference between a Tuple of numbers and a vector.
            obs = (
                tuple(obs)
                if "obs" not in self._inputs
                else np.moveaxis(np.asarray(obs), 0, -isinstance(obs, tuple))
            )
        given = column_names.flatten("", {**extras, "obs": obs, "reward": reward})
        inputs: Tensors = {}
        batched = False
        for name, spec in sorted(self._inputs.items(), key=lambda item: item[0] == "reward"):
            if (
                name == "reward"
                and reward is None
                and not self._state.get("steps", np.zeros(1)).any()
            ):
                inputs[name] = torch.zeros(len(next(iter(inputs.values()))))
                continue
            if given.get(name) is None:
                how = (
                    f"It got {list(given)[:-1]}"
                    if column_names.root(name) == "obs"
                    else f"Pass act(obs, {name}=...)"
                )
                raise UserError(f"The policy needs '{name}'. {how}.")
            array = np.asarray(given[name])
            is_batch = (
                array.ndim > 0
                and array.shape != spec.shape
                and squeezed(array.shape[1:]) == squeezed(spec.shape)
            )
            if not is_batch and squeezed(array.shape) != squeezed(spec.shape):
                hint = " For Atari, make the environment with make_env." * (len(spec.shape) > 1)
                raise UserError(
                    f"The policy expects '{name}' of shape {list(spec.shape)}, or a batch of "
                    f"those, but got {list(array.shape)}.{hint}"
                )
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise UserError(f"'{name}' holds NaN or infinity, which the policy cannot act on.")
            if spec.dtype == "uint8" and array.dtype.kind == "f" and (array % 1).any():
                raise UserError(f"The policy expects '{name}' as whole numbers from 0 to 255.")
            inputs[name] = torch.from_numpy(array.astype(spec.dtype).reshape(-1, *spec.shape))
            batched |= is_batch and name != "reward"
        if len(counts := {len(tensor) for tensor in inputs.values()}) > 1:
            raise UserError(f"The policy's inputs {list(inputs)} have different lengths: {counts}.")
        return inputs, batched

    def _for_env(self, actions: Tensors, batched: bool) -> Any:
        arrays = {
            n: actions[n].numpy().astype(s.dtype) for n, s in self._actor.env_spec.actions.items()
        }
        if not batched:
            arrays = {name: a[0] if a.ndim > 1 else a[0].item() for name, a in arrays.items()}
        return column_names.nest("action", arrays)


def zeros(specs: Mapping[str, Spec], count: int) -> Tensors:
    return {
        n: torch.zeros((count, *s.shape), dtype=getattr(torch, s.dtype)) for n, s in specs.items()
    }
