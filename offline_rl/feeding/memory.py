"""Divides the memory budget, and decides whether the data stays in memory."""

import dataclasses
from pathlib import Path
from typing import Literal

import psutil

from offline_rl.errors import UserError
from offline_rl.feeding.recipe import Recipe
from offline_rl.io.source import Demand
from offline_rl.io.survey import Size
from offline_rl.limits import format_size, parse_size
from offline_rl.store import ENTRY

# Shares of the budget. What is left is for files being read and for held-out episodes.
_RESIDENT, _WINDOW, _IN_FLIGHT, HELD_OUT = 0.85, 0.3, 0.2, 0.05
_LARGEST_WINDOW, _LARGEST_ITEM = 2**32, 2**24
_FEWEST_WINDOW_ROWS = 64


def budget_bytes(budget: int | str | None) -> int:
    """The default is half of this machine's memory, or of its container's."""
    if budget is not None:
        return parse_size(budget)
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else ""
    total = psutil.virtual_memory().total
    return int(min(total, int(text) if text.isdigit() else total) // 2)


def block_bytes(budget: int) -> int:
    """How much of a file to parse at a time."""
    return max(2**14, min(Demand.block_bytes, budget // 512))


@dataclasses.dataclass(frozen=True)
class Memory:
    mode: Literal["decoded", "encoded", "streamed"]
    # For one node.
    budget: int
    predicted: int
    row_bytes: int
    # Learners on a node share resident data, and divide the budget when they stream.
    learners: int = 1

    @staticmethod
    def plan(
        recipe: Recipe, size: Size | None, budget: int, learners: int = 1, copies: int = 1
    ) -> "Memory":
        """Data of no known size is streamed.

        `copies` is 2 where resident data is loaded and then moved to shared memory.
        """
        row_bytes = recipe.working_row_bytes + ENTRY.itemsize
        if size is not None:
            entries = size.entries * (ENTRY.itemsize + 8)
            decoded = size.rows * recipe.row_bytes + entries
            if copies * decoded <= _RESIDENT * budget:
                return Memory("decoded", budget, decoded, row_bytes)
            # Encoded blocks are joined into one array, so they are held twice for a moment.
            if recipe.is_encoded and 2 * (size.nbytes + entries) <= _RESIDENT * budget:
                return Memory("encoded", budget, size.nbytes + entries, row_bytes)
        memory = Memory("streamed", budget, 0, row_bytes, learners)
        context = recipe.context
        needed = _FEWEST_WINDOW_ROWS + 4 * (context.before + context.after + context.ending)
        if memory.window_bytes < needed * row_bytes:
            raise UserError(
                f"A memory budget of {format_size(budget)} is too small to stream this data. "
                f"Give at least {format_size(1.01 * needed * row_bytes * learners / _WINDOW)}."
            )
        predicted = learners * (2 * memory.window_bytes + memory.in_flight_bytes)
        return dataclasses.replace(memory, predicted=predicted)

    @property
    def window_bytes(self) -> int:
        return min(_LARGEST_WINDOW, int(_WINDOW * self.budget / self.learners))

    @property
    def in_flight_bytes(self) -> int:
        return min(32 * _LARGEST_ITEM, int(_IN_FLIGHT * self.budget / self.learners))

    def item_rows(self, workers: int) -> int:
        """How many rows one worker decodes at a time."""
        return max(8, min(_LARGEST_ITEM, self.in_flight_bytes // (2 * workers + 2)) // self.row_bytes)

    def __str__(self) -> str:
        how = "streamed" if self.mode == "streamed" else f"in memory, {self.mode}"
        return (
            f"{how}; about {format_size(self.predicted)} of a budget of {format_size(self.budget)}"
        )
