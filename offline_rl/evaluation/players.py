"""What can be evaluated: a trained policy, a function of the observation, or random play."""

import os
from collections.abc import Callable
from typing import Any, Literal

from offline_rl.core.errors import UserError
from offline_rl.data.storage.store import PathLike
from offline_rl.inference.loading import load_policy
from offline_rl.inference.policy import Policy

RANDOM: Literal["random"] = "random"
Function = Callable[[Any], Any]
PolicyLike = Policy | PathLike | Function
Player = Policy | Function | Literal["random"]


def as_player(given: PolicyLike) -> Player:
    """Loads the policy at a run's path. A `Policy`, a function or `random` is returned as it is."""
    if isinstance(given, Policy) or callable(given):
        return given
    if not isinstance(given, str | os.PathLike):
        raise UserError(
            f"Expected a run's path, a Policy, a function or 'random', but found {given!r:.60}. "
            "For a constant action, give a function that returns it."
        )
    return RANDOM if is_random(given) else load_policy(given)


def is_random(path: PathLike) -> bool:
    """`random` is random play, unless a run has that name."""
    return path == RANDOM and not os.path.isdir(f"{RANDOM}/checkpoints")


def start_episode(function: Function) -> None:
    """Calls the function's `reset` method, if it has one, as `record` does."""
    if hasattr(function, "reset"):
        function.reset()
