"""The `Store` protocol: what a Loader needs from the place that holds its episodes."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.errors import UserError
from offline_rl.loader.samplers import Sampler

# A store's position, as JSON. Checkpoints hold it, so its keys never change. `{}` is the start.
Cursor = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Pool:
    """Episodes that can be read now, and the sampler positions `start:stop` to draw from them."""

    arrays: EpisodeArrays
    sampler: Sampler
    # Positions of the sampler. An endless pool stops at infinity.
    start: int
    stop: float
    # This plus a sample's position is the seed for its augmentations and views.
    noise_seed: int
    # Maps a position to the cursor that resumes at it.
    cursor_at: Callable[[int], Cursor]
    # Whether to build several batches at once. A pool for a single batch gains nothing.
    builds_ahead: bool = True


class Store(Protocol):
    """Holds the episodes that batches are sampled from, as a series of `Pool`s.

    Resident and mapped data is one pool. A stream gives a new one each time the last is used up.
    """

    def pools(self, seed: int, passes: int | None, cursor: Cursor) -> Iterator[Pool]:
        """From `cursor` to the end of `passes` passes, or for ever.

        Asking for the next pool may overwrite the one before.
        """

    def samples_per_pass(self) -> int: ...

    def identity(self) -> dict[str, Any]:
        """What must be equal for a cursor to mean the same place in another store."""

    @property
    def survives_fork(self) -> bool:
        """Whether a forked process could go on with it now."""


def no_samples() -> UserError:
    return UserError(
        "The data gives no samples. If they are transitions, each needs a next observation or a "
        "termination: name the column with --column next_obs=SOURCE, or log longer episodes."
    )
