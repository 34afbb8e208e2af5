"""Where goal-reaching environments give their goal, and say whether it was reached."""

from collections.abc import Mapping
from typing import Any

from offline_rl.core.errors import UserError


def goal_of(obs: Any, info: Mapping[str, Any], earlier: Any = None) -> Any:
    """The goal at this step, given the episode's `earlier` one.

    Gymnasium-Robotics has it in every observation, and OGBench in the `info` of a reset.
    """
    if isinstance(obs, Mapping) and "desired_goal" in obs:
        return obs["desired_goal"]
    goal = info.get("goal", earlier)
    if goal is None:
        raise UserError(
            "The policy needs a goal, and the environment gives none. Have its reset return one as "
            "info['goal'], or give its observations a 'desired_goal'."
        )
    return goal


def success_of(info: Mapping[str, Any]) -> bool | None:
    """Whether the task is done at this step. None if the environment does not say."""
    flag = info.get("success", info.get("is_success"))
    return None if flag is None else bool(flag)
