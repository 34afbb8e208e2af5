"""Works one item ahead of the consumer, on a thread or on a CUDA stream."""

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
    """Builds each `BuiltBatch` on a CUDA stream of its own, while the one before trains."""
    if device.type != "cuda":
        yield from batches
        return
    side_stream = torch.cuda.Stream(device)

    def build() -> Generator[Any, None, None]:
        with torch.cuda.device(device), torch.cuda.stream(side_stream):
            for batch in batches:
                yield batch, side_stream.record_event()

    for batch, ready in in_background(build()):
        main_stream = torch.cuda.current_stream(device)
        main_stream.wait_event(ready)
        for tensor in batch.columns.values():
            tensor.record_stream(main_stream)
        yield batch
