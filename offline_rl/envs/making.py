"""Makes Gymnasium environments, and converts their spaces to a `Space` for each column."""

import importlib
import re
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.envs import registration

from offline_rl.core.errors import UserError
from offline_rl.core.specs import Space, Spaces

Env = gym.Env[Any, Any]
EnvLike = str | Callable[[], Env]
_STICKY = "repeat_action_probability"
# The RL Unplugged protocol.
ATARI: dict[str, Any] = {
    "frameskip": 1,
    _STICKY: 0.25,
    "full_action_space": False,
    "max_num_frames_per_episode": 108_000,
    "obs_type": "grayscale",
}


def make_env(id: str, **kwargs: Any) -> Env:
    """The Gymnasium environment with this id. `kwargs` go to `gymnasium.make`.

    Atari games follow RL Unplugged: sticky actions 0.25, frame skip 4, single grey 84x84 frames,
    no start no-ops, and games of at most 27,000 steps. A v4 id has no sticky actions, as its name
    means, and an id that ends in `?sticky=0.25` or `?sticky=0` chooses.
    """
    id, sticky = _split_sticky(id)
    try:
        spec = _atari_spec(id)
        if spec is None:
            if sticky:
                raise UserError(f"?sticky is for Atari games, and {id!r} is none.")
            return gym.make(id, **kwargs)
        if spec.kwargs.get(_STICKY) == 0:
            sticky = {_STICKY: 0.0} | sticky
        emulator = gym.make(spec.id, **(ATARI | sticky | kwargs))
        return gym.wrappers.AtariPreprocessing(emulator, noop_max=0)
    except (gym.error.Error, ImportError) as error:
        raise UserError(f"Cannot make the environment {id!r}: {error}") from error


def _split_sticky(id: str) -> tuple[str, dict[str, Any]]:
    match = re.fullmatch(r"(.*)\?sticky=(0|1|0?\.\d+)", id)
    return (match[1], {_STICKY: float(match[2])}) if match else (id, {})


def _atari_spec(id: str) -> registration.EnvSpec | None:
    """The spec of an Atari game, or None. Also takes `module:Id`, and an id with no version."""
    module, _, name = id.rpartition(":")
    if module:
        importlib.import_module(module)
    if name not in gym.registry:
        # Importing it registers the Atari games.
        importlib.import_module("ale_py")
    namespace, game, version = registration.parse_env_id(name)
    if version is None:
        version = registration.find_highest_version(namespace, game)
    spec = gym.registry.get(registration.get_env_id(namespace, game, version))
    if spec is None or "ale_py" not in str(spec.entry_point):
        return None
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return spec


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


def spaces_of(env: Env | gym.vector.VectorEnv) -> Spaces:
    """The observation and action spaces of one environment, by column name."""
    if isinstance(env, gym.vector.VectorEnv):
        obs_space, action_space = env.single_observation_space, env.single_action_space
    else:
        obs_space, action_space = env.observation_space, env.action_space
    return leaves("obs", obs_space) | leaves("action", action_space)


def is_atari(env: Env | gym.vector.VectorEnv) -> bool:
    return hasattr(env.unwrapped, "ale")
