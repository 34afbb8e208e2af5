"""The Pong player that `record` ships with: a small MLP on four bytes of the console's RAM."""

from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load

# Ball x, ball y, own paddle, other paddle. All four can be seen on the screen.
RAM_BYTES = [49, 54, 51, 50]
# No more than a four-frame stack shows, so that a clone can know all that the expert knows.
HISTORY = 4
WEIGHTS_FILE = "pong_expert.safetensors"

Weights = dict[str, NDArray[np.float32]]


def features(positions: NDArray[np.float32]) -> NDArray[np.float32]:
    """The network's input, from `[N, HISTORY, 4]` positions with the oldest first."""
    now = positions[:, -1]
    speeds = np.clip(np.diff(positions, axis=1) / 8, -3, 3).reshape(len(positions), -1)
    ball_y = now[:, 1:2]
    paddles_y = now[:, 2:]
    ball_to_paddles = ball_y - paddles_y
    parts = [(now - 128) / 50, speeds, ball_to_paddles / 50, np.tanh((ball_to_paddles - 5) / 12)]
    return np.concatenate(parts, axis=1, dtype=np.float32)


def logits(weights: Weights, inputs: NDArray[np.float32]) -> NDArray[np.float32]:
    hidden = np.tanh(inputs @ weights["0.weight"].T + weights["0.bias"])
    hidden = np.tanh(hidden @ weights["2.weight"].T + weights["2.bias"])
    return hidden @ weights["4.weight"].T + weights["4.bias"]


class PongExpert:
    """Plays one emulator greedily. It reads that emulator's RAM and ignores the observation."""

    def __init__(self, ale: Any) -> None:
        self._ale = ale
        self._weights = load((resources.files(__package__) / WEIGHTS_FILE).read_bytes())
        self.reset()

    def reset(self) -> None:
        self._positions = np.zeros((1, HISTORY, len(RAM_BYTES)), np.float32)

    def __call__(self, obs: object) -> int:
        self._positions = np.roll(self._positions, -1, axis=1)
        self._positions[0, -1] = self._ale.getRAM()[RAM_BYTES]
        return int(logits(self._weights, features(self._positions)).argmax())
