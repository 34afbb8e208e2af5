"""FlowQ: QC-IFQL of Li et al. 2025, "Reinforcement Learning with Action Chunking"."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import Networks, UpdateContext
from offline_rl.algorithms.bounded import BoundedValues
from offline_rl.algorithms.flow import Flow
from offline_rl.algorithms.goal_pairs import GoalPairs
from offline_rl.algorithms.modes import ModeHead, ModeSettings
from offline_rl.core import column_names
from offline_rl.core.errors import require_positive, require_within
from offline_rl.models.action_rules import USUAL_CAUTION, ActionRule, BestOf
from offline_rl.models.base import Batch
from offline_rl.models.distances import DistanceCritic, suits_distances
from offline_rl.models.networks import NetworkFactory
from offline_rl.models.value_units import ValueUnits

_CRITICS = ("q1", "q2")
_USUAL_MODES = 12


@dataclasses.dataclass(frozen=True, kw_only=True)
class FlowQ(Flow):
    """A flow proposes chunks like the logged ones, and a critic chooses the best of them.

    The critic is learned as in IQL, with a whole chunk as one action.

    Args:
        gamma: The discount for one step, not for one chunk.
        expectile: From 0.5, the data's own value, towards 1, that of its best chunks. The default
            is 0.71 for single actions and 0.89 for chunks of 10.
        proposals: How many chunks the critic chooses among. With 1, the policy is a clone.
        modes: The flow ends at one of this many chunks, or with 0 anywhere, as `Flow`'s does. The
            default is 12, or 0 for single actions, whose finer differences a critic can judge.
        caution: How much of the choice is left to chance where the critics disagree. With 0 it
            takes the best. The default is 2, or 0 with goals.
        target_rate: How far the target network follows after each update.
    """

    blocks: int = 1
    gamma: float = 0.99
    expectile: float | None = None
    proposals: int = 32
    modes: int | None = None
    caution: float | None = None
    target_rate: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within(0, 0.9999, gamma=self.gamma)
        if self.expectile is not None:
            require_within(0.5, 0.9999, expectile=self.expectile)
        require_within(0, math.inf, caution=self.caution or 0, modes=self.modes or 0)
        require_positive(proposals=self.proposals, target_rate=self.target_rate)

    def needs(self) -> dict[str, Any]:
        return {"columns": ["reward"], "n_step": "chunk", "gamma": self.gamma}

    def networks(self, make: NetworkFactory) -> dict[str, nn.Module]:
        make.require_continuous("FlowQ", instead="IQL")
        modes = _USUAL_MODES if self.modes is None and (make.chunk or 1) > 1 else self.modes
        head = ModeSettings(modes, self.euler_steps) if modes else self._head()
        distance = suits_distances(make.model, make.inputs)
        value = make.distance_value() if distance else make.value()
        return {
            "policy": make.policy(head=head),
            **{name: make.distance_q() if distance else make.q() for name in _CRITICS},
            "value": value,
            "value_target": make.lagged(value, self.target_rate),
            "bounds": BoundedValues(),
        }

    def action_rule(self, make: NetworkFactory) -> ActionRule:
        # The log did not aim at a goal that the policy is given, so being like it is no safer.
        usual = 0.0 if column_names.under("goal_obs", make.inputs) else USUAL_CAUTION
        return BestOf(self.proposals, _CRITICS, usual if self.caution is None else self.caution)

    def critics(self) -> tuple[str, ...]:
        return _CRITICS

    def value_units(self, state: Mapping[str, Tensor]) -> ValueUnits:
        return BoundedValues().to_values(state, "bounds")

    def loss(self, nets: Networks, batch: Batch, step: UpdateContext) -> dict[str, Tensor]:
        # The critic sees a chunk's padding at an episode's end, so the flow must propose it too.
        if isinstance(nets["policy"].head, ModeHead):
            flow_loss, flow_error = nets["policy"](batch).fit(batch["action"], step)
        else:
            flow_loss = flow_error = super().loss(nets, {**batch, "chunk_mask": None}, step)["loss"]

        link, reward = nets["bounds"](batch, step)
        pairs = GoalPairs.of(batch, reward, nets["value"], step)
        both = torch.stack([nets[name](pairs.batch, batch["action"]) for name in _CRITICS])
        q = both.detach().mean(0)
        value = nets["value"](pairs.batch)
        with torch.no_grad():
            next_value = link.share(nets["value_target"](pairs.batch, "next"))
            td_target = pairs.reward + batch["discount"] * next_value
            weight = pairs.weight * link.weight(value, isinstance(nets["value"], DistanceCritic))
            weight = weight / step.mean(weight.sum(0))
        q_loss = (weight * sum(link.divergence(each, td_target) for each in both)).sum(0)
        expectile = self.expectile or _usual_expectile(nets["q1"].chunk or 1)
        expectile_weight = torch.where(q > value, expectile, 1 - expectile)
        value_loss = (weight * expectile_weight * link.divergence(value, link.share(q))).sum(0)
        if "is_play" in batch:
            # Failed episodes are the longest, so copying all of its play would teach it to fail.
            flow_loss = flow_loss * (~batch["is_play"] | pairs.own(q > value))
        return {
            "loss": flow_loss + q_loss + value_loss,
            "policy_loss": flow_loss,
            "q_loss": q_loss,
            "value_loss": value_loss,
            "q": pairs.own(q),
            "error": flow_error + q_loss,
        }


def _usual_expectile(chunk: int) -> float:
    """Each backup also takes some luck and error for skill, and short chunks need more backups."""
    odds = 2.5 * math.sqrt(chunk)
    return odds / (1 + odds)
