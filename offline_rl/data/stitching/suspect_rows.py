"""Rows that loggers write but that are no steps. `suspect_rows` says what becomes of them."""

import enum

import numpy as np

from offline_rl.core.specs import Array
from offline_rl.data.stitching.evidence import Evidence
from offline_rl.data.stitching.linking import Links

# Rows are left out unasked only if real steps would look so with less than this probability.
_CHANCE = 1e-3
_FEWEST_EPISODES = 3
_DROPPED = "Such rows are left out. To keep them, read with --suspect-rows keep (suspect_rows=)."
_KEPT = (
    "Such rows are read as steps. Leave them out with --suspect-rows drop (suspect_rows=), or "
    "confirm them with --suspect-rows keep."
)


class Placeholder(enum.Enum):
    """The row of each episode whose action is only there to fill the column."""

    FIRST = "first"
    LAST = "last"


def unfilled(evidence: Evidence, choice: str) -> Array:
    """The segments to leave out, as the part of a replay buffer that was never written."""
    segments = evidence.segments
    is_blank = segments["is_blank"]
    ends_file = np.append(np.diff(segments["file"]) != 0, True)
    none = np.zeros(len(segments), bool)
    if choice == "keep" or is_blank.all() or not (is_blank & ends_file).any():
        return none
    stretch = np.cumsum(~is_blank)
    is_trailing = is_blank & np.isin(stretch, stretch[is_blank & ends_file])
    # Without next observations, zeros in the middle may as well be real.
    suspects = is_blank if segments["has_next"][is_blank].all() else is_trailing
    is_first = suspects & ~np.append(False, suspects[:-1])
    previous = segments[np.flatnonzero(is_first) - 1]
    chain_breaks = previous["has_next"] & (previous["next_obs"] != segments["first_obs"][is_first])
    is_sure = bool((previous["ended"] | chain_breaks).all()) and (suspects == is_blank).all()
    rows = int(segments["length"][suspects].sum())
    if rows < 2 and not is_sure and choice == "auto":
        return none
    finding = f"{rows} rows hold nothing but zeros, as the unfilled rows of a buffer do."
    drops = _should_drop(evidence, segments, is_first, finding, choice, is_sure)
    return suspects if drops else none


def across_resets(evidence: Evidence, links: Links, zero_rewards: int, choice: str) -> Array:
    """The episodes whose first row to leave out, as a vector environment's step across a reset.

    That step starts from the final observation of the episode before, and has no reward.
    """
    first = evidence.segments[links.first_segment]
    last = evidence.segments[links.last_segment]
    none = np.zeros(len(first), bool)
    if choice == "keep" or not links.ordered or not last["ended"].any():
        return none
    is_earliest = np.zeros(len(first), bool)
    is_earliest[np.unique(first["agent"], return_index=True)[1]] = True
    # A row that ends its episode is a real step, as each row of a log of single decisions is.
    is_whole_episode = (links.lengths == 1) & last["ended"]
    suspects = first["first_reward_is_zero"] & ~is_earliest & ~is_whole_episode
    has_chain = bool(last["has_next"].any())
    if has_chain:
        final_obs = last["next_obs"][last["ended"] & last["has_next"]]
        true_starts = first["first_obs"][is_earliest]
        suspects &= np.isin(first["first_obs"], np.setdiff1d(final_obs, true_starts))
        is_pattern = 2 * suspects.sum() >= last["ended"].sum()
    else:
        is_pattern = np.array_equal(first["first_reward_is_zero"], ~is_earliest)
    count = int(suspects.sum())
    zero_share = (zero_rewards - count + 1) / (evidence.rows - count + 2)
    is_unlikely = zero_share**count < _CHANCE
    if not (count and is_pattern and (has_chain or is_unlikely)):
        return none
    start = "from the last one's final observation, " if has_chain else ""
    finding = (
        f"an episode starts {start}with no reward, like the false step that a vector environment "
        "logs across a reset."
    )
    is_sure = has_chain and is_unlikely
    drops = _should_drop(evidence, first, suspects, finding, choice, is_sure)
    return suspects if drops else none


def placeholder(
    evidence: Evidence, links: Links, zero_actions: int, is_vector: bool, choice: str
) -> Placeholder | None:
    """Finds the row with a dummy action of zeros, in logs that have T+1 rows for T steps."""
    first = evidence.segments[links.first_segment]
    last = evidence.segments[links.last_segment]
    count = len(first)
    # A discrete action may well be 0 by chance.
    is_too_few = count < _FEWEST_EPISODES and not is_vector and choice == "auto"
    if choice == "keep" or is_too_few or links.lengths.min() < 2:
        return None
    is_otherwise_rare = zero_actions - count < 0.01 * evidence.rows
    if not is_otherwise_rare or (last["has_next"] | last["is_final"]).any():
        return None
    everywhere = np.ones(count, bool)
    if first["first_action_is_zero"].all():
        found = Placeholder.FIRST
        finding = (
            "every episode's first action is zero, and hardly any other. Actions and rewards may "
            "be stored one step late, beside the observation that they led to."
        )
    elif last["last_action_is_zero"].all():
        found = Placeholder.LAST
        finding = (
            "every episode's last action is zero, and hardly any other. That row may hold only "
            "the final observation."
        )
    else:
        return None
    drops = _should_drop(evidence, first, everywhere, finding, choice, is_sure=False)
    return found if drops else None


def _should_drop(
    evidence: Evidence, segments: Array, where: Array, finding: str, choice: str, is_sure: bool
) -> bool:
    """Whether to leave the rows out. The user hears of it, unless they chose that themselves."""
    if choice == "auto":
        evidence.warn(segments, where, f"{finding} {_DROPPED if is_sure else _KEPT}")
    return is_sure or choice == "drop"
