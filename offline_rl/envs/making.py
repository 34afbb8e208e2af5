"""Makes Gymnasium environments, and converts their spaces to a `Space` for each column."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium import spaces

from offline_rl.core.errors import UserError
from offline_rl.core.specs import Space, Spaces

Env = gym.Env[Any, Any]
EnvLike = str | Callable[[], Env]
# The RL Unplugged protocol.
ATARI: dict[str, Any] = {
    "frameskip": 1,
    "repeat_action_probability": 0.25,
    "full_action_space": False,
    "max_num_frames_per_episode": 108_000,
    "obs_type": "grayscale",
}


def make_env(id: str, **kwargs: Any) -> Env:
    """The Gymnasium environment with this id. `kwargs` go to `gymnasium.make`.

    Atari games follow RL Unplugged: sticky actions 0.25, frame skip 4, single grey 84x84 frames,
    no start no-ops, and games of at most 27,000 steps.
    """
    try:
        if id not in gym.registry:
            # Importing it registers the Atari games.
            import ale_py

            ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        if not is_atari(id):
            return gym.make(id, **kwargs)
        emulator = gym.make(id, **(ATARI | kwargs))
        return gym.wrappers.AtariPreprocessing(emulator, noop_max=0)
    except (gym.error.Error, ImportError) as error:
        raise UserError(f"Cannot make the environment {id!r}: {error}") from error


def is_atari(id: str) -> bool:
    entry_point = getattr(gym.registry.get(id), "entry_point", "")
    return id.startswith("ALE/") or "ale_py" in str(entry_point)


def create(env: EnvLike, **kwargs: Any) -> Env:
    """An environment from an id or a factory. `kwargs` apply only to an id."""
    if isinstance(env, str):
        return make_env(env, **kwargs)
    if not callable(env):
        raise UserError(f"env must be an id, or a function that makes an environment, not {env!r}.")
    return env()


def saved_id(id: str | None) -> str | None:
    """Checks an id read from a file: for `module:Env`, Gymnasium would import the module."""
    if id is not None and ":" in id:
        raise UserError(
            f"The saved environment {id!r} imports a module. Name it yourself with --env (env=)."
        )
    return id


def leaves(name: str, space: gym.Space[Any]) -> Spaces:
    """The leaves of a nested space, by column name under `name`.

    Parts of an observation that have no fixed shape of numbers are left out.
    """
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        flat: Spaces = {}
        for key, part in parts:
            flat |= leaves(f"{name}/{key}", part)
        return flat
    if isinstance(space, spaces.Box):
        return {name: Space.of(False, space.shape, space.dtype, space.low, space.high)}
    if isinstance(space, spaces.MultiBinary):
        return {name: Space.of(True, space.shape, space.dtype, 0, 1)}
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        choices = space.n if isinstance(space, spaces.Discrete) else space.nvec
        last = space.start + choices - 1
        return {name: Space.of(True, space.shape or (), space.dtype, space.start, last)}
    if name.startswith("obs/"):
        return {}
    raise UserError(f"The environment's '{name}' is {space}, which has no fixed shape of numbers.")


def spaces_of(env: Env) -> Spaces:
    """The observation and action spaces, by column name."""
    return leaves("obs", env.observation_space) | leaves("action", env.action_space)
