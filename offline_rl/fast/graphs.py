"""Captures the forward and backward pass of a built-in loss as a CUDA graph, and replays that.

On vectors, launching an update's 200 small kernels takes far longer than running them.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import UpdateContext
from offline_rl.core.errors import warn
from offline_rl.fast.replay import Backward, Recording, Replayer, Terms, WatchedContext
from offline_rl.loader.collation import Batch, nested

# As a share of a tensor's norm. Some kernels add in no fixed order, and bf16 has 8 bits.
_TOLERANCE = 0.02


class _CapturedContext(WatchedContext):
    """Its random numbers are inputs of the graph, which are drawn before each replay."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.noises: list[Tensor] = []
        self._drawn: Iterator[Tensor] | None = None

    def uniform(self, *shape: int) -> Tensor:
        if self._drawn is not None:
            return next(self._drawn)
        self.noises.append(super().uniform(*shape))
        return self.noises[-1]

    def repeat(self) -> None:
        """From now on, `uniform` gives the same tensors again."""
        self._drawn = iter(self.noises)

    def draw_again(self, step: UpdateContext) -> None:
        for noise in self.noises:
            noise.copy_(step.uniform(*noise.shape[1:]))


class GraphReplayer(Replayer):
    """A `Replayer` whose recordings are CUDA graphs.

    Each branch of the loss first runs eagerly, and is then captured. Its second update is run both
    ways, to compare them. After any failure, the run goes on eagerly, and has lost no update.
    """

    def __init__(
        self, backward: Backward, networks: nn.Module, on_giving_up: Callable[[], None]
    ) -> None:
        super().__init__(backward, networks, on_giving_up)
        self._buffers = list(networks.buffers())
        self._stream = torch.cuda.Stream()
        self._checked: list[Recording] = []

    def _record(self, inputs: dict[str, Tensor], step: UpdateContext) -> Terms:
        context = _CapturedContext.of(step)
        main_stream = torch.cuda.current_stream()
        self._stream.wait_stream(main_stream)
        # cuBLAS and cuDNN set themselves up for each stream, and cannot do so within a capture.
        with torch.cuda.stream(self._stream):
            terms = self._backward(nested(dict(inputs)), context)
            gradients = self._take_gradients()
            try:
                self._recordings.append(self._captured(inputs, context))
            except RuntimeError as error:
                self._fail(error)
        main_stream.wait_stream(self._stream)
        for tensor in (*terms.values(), *context.noises, *gradients):
            if tensor is not None:
                tensor.record_stream(main_stream)
        self._set_gradients(gradients)
        return terms

    def _captured(self, inputs: dict[str, Tensor], context: _CapturedContext) -> Recording:
        """Captures one update as a graph. That runs no kernel, so no running mean is updated."""
        if context.has_read_number:
            raise RuntimeError("the loss reads the update's number")
        context.repeat()
        graph = torch.cuda.CUDAGraph()
        # Another thread builds the next batch meanwhile.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            terms = self._backward(nested(dict(inputs)), context)
        return Recording(graph.replay, context, inputs, terms, self._take_gradients())

    def _replay(self, recording: Recording, batch: Batch, step: UpdateContext) -> Terms:
        if recording in self._checked:
            return super()._replay(recording, batch, step)
        self._checked.append(recording)

        # The first replay is undone, and compared with the ordinary update, which counts.
        before = [buffer.clone() for buffer in self._buffers]
        random_state = step.generator.get_state()
        replayed = None
        try:
            replayed = self._results(super()._replay(recording, batch, step))
        except RuntimeError as error:
            self._fail(error)
        for buffer, values in zip(self._buffers, before, strict=True):
            buffer.copy_(values)
        step.generator.set_state(random_state)
        self._take_gradients()

        terms = self._backward(batch, step)
        if replayed and not all(map(_is_close, replayed, self._results(terms))):
            self._fail("a replay differs from an ordinary update")
        return terms

    def _results(self, terms: Terms) -> list[Tensor]:
        """Copies of all that an update computes."""
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        return [each.double().clone() for each in (*terms.values(), *gradients, *self._buffers)]

    def _take_gradients(self) -> list[Tensor | None]:
        gradients = [weight.grad for weight in self._weights]
        self._set_gradients([None] * len(gradients))
        return gradients

    def _fail(self, cause: object) -> None:
        warn(f"The run goes on without CUDA graphs, and so more slowly: {cause}")
        self._checked.clear()
        self._give_up()


def _is_close(replayed: Tensor, ordinary: Tensor) -> bool:
    # Buffers may be infinite, as those of `BoundedValues` are at first, and inf - inf is NaN.
    difference = torch.where(replayed == ordinary, 0, replayed - ordinary).norm()
    return bool(difference <= _TOLERANCE * ordinary.nan_to_num(0, 0, 0).norm() + 1e-6)
