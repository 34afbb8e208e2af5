"""`Recipe`: what preparing does to a source, and the pass that does it."""

import dataclasses
import functools
from collections.abc import Collection, Generator
from typing import Any

from offline_rl.connectors.builtin.observations import ChannelsFirst
from offline_rl.core.episodes import Episodes
from offline_rl.core.specs import Spec
from offline_rl.data import packing
from offline_rl.data.packing import Item, Packer
from offline_rl.data.source import ReadRequest, Source
from offline_rl.loader.preparing.baking import Baker

# Blocks on their way: read, waiting for a worker, in its hands, and waiting to be written.
_BLOCKS_PER_WORKER = 16
_SMALLEST_SHARD_BYTES, _USUAL_SHARD_BYTES, _LARGEST_SHARD_BYTES = 2**16, 2**22, 2**25
# Larger data gets larger shards, since each takes milliseconds to open, at every start.
_USUAL_SHARDS = 32


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A source, the columns to keep of it, and the stages to bake into them."""

    source: Source
    baker: Baker
    # The top-level columns to keep. None is all.
    wanted: frozenset[str] | None = None
    # For the manifest: the connectors that are baked, and those that the user gave after them.
    connectors: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    later_connectors: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def packer(self) -> Packer:
        baker = self.baker
        if baker.lineages:
            baker = baker.without_growth(self.source.example)
        # With nothing to bake, Ray's workers need not import torch.
        return Packer(self.source.schema, baker if baker.lineages else None)

    @functools.cached_property
    def example(self) -> Episodes:
        return self.packer(self.source.example)

    @property
    def turned(self) -> dict[str, tuple[str, int]]:
        """The pictures that are stored channels first, for the manifest.

        Each has its `ChannelsFirst` stage's signature, and its number of axes as users see it.
        """
        turned = {}
        for name in self.example.baked:
            spec = self.example.specs[name]
            stages = self.baker.lineages[name]
            turning = next((s for s in stages if isinstance(s.connector, ChannelsFirst)), None)
            channels_last = Spec((*spec.shape[1:], *spec.shape[:1]), spec.dtype)
            if turning and len(spec.shape) == 3 and channels_last.is_channels_last_image:
                was_grey = len(self.baker.inputs[name].shape) == 2
                is_grey = was_grey and spec.shape[0] == 1 and spec.dtype == "uint8"
                turned[name] = turning.signature, 2 if is_grey else 3
        return turned

    @property
    def least_bytes(self) -> int:
        """A low guess of the shards' size. Text and unused columns make files look larger."""
        return self.source.size * self.example.nbytes // self.source.example.nbytes // 4

    def items(self, numbers: Collection[int]) -> Generator[Item, None, None]:
        """Reads these partitions. Their blocks come in any order."""
        source = self.source
        budget = source.budget.nbytes
        engine = source.reading_engine.replace(queue_bytes=budget // 4)
        usual = min(_LARGEST_SHARD_BYTES, max(_USUAL_SHARD_BYTES, source.size // _USUAL_SHARDS))
        affordable = budget // (_BLOCKS_PER_WORKER * engine.threads)
        shard_bytes = max(_SMALLEST_SHARD_BYTES, min(usual, affordable))
        row_bytes = -(-self.example.nbytes // int(self.example.obs_offsets[-1]))
        request = ReadRequest(self.wanted, shard_bytes, budget)
        read = functools.partial(packing.read_part, source.schema, request, shard_bytes, row_bytes)
        tasks = [functools.partial(read, n, source.partitions[n]) for n in numbers]
        yield from engine.run(tasks, self.packer.of_item, ordered=False)
        source.check_files()
