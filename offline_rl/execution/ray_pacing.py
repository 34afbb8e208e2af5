"""A backpressure policy that limits how many items ray.data has in flight.

Ray's own policies share one budget in bytes. Reading, which is faster, fills that, and decoding
then runs one task at a time. Its scheduler also idles for 0.1 s at a turn while tasks are running,
and once the consumer is the slower side it spins on a core that the learner needs.
"""

import time
from typing import Any

import ray.data
from ray.data._internal.execution import backpressure_policy as policies
from ray.data._internal.execution import streaming_executor_state

_TURN_SECONDS = 0.03
_DEPTH = "offline_rl.depth"


class _Pacing(policies.ResourceBudgetBackpressurePolicy):
    """Ray's budget holds only for what is read out of order. All else is counted in items."""

    _next_turn = 0.0

    def can_add_input(self, op: Any) -> bool:
        if _reads(op):
            return super().can_add_input(op)
        held = op.num_active_tasks() + self._topology[op].total_enqueued_output_blocks()
        return bool(held < self._data_context.get_config(_DEPTH))

    def max_task_output_bytes_to_read(self, op: Any) -> int | None:
        if not _reads(op):
            return None
        # The scheduler asks this once in each turn.
        time.sleep(max(0, self._next_turn - time.monotonic()))
        self._next_turn = time.monotonic() + _TURN_SECONDS
        if self._topology[op].output_queue.num_blocks >= self._data_context.get_config(_DEPTH):
            return 0
        return super().max_task_output_bytes_to_read(op)


def _reads(op: Any) -> bool:
    return bool(op.input_dependencies) and not op.input_dependencies[0].input_dependencies


def pace(context: ray.data.DataContext, depth: int, readers: int | None) -> None:
    """At most `depth` items are being decoded or wait to be taken, and as many wait for that."""
    context.set_config(_DEPTH, depth)
    # Keeping Ray's budgets is a fifth of its scheduler's work, and only parallel readers need them.
    context.op_resource_reservation_enabled = readers != 1
    context.set_config(
        policies.ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY,
        [policies.ConcurrencyCapBackpressurePolicy, _Pacing],
    )
    # This one is not in the context, and so holds for the whole process.
    streaming_executor_state.WAIT_FOR_TASK_COMPLETION_TIMEOUT_S = _TURN_SECONDS
