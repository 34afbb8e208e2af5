"""One pass over the data, which gathers its steps and what each player would do at them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import torch
from torch.nn import functional

from offline_rl.core import column_names, memory
from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import DataError, UserError
from offline_rl.core.progress import Progress
from offline_rl.core.randomness import uniform
from offline_rl.core.specs import Array, Spec
from offline_rl.data.source import Source
from offline_rl.data.stats import content_hashes

# The columns that can give the logging policy's probability of each action.
PROBABILITY_COLUMNS = ("action_logp", "action_prob")
# Among the steps' columns: the logger's log-probability, and the prefix of a player's columns.
LOGGER = "@logger"
_PLAYER = "@player"
_BLOCK_ROWS = 2**14
# For the memory estimate: the steps are copied as they are joined and encoded, and fitted Q holds
# about 400 float64s for each step.
_COPIES, _ESTIMATOR_BYTES_A_STEP = 4, 3200
_THUMBNAIL = 8
Decider = Callable[[Episodes], Columns]


@dataclasses.dataclass
class Scores:
    """The steps of the episodes whose random `draw` is below `share`, laid end to end."""

    # A row for every episode: its `draw`, its `return`, and what `EpisodeSketch` takes.
    episodes: Columns
    # The data's columns of numbers and labels, and each player's under a prefix of its own.
    steps: Columns
    share: float = 1

    @property
    def is_sampled(self) -> Array:
        return np.asarray(self.episodes["draw"] < self.share)

    def sampled(self, share: float) -> "Scores":
        if share >= self.share:
            return self
        lengths, draws = (self.episodes[name][self.is_sampled] for name in ("length", "draw"))
        rows = np.flatnonzero(np.repeat(draws < share, lengths))
        return Scores(self.episodes, cols.take_all(self.steps, rows), share)

    def of_player(self, number: int) -> Columns:
        prefix = f"{_PLAYER}{number}/"
        names = [name for name in self.steps if name.startswith(prefix)]
        return {name.removeprefix(prefix): self.steps[name] for name in names}


def score(
    source: Source, deciders: Mapping[int, Decider], needs_pictures: bool, progress: bool
) -> Scores:
    """Reads the data once, and adds each decider's columns to its steps.

    Whenever the steps outgrow the memory budget, a random 30% of the kept episodes is dropped.
    `deciders` are by the players' numbers. `needs_pictures` keeps a thumbnail of each picture.
    """
    budget = source.budget.nbytes
    parts: list[Scores] = []
    share, episodes, needed = 1.0, 0, 0
    with Progress("Scoring", "episode", None, progress) as bar:
        for block in (part for read in source.map() for part in read.in_blocks(_BLOCK_ROWS)):
            block.require_finite(("action", "reward"), fills=False)
            steps = _own_columns(block, needs_pictures)
            for number, decider in deciders.items():
                decided = decider(block)
                steps |= {f"{_PLAYER}{number}/{name}": decided[name] for name in decided}
            part = Scores(_episode_table(block, first_number=episodes), steps)
            episodes += len(block)

            longest = int(block.lengths.max())
            for_longest = _bytes_needed(part) * longest / block.steps
            memory.require(for_longest, budget, f"Evaluating an episode of {longest:,} steps")
            parts.append(part.sampled(share))
            needed += _bytes_needed(parts[-1])
            while needed > memory.workspace(budget):
                share *= 0.7
                parts = [each.sampled(share) for each in parts]
                needed = sum(map(_bytes_needed, parts))
            bar.advance(len(block), block.steps)
    if not needed:
        memory.require(2 * memory.workspace(budget), budget, "Evaluating these long episodes")
    tables, step_parts = zip(*((each.episodes, each.steps) for each in parts), strict=True)
    return Scores(cols.concat_all(tables), cols.concat_all(step_parts), share)


def joined(passes: Sequence[Scores]) -> Scores:
    """Merges passes over the same episodes, which differ in the columns of their observations."""
    share = min(each.share for each in passes)
    first, *others = (each.sampled(share) for each in passes)
    steps = dict(first.steps)
    for number, other in enumerate(others):
        if not np.array_equal(other.episodes["length"], first.episodes["length"]):
            raise UserError(
                "The policies read other columns, and find other episodes in them. Repair the bad "
                "records that are skipped, or compare in an environment with --env (env=)."
            )
        for name, column in other.steps.items():
            if column_names.root(name) == "obs":
                steps[f"obs/@{number}/{name}"] = column
            elif name.startswith(_PLAYER):
                steps[name] = column
    return Scores(first.episodes, steps, share)


def _bytes_needed(scores: Scores) -> int:
    steps = int(scores.episodes["length"][scores.is_sampled].sum())
    return _COPIES * cols.nbytes(scores.steps) + _ESTIMATOR_BYTES_A_STEP * steps


def _episode_table(block: Episodes, first_number: int) -> Columns:
    return {
        "id": block.ids,
        "length": block.lengths,
        "terminated": block.terminated,
        "content": content_hashes(block),
        "return": block.returns if "reward" in block.columns else np.zeros(len(block)),
        "draw": uniform(first_number + np.arange(len(block))),
    }


def _own_columns(block: Episodes, needs_pictures: bool) -> Columns:
    """The block's columns of numbers and labels, each with a row for each step."""
    columns = _logger_log_probs(block)
    for name, spec in block.specs.items():
        is_picture = spec.encoding == "image" or spec.is_picture
        is_observed = column_names.root(name) == "obs"
        if is_picture and is_observed and needs_pictures:
            is_encoded = spec.encoding == "image"
            slices = [block.decoded(name)] if is_encoded else cols.in_slices(block.columns[name])
            column = np.concatenate([_thumbnails(pictures, spec) for pictures in slices])
        elif is_picture or spec.encoding == "bytes" or (spec.encoding and spec.shape):
            continue
        else:
            column = cols.unpacked(block.columns[name])
        columns[name] = cols.take(column, block.obs_rows) if is_observed else column
    return columns


def _thumbnails(pictures: Array, spec: Spec) -> Array:
    """`[N, channels, 8, 8]`."""
    small = []
    for part in torch.from_numpy(np.array(pictures)).split(256):
        if spec.is_channels_last_image:
            part = part.reshape(len(part), *spec.shape[:2], -1).movedim(-1, 1)
        planes = part.reshape(len(part), -1, *part.shape[-2:]).float()
        small.append(functional.adaptive_avg_pool2d(planes, _THUMBNAIL))
    return torch.cat(small).numpy()


def _logger_log_probs(block: Episodes) -> Columns:
    """The logging policy's log-probability of each action, if the data has it."""
    name = next((name for name in PROBABILITY_COLUMNS if name in block.columns), None)
    if name is None or isinstance(block.columns[name], pa.Array):
        return {}
    log_probs = torch.tensor(cols.unpacked(block.columns[name]), dtype=torch.float64).flatten()
    if name == "action_prob":
        log_probs = log_probs.log()
    is_density = any(
        block.specs[each].is_float for each in column_names.under("action", block.specs)
    )
    is_valid = log_probs.isfinite() & (is_density | (log_probs < 1e-3))
    if not is_valid.all():
        place = block.place(name, int((~is_valid).nonzero()[0]))
        allowed = "above 0" if is_density else "above 0 and at most 1"
        raise DataError(
            f"{place}: '{name}' must give the logged action a probability {allowed}. Repair the "
            "column, or remove it."
        )
    return {LOGGER: log_probs.numpy()}
