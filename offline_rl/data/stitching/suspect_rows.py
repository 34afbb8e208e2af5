"""Rows that loggers write but that are no steps. `suspect_rows` says what becomes of them."""

from collections.abc import Sequence

import numpy as np

from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.specs import Array
from offline_rl.data.questions import Answer, Doubt
from offline_rl.data.stitching.findings import Findings
from offline_rl.data.stitching.linking import Links, late_answer
from offline_rl.data.stitching.ordering import same
from offline_rl.data.stitching.segments import DUMMIES
from offline_rl.data.tables import roles

# A pattern counts only if real steps would show it with less than this probability.
_CHANCE = 1e-3
_FEWEST_EPISODES = 3
DROP = {"suspect_rows": "drop"}
_KEEP = Answer("they are steps like any other", {"suspect_rows": "keep"})


def without_padding(segments: Columns, found: Findings) -> Columns:
    """Leaves out the blank rows that fill a buffer, or that pad episodes to one length."""
    choice = found.options.suspect_rows
    goes_on = same(segments, "trajectory") & same(segments, "file")
    is_blank, ended = segments["is_blank"], segments["ended"]
    if choice == "drop" and found.index.has_ids:
        # Some loggers pad with the last step, end flag and all.
        is_blank = is_blank | np.append(
            False, goes_on & ended[:-1] & ended[1:] & (segments["length"][1:] == 1)
        )
    if choice == "keep" or is_blank.all() or not is_blank.any():
        return segments
    run = cols.offsets_of(~(goes_on & is_blank[1:] & is_blank[:-1]))
    is_tail = is_blank & np.isin(run, run[np.append(~goes_on, True)])
    if not is_tail.any():
        return segments
    rows = int(segments["length"][is_tail].sum())
    run_lengths = np.bincount(run, segments["length"] * is_blank)
    longest_elsewhere = run_lengths[run[is_blank & ~is_tail]].max(initial=0)
    if choice == "auto" and run_lengths[run[is_tail]].max() < 10 * longest_elsewhere:
        return segments

    # Blank rows are surely padding after an episode's end, or if there are several of them and they
    # end a file or the data has no ids.
    starts = np.flatnonzero(is_tail & (np.diff(run, prepend=-1) != 0))
    has_left = segments["has_next"] & (segments["next_obs"] != np.roll(segments["first_obs"], -1))
    last_of_file = np.zeros(segments["file"].max() + 1, int)
    np.maximum.at(last_of_file, segments["file"], segments["number"])
    ends_file = np.isin(run[starts], run[np.isin(segments["number"], last_of_file)])
    is_sure = (ended | has_left)[starts - 1] | (
        (ends_file | (not found.index.has_ids)) & (rows > 1)
    )
    if choice == "auto" and rows < 2 and not is_sure.all():
        return segments
    problem = f"{rows:,} rows are blank, like padding or the unfilled part of a buffer"
    place = found.index.place(segments, is_tail)
    if _drops(found, "steps", place, problem, bool(is_sure.all() and not longest_elsewhere)):
        return cols.take_all(segments, np.flatnonzero(~is_tail))
    return segments


def across_resets(links: Links, found: Findings) -> Array:
    """`[episodes]`: whether to drop the first row, as a vector environment's autoreset step.

    That false step starts from the final observation of the episode before, and has no reward.
    """
    first = {name: links.segments[name][links.firsts] for name in ("actor", "number", "first_obs")}
    is_unpaid = ~links.segments["first_is_paid"][links.firsts]
    ended = links.segments["ended"][links.lasts]
    none = np.zeros_like(ended)
    if found.options.suspect_rows == "keep" or "reward" not in found.index.schema:
        return none
    by_number = np.argsort(first["number"])
    is_earliest = np.zeros_like(ended)
    is_earliest[by_number[np.unique(first["actor"][by_number], return_index=True)[1]]] = True
    # A row that ends its episode is a real step, as each row of a log of single decisions is.
    suspects = is_unpaid & ~is_earliest & ~((links.lengths == 1) & ended)
    has_final_obs = links.segments["has_next"][links.lasts]
    if has_final_obs.any():
        final_obs = links.segments["next_obs"][links.lasts][ended & has_final_obs]
        true_starts = first["first_obs"][is_earliest]
        suspects &= np.isin(first["first_obs"], np.setdiff1d(final_obs, true_starts))
        is_pattern = 2 * suspects.sum() >= ended.sum()
    else:
        is_pattern = np.array_equal(is_unpaid, ~is_earliest)
    is_unlikely = _is_unlikely(int(suspects.sum()), links, found)
    if not (ended.any() and suspects.any() and is_pattern and (has_final_obs.any() or is_unlikely)):
        return none
    problem = (
        f"{suspects.sum():,} episodes start with no reward, like the false step that a vector "
        "environment logs across a reset"
    )
    place = found.index.place(cols.take_all(links.segments, links.firsts[suspects][:1]))
    is_sure = bool(has_final_obs.any()) and is_unlikely
    return suspects if _drops(found, "order", place, problem, is_sure) else none


def has_final_rows(links: Links, found: Findings) -> bool:
    """Whether each episode's last row is only its final observation, with a dummy action."""
    segments, index = links.segments, found.index
    if found.options.suspect_rows == "keep" or found.options.shift.get("action") == "late":
        return False
    if links.lengths.min() < 2 or (segments["has_next"] | segments["is_final"])[links.lasts].any():
        return False
    place = index.place(cols.take_all(segments, links.lasts[:1]))
    names = [roles.plain(index.source(role)) for role in ("episode_start", "done", "terminated")]
    if names == ["is_first", "is_last", "is_terminal"]:
        problem = "in RLDS, the action in the row that 'is_last' marks was never taken"
        return _drops(found, "steps", place, problem, is_sure=True)
    value = _dummy_value(segments["last_dummy"][links.lasts], links, found)
    if value is None:
        return False
    problem = (
        f"every episode's last action is {value}, and hardly any other. That row may hold only the "
        "final observation"
    )
    return _drops(found, "steps", place, problem, is_sure=False)


def check_alignment(links: Links, found: Findings) -> None:
    """Asks about actions and rewards that seem to be stored with the observation after them."""
    segments, index, options = links.segments, found.index, found.options
    if options.suspect_rows == "keep" or options.shift or links.lengths.max() < 2:
        return
    has_rewards = "reward" in index.schema
    is_unpaid = has_rewards and not segments["first_is_paid"][links.firsts].any()
    first_dummy = segments["first_dummy"][links.firsts]
    place = index.place(segments)
    # Values that depend only on the step's number, such as a counter, say nothing of alignment.
    varies = {role: len(values) != 1 for role, values in index.tally.seconds.items()}
    # Nor do rewards that come only once, at the end.
    is_unpaid = is_unpaid and links.steps.sum() - _rows_with("no reward", links, found) > len(
        first_dummy
    )
    has_late_rewards = (
        is_unpaid and varies["reward"] and _is_unlikely(len(first_dummy), links, found)
    )
    value = _dummy_value(first_dummy, links, found) if varies["action"] else None
    if has_late_rewards and first_dummy.all() and np.ptp(first_dummy) == 0:
        value = DUMMIES[first_dummy[0] - 1]

    is_paid_at_end = (segments["is_final"] & segments["first_is_paid"]).any()
    is_paid_earlier = _rows_with("no reward", links, found) < links.steps.sum()
    if value is not None and not segments["has_next"].any():
        answers = [late_answer("action", "reward")] if has_rewards else []
        answers.insert(len(answers) if is_unpaid else 0, late_answer("action"))
        problem = f"every episode's first action is {value}, as where there was none yet"
        is_settled = options.suspect_rows == "drop"
        found.ask("late", "steps", place, problem, [*answers, _KEEP], is_settled)
    elif is_paid_at_end and is_paid_earlier and options.suspect_rows == "auto":
        answers = [
            late_answer("reward"),
            Answer("it belongs to the last step, beside that step's own", _KEEP.options),
            Answer("it means nothing", DROP),
        ]
        place = index.place(segments, segments["is_final"] & segments["first_is_paid"])
        found.ask("late", "rewards", place, "a row with no action has a reward", answers, is_unpaid)
    elif has_late_rewards and not segments["has_next"].any():
        problem = "every episode's first reward is 0, and few others are"
        found.ask("late", "rewards", place, problem, [late_answer("reward"), _KEEP])


def _dummy_value(dummies: Array, links: Links, found: Findings) -> int | None:
    """The placeholder action that all of `dummies` are, if few other rows have it, or else None.

    `dummies` is `[episodes]`: the code in `DUMMIES` of each one's first action, or of its last.
    """
    count = len(dummies)
    # One number may well be 0 by chance.
    is_vector = getattr(found.index.schema.get("action"), "ndim", 1) > 1
    is_too_few = count < _FEWEST_EPISODES and not is_vector and found.options.suspect_rows == "auto"
    if is_too_few or not dummies.all() or np.ptp(dummies) or links.lengths.min() < 2:
        return None
    others = _rows_with(int(dummies[0]), links, found) - count
    return DUMMIES[dummies[0] - 1] if others < min(count, 0.01 * links.rows) else None


def _is_unlikely(count: int, links: Links, found: Findings) -> bool:
    """Whether it is unlikely that `count` rows all have no reward, given how many others do not."""
    share = (_rows_with("no reward", links, found) - count + 1) / (links.rows - count + 2)
    return bool(share < 0.5 and share**count < _CHANCE)


def _rows_with(tallied: str | int, links: Links, found: Findings) -> int:
    """A count from the tally, plus the blank rows that were kept as steps, which it leaves out."""
    blank = links.segments["length"][links.segments["is_blank"]].sum()
    return int(found.index.tally.rows[tallied] + blank * (tallied in ("no reward", 1)))


def _drops(found: Findings, doubt: Doubt, place: str, problem: str, is_sure: bool) -> bool:
    """Whether to leave the rows out. If neither the data nor the user has said, it asks."""
    if is_sure or found.options.suspect_rows == "drop":
        found.decisions.append(f"{problem}; such rows are no steps, as at {place}")
        return True
    answers: Sequence[Answer] = [Answer("such rows are no steps", DROP), _KEEP]
    found.ask(problem, doubt, place, problem, answers)
    return False
