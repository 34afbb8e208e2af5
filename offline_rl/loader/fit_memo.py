"""Remembers the statistics of built-in stages on prepared data, for the next run."""

import contextlib
from pathlib import Path

import safetensors.torch

from offline_rl.connectors.base import Stats
from offline_rl.connectors.graph.chain import Chain
from offline_rl.connectors.graph.stage import Stage
from offline_rl.data.prepared import cache
from offline_rl.data.prepared.folder import write_atomically
from offline_rl.data.prepared.manifest import key_of
from offline_rl.data.source import Source


def recall(source: Source, chain: Chain, stage: Stage) -> Stats | None:
    """The saved statistics of this stage, or None if they are missing or damaged."""
    with contextlib.suppress(OSError, cache.NoRoomError):
        path = _path(source, chain, stage)
        content = path.read_bytes() if path else b""
        checksum, _, tensors = content.partition(b"\n")
        if checksum == key_of(tensors).encode():
            return safetensors.torch.load(tensors)
    return None


def remember(source: Source, chain: Chain, stage: Stage, stats: Stats) -> None:
    # It only saves time, so a cache that cannot be written is no fault.
    with contextlib.suppress(OSError, cache.NoRoomError):
        if path := _path(source, chain, stage):
            tensors = safetensors.torch.save({name: stats[name].contiguous() for name in stats})
            write_atomically(path, key_of(tensors).encode() + b"\n" + tensors)


def _path(source: Source, chain: Chain, stage: Stage) -> Path | None:
    """The statistics' file, or None if they cannot be cached, as when a user's code made them."""
    stages = chain.stages_for([stage.output])
    if not (source.key and source.prepared and all(each.is_built_in for each in stages)):
        return None
    name = key_of(source.key, [each.signature for each in stages], chain.chunk)
    return source.prepared[0].node_entry().path / f"fitted-{name}"
