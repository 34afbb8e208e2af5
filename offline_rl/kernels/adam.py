"""AdamW's step for many small tensors at once. torch would wake its threads for each."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from offline_rl.kernels import callback, floats, kernel, team
from offline_rl.kernels.floats import floats_at

# The moments of a weight with no gradient would decay into denormal numbers, which are slow.
_NEGLIGIBLE = np.float32(1e-30)


class Step(NamedTuple):
    """The addresses of `size` float32 in each of four tensors, and of some single ones."""

    size: int
    weight: int
    gradient: int
    mean: int
    square: int
    # The steps so far, this one included.
    steps: int
    # The learning rate, the weight decay, one minus each of the two betas, and epsilon.
    settings: int


_FIELDS = len(Step._fields)


def take(steps: Sequence[Step], threads: int) -> None:
    team.job(_take_parts, steps, threads, threads)()


@functools.partial(kernel, error_model="numpy")
def _move(step: Step, start: int, stop: int) -> None:
    weight, gradient = floats_at(step.weight), floats_at(step.gradient)
    means, squares = floats_at(step.mean), floats_at(step.square)
    settings, count = floats_at(step.settings), np.float64(floats_at(step.steps)[0])
    lr, mean_rate, square_rate, epsilon = settings[0], settings[2], settings[3], settings[4]
    kept = np.float32(1 - lr * settings[1])
    stride = np.float32(lr / (1 - (1 - np.float64(mean_rate)) ** count))
    correction = np.float32((1 - (1 - np.float64(square_rate)) ** count) ** -0.5)
    for n in range(start, stop):
        mean = means[n] + mean_rate * (gradient[n] - means[n])
        square = squares[n] + square_rate * (gradient[n] * gradient[n] - squares[n])
        weight[n] = kept * weight[n] - stride * mean / (np.sqrt(square) * correction + epsilon)
        means[n] = np.float32(0) if abs(mean) < _NEGLIGIBLE else mean
        squares[n] = np.float32(0) if square < _NEGLIGIBLE else square


@callback
def _take_parts(job: Any) -> None:
    parts = job[team.PARTS]
    part = floats.claim(job)
    while part < parts:
        for index in range(job[team.COUNT]):
            step = floats.read_as(Step, job, team.TASKS + index * _FIELDS)
            _move(step, step.size * part // parts, step.size * (part + 1) // parts)
        part = floats.claim(job)
