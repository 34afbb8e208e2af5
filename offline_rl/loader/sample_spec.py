"""`SampleSpec`: whether a sample is a step, a transition or a sequence, and how far it reaches."""

import dataclasses
import functools

from offline_rl.core.episode_arrays import Context
from offline_rl.core.errors import UserError, require_positive, require_within
from offline_rl.loader.goals import Goal
from offline_rl.loader.views import Next, NextAction, View


@dataclasses.dataclass(frozen=True)
class SampleSpec:
    """A sample is a step, a transition (with `n_step`), or a sequence (with `seq_len`)."""

    n_step: int | tuple[int, int] | None = None
    gamma: float = 0.99
    seq_len: int | None = None
    burn_in: int = 0
    lookback: int = 0
    # Views besides `Next`, which `n_step` brings with it.
    other_views: tuple[View, ...] = ()
    # If a truncated episode has no final observation, use the last step's `obs` as its `next_obs`,
    # so that the last reward counts. Otherwise that step gives no transition.
    keeps_last_step: bool = False
    # Adds a hindsight goal. A transition's reward is then that of reaching the goal.
    goals: bool = False

    def __post_init__(self) -> None:
        require_positive(seq_len=self.seq_len)
        if self.n_step is not None and not 1 <= self.min_n_step <= self.max_n_step:
            raise UserError(f"n_step must be 1 or more, or a range like (1, 5), not {self.n_step}.")
        require_within(0, 1, gamma=self.gamma)
        if NextAction() in self.other_views and self.n_step is None:
            raise UserError("next_action needs n_step, which says how far ahead that action is.")
        if self.seq_len and self.max_n_step > 1:
            raise UserError(
                "n-step returns do not go with sequences. Set n_step=1, or drop seq_len."
            )
        if min(self.burn_in, self.lookback) < 0 or (self.warm_up and not self.seq_len):
            raise UserError("burn_in and lookback must be 0 or more, and need seq_len.")

    @property
    def min_n_step(self) -> int:
        return self.n_step[0] if isinstance(self.n_step, tuple | list) else self.n_step or 0

    @property
    def max_n_step(self) -> int:
        return self.n_step[-1] if isinstance(self.n_step, tuple | list) else self.n_step or 0

    @property
    def warm_up(self) -> int:
        """The slots of a sequence that may come before the steps that it trains on."""
        return self.burn_in + self.lookback

    @property
    def slots(self) -> int:
        """The length of a sample's time axis."""
        return self.warm_up + (self.seq_len or 1)

    @functools.cached_property
    def views(self) -> tuple[View, ...]:
        transition = None if self.n_step is None else Next(self.gamma, self.max_n_step)
        # The goal comes last, since it changes the transition's discount.
        views = (transition, *self.other_views, Goal(transition) if self.goals else None)
        return tuple(view for view in views if view is not None)

    @property
    def reads_rewards(self) -> bool:
        """Whether a sample is a transition with the data's own rewards."""
        return self.n_step is not None and not self.goals

    @property
    def conditions(self) -> tuple[str, ...]:
        return tuple(view.name for view in self.views if view.is_condition)

    def context(self, history: int) -> Context:
        """The steps around a sample that it reads, if the chain looks `history` steps back."""
        own = Context(before=self.warm_up + history)
        return functools.reduce(Context.union, (view.context(history) for view in self.views), own)

    def check_order(self, ordered: bool) -> None:
        if not ordered and self.goals:
            raise UserError(
                "This data is single transitions with no time order, so it has no later steps to "
                "take as goals. Use data with whole episodes."
            )
        if not ordered and (self.seq_len or self.max_n_step > 1):
            raise UserError(
                "This data is single transitions with no time order, so it gives neither sequences "
                "nor n-step returns. Use a feed-forward model with n_step=1, or whole episodes."
            )
        if not ordered and NextAction() in self.other_views:
            raise UserError(
                "This data is single transitions with no time order, so it has no next actions. "
                "For ReBRAC, add --set critic_penalty=0 (critic_penalty=0)."
            )
