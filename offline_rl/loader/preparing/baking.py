"""`Baker`: runs the first stages of a chain once, on the blocks that are being prepared."""

import dataclasses
from collections.abc import Callable, Mapping

from offline_rl.connectors.base import Augmentation, Fitted, Target
from offline_rl.connectors.builtin.embedding import Embedding
from offline_rl.connectors.builtin.observations import COMPILED, ChannelsFirst, DecodePNG
from offline_rl.connectors.graph.chain import Chain
from offline_rl.connectors.graph.stage import Stage, column_of
from offline_rl.core import column_names
from offline_rl.core.episodes import Episodes
from offline_rl.core.specs import Spec
from offline_rl.data.prepared.compressing import LEAST_IN_MEMORY
from offline_rl.data.stats import with_content_hashes
from offline_rl.loader import row_stages

# By column: the stages that it goes through, in order.
Lineages = dict[str, list[Stage]]

# Frames stay PNG or JPEG if, as LZ4, each would pass this size and grow by more than this factor.
_LARGE_FRAME_BYTES, _MAX_GROWTH = 2**16, 4


def can_be_baked(stage: Stage) -> bool:
    """Whether it turns each row of an observation into a new one, the same way every time."""
    name = stage.connector.writes
    is_plain = not isinstance(stage.connector, Fitted | Augmentation | Target)
    reads_itself = [column_of(key) for key in stage.input_keys] == [name]
    # Checks, selections and estimates need the other columns as they were logged.
    return is_plain and reads_itself and stage.is_per_step and column_names.root(name) == "obs"


def lineages(chain: Chain, accepts: Callable[[Stage], bool]) -> Lineages:
    """For each stored column, the leading stages that can be baked and that `accepts` allows.

    The list stops at a version of the column that several stages read.
    """
    found: Lineages = {}
    for name in chain.inputs:
        key = name
        while len(readers := chain.readers_of(key)) == 1:
            if not (can_be_baked(readers[0]) and accepts(readers[0])):
                break
            found.setdefault(name, []).append(readers[0])
            key = readers[0].output
    return found


def cached_lineages(chain: Chain) -> Lineages:
    """The stages to bake into the cache.

    Those are built-in frame stages that do not enlarge a row, and all up to a pretrained model.
    """
    models = [key for key, stage in chain.stages.items() if isinstance(stage.connector, Embedding)]
    costly = {stage.output for stage in chain.stages_for(models)}

    def accepts(stage: Stage) -> bool:
        if stage.output in costly:
            return True
        is_ours = type(stage.connector) in COMPILED
        shrinks = stage.spec.nbytes <= chain.spec(stage.inputs[0].key).nbytes
        return is_ours and shrinks and stage.spec.dtype == "uint8"

    return lineages(chain, accepts)


@dataclasses.dataclass(frozen=True)
class Baker:
    """Runs each column's stages on a block, skipping those that are already baked into it."""

    inputs: Mapping[str, Spec]
    lineages: Lineages
    # The most that one column of a block's frames may take in memory.
    room: int = LEAST_IN_MEMORY

    @property
    def signatures(self) -> dict[str, tuple[str, ...]]:
        """By column, the signatures of its stages, as in `Episodes.baked`."""
        return {name: tuple(s.signature for s in stages) for name, stages in self.lineages.items()}

    @property
    def stages(self) -> list[Stage]:
        return [stage for stages in self.lineages.values() for stage in stages]

    @property
    def runs_a_model(self) -> bool:
        return any(isinstance(stage.connector, Embedding) for stage in self.stages)

    def without_growth(self, example: Episodes) -> "Baker":
        """A baker that leaves large pictures as PNG or JPEG, if no stage shrinks them."""
        kept = dict(self.lineages)
        for name, stages in self.lineages.items():
            if {type(s.connector) for s in stages} != {DecodePNG, ChannelsFirst}:
                continue
            frames = Baker(self.inputs, {name: stages})(example).columns[name]
            is_large = frames.nbytes > _LARGE_FRAME_BYTES * len(frames)
            if is_large and frames.nbytes > _MAX_GROWTH * example.columns[name].nbytes:
                del kept[name]
        return dataclasses.replace(self, lineages=kept)

    def __call__(self, block: Episodes) -> Episodes:
        # Which episodes are held out must not depend on what is baked.
        columns = dict(with_content_hashes(block).columns)
        baked = {}
        for name, stages in self.lineages.items():
            if name not in columns:
                continue
            baked[name] = self.signatures[name]
            already_baked = len(block.baked.get(name, ()))
            remaining = stages[already_baked:]
            if not remaining:
                continue
            chain = Chain([], dict(self.inputs), {stage.output: stage for stage in stages})
            given = {remaining[0].inputs[0].key: self._as_input(block, name)}
            key = remaining[-1].output
            made = row_stages.computed(
                chain, remaining, given, [key], block.error_at, pack=True, room=self.room
            )
            columns[name] = made[key]
        return block.replace(columns=columns, baked=baked)

    def _as_input(self, block: Episodes, name: str) -> object:
        column = block.columns[name]
        spec = self.inputs[name]
        if spec.encoding or name in block.baked:
            return column
        return column.astype(spec.dtype, copy=False)
