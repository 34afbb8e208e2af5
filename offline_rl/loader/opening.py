"""`open_data`: makes a source ready for sampling, for both `train` and `batches`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from offline_rl.connectors.base import text_decoders
from offline_rl.connectors.builtin.embedding import EmbedText
from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Spec
from offline_rl.data.labels import Labels
from offline_rl.data.source import Source
from offline_rl.data.stats import DatasetStats
from offline_rl.loader import fitting
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.holdout import NO_HOLDOUT, Holdout
from offline_rl.loader.memory_plan import MemoryPlan
from offline_rl.loader.prefetch import in_background
from offline_rl.loader.preparing import staging
from offline_rl.loader.stores.base import Store
from offline_rl.loader.stores.loading import load
from offline_rl.loader.stores.resident import ResidentStore
from offline_rl.loader.stores.stream_reader import StreamReader
from offline_rl.loader.stores.streaming import Feeder, StreamingStore


class Survey(NamedTuple):
    """What is known of the data, from its first rows or from all of it."""

    # Its text and ids are replaced by integer codes, which are positions in `labels`.
    source: Source
    labels: Labels
    stats: DatasetStats | None = None
    holdout: Holdout = NO_HOLDOUT
    # What was decided from the data, as lines for the run's summary.
    notes: tuple[str, ...] = ()


class Consumer(Protocol):
    """The steps of `open_data` that `train` and `batches` implement differently."""

    def glance(self, source: Source) -> Survey:
        """Surveys the first rows."""

    def survey(self, source: Source, draft: BatchPlan) -> Survey:
        """Surveys all the rows of the columns that `draft` reads."""

    def plan(self, survey: Survey) -> BatchPlan:
        """Plans the batches for the surveyed data. The chain need not be fitted yet."""


@dataclasses.dataclass(frozen=True)
class OpenData:
    """Data that is ready to be sampled. It can be sent to another process."""

    plan: BatchPlan
    memory: MemoryPlan
    holdout: Holdout
    # Resident data is in `arrays`. Mapped and streamed data is read from `source` by each learner.
    arrays: EpisodeArrays | None
    source: Source | None
    # Fetches a shard's bytes from the node that prepared it, for learners on other nodes.
    fetch: Callable[[str], bytes] | None = None

    def store(
        self, device: torch.device, sharers: int = 1, reuse: int = 1, feed: Feeder = in_background
    ) -> Store:
        """`sharers` is the number of learners on `device`. The rest is as in `StreamingStore`."""
        arrays = self.arrays
        if arrays is None:
            assert self.source is not None
            if self.memory.mode == "streamed":
                is_shared = feed is not in_background
                reader = StreamReader(self.source, self.plan, self.memory, self.holdout, is_shared)
                return StreamingStore(reader, reuse, feed)
            arrays = load(self.source, self.plan, self.memory, self.holdout, self.fetch)
        return ResidentStore(arrays, self.plan.sample_spec, device, sharers)


def labelled_specs(connectors: Any, source: Source) -> dict[str, Spec]:
    """The specs of the columns that may be label-encoded: all but text that a `Decoder` reads."""
    specs = source.schema.specs
    given = connectors if isinstance(connectors, Sequence) else ()
    for each in given:
        is_idle = isinstance(each, EmbedText) and not text_decoders([each], specs)
        if is_idle and not source.prepared:
            texts = [name for name in specs if specs[name].encoding == "text"]
            raise UserError(
                f"EmbedText finds no text in '{each.column}'. The columns of text are {texts}. "
                "Make one a part of the observation, as with columns={'obs/task': 'task'}."
            )
    taken = text_decoders(given, specs)
    return {name: spec for name, spec in specs.items() if name not in taken}


def open_data(
    source: Source,
    consumer: Consumer,
    batch_size: int,
    stream: bool,
    shows_progress: bool,
) -> tuple[OpenData, Survey]:
    """Reads the files once, surveys the data, fits the chain, and loads the data if it fits."""
    # A draft from the first rows shows a wrong chain at once, and says which columns to read.
    source.stop_if_in_doubt(["steps"])
    draft = consumer.plan(consumer.glance(source))
    source.stop_if_in_doubt(draft.doubts)

    # The one pass over the files, into memory or into the cache. Later passes read that.
    source, is_streamed = staging.staged(source, draft, stream, shows_progress)
    survey = consumer.survey(source, draft)

    plan = consumer.plan(survey)
    fitted_on = survey.source
    if fitted_on.fill is not None and survey.holdout.threshold:
        # Fit on training episodes only, or fill values would leak held-out data into validation.
        fitted_on = fitted_on.transformed(survey.holdout.training_side)
    plan = dataclasses.replace(plan, chain=fitting.fitted(plan.chain, fitted_on))

    size = None
    if not is_streamed:
        size = survey.stats.size if survey.stats else source.measure(draft.wanted)
    memory = MemoryPlan.choose(plan, survey.source, size, batch_size)
    opened = functools.partial(OpenData, plan, memory, survey.holdout)
    if memory.mode == "resident":
        return opened(load(survey.source, plan, memory, survey.holdout), None), survey
    return opened(None, survey.source.detached()), survey
