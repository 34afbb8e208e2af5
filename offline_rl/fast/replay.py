"""Records the forward and backward pass of a built-in loss once, and replays it on new batches."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from torch import Tensor, nn

from offline_rl.algorithms.base import UpdateContext
from offline_rl.core import column_names
from offline_rl.fast.capture import Capture
from offline_rl.loader.collation import Batch, nested

Terms = dict[str, Tensor]
# Computes the loss on a batch, sets each weight's `grad`, and returns the terms to log.
Backward = Callable[[Batch, UpdateContext], Terms]


class WatchedContext(UpdateContext):
    """An `UpdateContext` that records the loss's calls of `every` and its reads of `number`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # `every(period)` by period. The recording is valid for any update with the same results.
        self.answers: dict[int, bool] = {}
        # If the loss reads `number`, it cannot be replayed: the recording would freeze its value.
        self.has_read_number = False

    @classmethod
    def of(cls, step: UpdateContext) -> Self:
        return cls(**{field.name: getattr(step, field.name) for field in dataclasses.fields(step)})

    @property
    def number(self) -> int:
        self.has_read_number = True
        return self._number

    @number.setter
    def number(self, number: int) -> None:
        self._number = number

    def every(self, period: int) -> bool:
        self.answers[period] = self._number % period == 0
        return self.answers[period]

    def draw_again(self, step: UpdateContext) -> None:
        """Draws new random numbers before a replay. On a CPU, the replay draws them itself."""


@dataclasses.dataclass(eq=False)
class Recording:
    """One branch of the loss. `replay` runs it again, on the same memory."""

    replay: Callable[[], None]
    context: WatchedContext
    # The tensors that it reads and writes.
    batch: Mapping[str, Tensor]
    terms: Terms
    gradients: list[Tensor | None]

    def serves(self, step: UpdateContext) -> bool:
        answers = self.context.answers
        return all(step.every(period) == answer for period, answer in answers.items())


class Replayer:
    """Wraps a `Backward`: records it the first time the loss takes a branch, and then replays."""

    def __init__(
        self, backward: Backward, networks: nn.Module, on_giving_up: Callable[[], None]
    ) -> None:
        """`on_giving_up` is called should the loss read a tensor's values or `step.number`."""
        self._on_giving_up = on_giving_up
        self._has_given_up = False
        self._backward = backward
        self._weights = [weight for weight in networks.parameters() if weight.requires_grad]
        self._recordings: list[Recording] = []

    def __call__(self, batch: Batch, step: UpdateContext) -> Terms:
        if self._has_given_up:
            return self._backward(batch, step)
        for recording in self._recordings:
            if recording.serves(step):
                return self._replay(recording, batch, step)
        inputs = {name: values.clone() for name, values in column_names.flatten("", batch).items()}
        return self._record(inputs, step)

    def _record(self, inputs: dict[str, Tensor], step: UpdateContext) -> Terms:
        """Makes an ordinary update on the flattened batch, and adds its recording."""
        context = WatchedContext.of(step)
        with Capture() as capture:
            terms = self._backward(nested(dict(inputs)), context)
        if context.has_read_number or not capture.is_replayable:
            self._give_up()
            return terms
        gradients = [weight.grad for weight in self._weights]
        self._recordings.append(Recording(capture.replay, context, inputs, terms, gradients))
        return terms

    def _replay(self, recording: Recording, batch: Batch, step: UpdateContext) -> Terms:
        for name, values in column_names.flatten("", batch).items():
            recording.batch[name].copy_(values)
        recording.context.draw_again(step)
        recording.replay()
        self._set_gradients(recording.gradients)
        return recording.terms

    def _set_gradients(self, gradients: Sequence[Tensor | None]) -> None:
        for weight, gradient in zip(self._weights, gradients, strict=True):
            weight.grad = gradient

    def _give_up(self) -> None:
        self._has_given_up = True
        self._recordings.clear()
        self._on_giving_up()
