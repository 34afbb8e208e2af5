"""Ends a learner that has lost touch with another host.

A cut link closes no connection, so a learner would go on waiting in its collective operation. That
wait cannot have a short timeout, since the first learner may evaluate or upload for hours.
"""

import contextlib
import datetime
import os
import re
import threading
from collections.abc import Iterator

import torch
import torch.distributed as dist

from offline_rl.core.terminal import say

LOST_HOST = (
    "Another learner has stopped, or its host has not answered for a minute. Check the hosts and "
    "their network. --resume goes on from the last checkpoint."
)
_LONGEST_SILENCE = datetime.timedelta(seconds=60)
_BEAT_SECONDS = 1
# gloo's and NCCL's messages for a peer that is gone. A restart would not cure their other errors.
_PEER_IS_GONE = re.compile(
    r"connection (closed|reset)|broken pipe|read error|remote process exited|timed out|timeout",
    re.IGNORECASE,
)


def is_lost_peer(error: BaseException) -> bool:
    # gloo reports a broken connection as a plain RuntimeError.
    is_collective = isinstance(error, dist.DistError) or "gloo" in str(error).lower()
    return is_collective and bool(_PEER_IS_GONE.search(str(error)))


@contextlib.contextmanager
def beating() -> Iterator[None]:
    """Within the block, this process exits if another learner falls silent. All must enter it."""
    group = dist.new_group(backend="gloo", timeout=_LONGEST_SILENCE)
    is_over = threading.Event()
    thread = threading.Thread(target=_beat, args=(group, is_over), daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def _beat(group: dist.ProcessGroup, is_over: threading.Event) -> None:
    """Each beat also tells whether a learner has left the block, so that all stop together."""
    any_has_left = torch.zeros((), dtype=torch.int32)
    while not any_has_left:
        any_has_left.fill_(is_over.wait(_BEAT_SECONDS))
        try:
            dist.all_reduce(any_has_left, dist.ReduceOp.MAX, group)
        except RuntimeError:
            if is_over.is_set():
                return
            say(f"Error: {LOST_HOST}", to_stderr=True, essential=False)
            # No exception can reach a thread that waits in gloo or NCCL.
            os._exit(1)
