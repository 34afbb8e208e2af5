"""The memory budget: its default, and how much of it reading may take."""

from pathlib import Path
from typing import NamedTuple

import psutil

from offline_rl.core.errors import UserError
from offline_rl.core.limits import format_size, parse_size

# Python and torch take several times this, so reading is not held to less.
_SMALLEST_WORKSPACE = 2**26
_SMALLEST_BLOCK, LARGEST_BLOCK = 2**14, 2**23
_RESIDENT_SHARE = 0.85
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


class Budget(NamedTuple):
    """The bytes of memory that a node has for data, and how many learners share them."""

    nbytes: int
    learners: int = 1
    # The size of the learners' shared memory, if resident data is to be copied there.
    shared_bytes: float | None = None
    # Whether indexing may keep the tables that it parsed on the disk.
    may_spill: bool = False

    def holds(self, resident_bytes: int, beside: int = 0) -> bool:
        """Whether decoded data of this size fits, with `beside` more bytes of source blocks."""
        if self.shared_bytes is None:
            return resident_bytes + beside <= _RESIDENT_SHARE * self.nbytes
        fits_twice = 2 * resident_bytes + beside <= _RESIDENT_SHARE * self.nbytes
        return fits_twice and resident_bytes <= _RESIDENT_SHARE * self.shared_bytes


def budget_bytes(budget: int | str | None) -> int:
    """The budget in bytes. The default is half of this machine's memory, or its container's."""
    if budget is not None:
        return parse_size(budget)
    return min([int(psutil.virtual_memory().total), *_cgroup_limits()]) // 2


def block_bytes(budget: int, workers: int = 1) -> int:
    """How much of a file to parse at a time. Several blocks are on their way to each worker."""
    return max(_SMALLEST_BLOCK, min(LARGEST_BLOCK, budget // max(40, 10 * workers)))


def workspace(budget: int) -> int:
    """The most bytes that one indivisible object, such as an episode or an index, may take."""
    return max(budget, _SMALLEST_WORKSPACE)


def require(needed: float, budget: int | None, what: str, advice: str = "") -> None:
    """Raises if `needed` bytes exceed the budget. Call it before allocating them."""
    if budget is not None and needed > workspace(budget):
        raise UserError(
            f"{what} needs at least {format_size(needed)}, more than the memory budget of "
            f"{format_size(budget)}. Raise --memory-budget (memory_budget=){advice}."
        )


def _cgroup_limits() -> list[int]:
    """The memory limits of this process's cgroups and of their parents, in versions 1 and 2."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    limits = []
    for line in lines:
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for folder in (group, *group.parents):
            for file in (
                _CGROUP_ROOT / folder / "memory.max",
                _CGROUP_ROOT / "memory" / folder / "memory.limit_in_bytes",
            ):
                if file.exists() and (text := file.read_text().strip()).isdigit():
                    limits.append(int(text))
    return limits
