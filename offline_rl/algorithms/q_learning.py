"""`QLearning`: what the algorithms that fit Q networks to TD targets have in common."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from offline_rl.algorithms.base import Algorithm
from offline_rl.algorithms.discounting import Discounting
from offline_rl.algorithms.scales import RewardUnits
from offline_rl.core.errors import require_positive
from offline_rl.models.networks import NetworkFactory
from offline_rl.models.value_units import ValueUnits


@dataclasses.dataclass(frozen=True, kw_only=True)
class QLearning(Algorithm):
    """A subclass has one setting for how far the policy may leave the log, with a default of None.

    That default follows the data. With a number there, the algorithm is the paper's. The subclass
    lists it first in `_from_data`.

    Args:
        gamma: The default is 0.99, or up to 0.999 where episodes earn more by lasting longer.
        n_step: The steps of rewards in a TD target. The default is 1, or up to 5 with that `gamma`.
        target_rate: How far the target networks follow after each update.
        reward_scale: Multiplies the rewards. The default is 1 for the paper's algorithm, and
            otherwise standardises them.
    """

    gamma: float | None = None
    n_step: int | tuple[int, int] | None = None
    target_rate: float = 0.02
    reward_scale: float | None = None
    _from_data: ClassVar[tuple[str, ...]] = ("reward_scale", "gamma", "n_step")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(target_rate=self.target_rate)

    @property
    def _follows_data(self) -> bool:
        return getattr(self, self._from_data[0]) is None

    def _discounted(self, usual: Discounting) -> Self:
        if self.gamma is not None or not self._follows_data:
            usual = Discounting()
        # Only IQL has an expectile.
        defaults = {name: each for name, each in usual._asdict().items() if name in self._from_data}
        return self._filled_in(**defaults)

    def needs(self) -> dict[str, Any]:
        own = self._discounted(Discounting())
        return {"columns": ["reward"], "n_step": own.n_step, "gamma": own.gamma}

    def critics(self) -> tuple[str, ...]:
        return ("q1", "q2")

    def value_units(self, state: Mapping[str, Tensor]) -> ValueUnits:
        return self._units().to_values(state)

    def _units(self) -> RewardUnits:
        if self.reward_scale is None and not self._follows_data:
            return RewardUnits(1)
        return RewardUnits(self.reward_scale)

    def _with_targets(
        self, make: NetworkFactory, networks: dict[str, nn.Module], every: int = 1
    ) -> dict[str, nn.Module]:
        """The networks, a `NAME_target` for each, and the `units` of the rewards."""
        targets = {
            f"{name}_target": make.lagged(network, self.target_rate, every=every)
            for name, network in networks.items()
        }
        return {**networks, **targets, "units": self._units()}
