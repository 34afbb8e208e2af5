"""Works one item ahead of the consumer."""

import contextlib
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

T = TypeVar("T")
_END: Any = object()


def in_background(items: Generator[T, None, None]) -> Generator[T, None, None]:
    """The next item is begun only when the consumer asks for this one, so two exist at most."""
    pool = ThreadPoolExecutor(1, "offline-rl-feed")
    try:
        coming = pool.submit(next, items, _END)
        while (item := coming.result()) is not _END:
            coming = pool.submit(next, items, _END)
            yield item
    finally:
        with contextlib.suppress(RuntimeError):
            pool.submit(items.close)
        pool.shutdown(wait=False)


def on_side_stream(batches: Iterator[Any], device: torch.device) -> Iterator[Any]:
    """Builds `(batch, cursor)` pairs on a CUDA stream of their own, while the last one trains."""
    if device.type != "cuda":
        yield from batches
        return
    side = torch.cuda.Stream(device)

    def built() -> Generator[Any, None, None]:
        with torch.cuda.device(device), torch.cuda.stream(side):
            for item in batches:
                yield item, side.record_event()

    for (batch, cursor), ready in in_background(built()):
        main = torch.cuda.current_stream(device)
        main.wait_event(ready)
        for tensor in batch.values():
            tensor.record_stream(main)
        yield batch, cursor
