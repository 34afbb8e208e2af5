"""The Breakout player that `record` ships with. It moves to where the ball will land."""

from typing import Any

_BALL_X, _BALL_Y, _PADDLE_X = 99, 101, 72
_NOOP, _FIRE, _RIGHT, _LEFT = range(4)
# In the RAM's units: where the ball turns at each wall, and where it meets the paddle.
_LEFT_WALL, _RIGHT_WALL, _PADDLE_Y = 55, 202, 176
# From the paddle's position to the ball's, for a hit in its middle.
_MIDDLE = 6
# A press moves the paddle this far in its own step, and as far again in the next.
_MOVE = 11.5
_DIRECTIONS = {_RIGHT: 1, _LEFT: -1}


class BreakoutExpert:
    """Plays one emulator. It reads three bytes of its RAM, all of which the screen shows too."""

    def __init__(self, ale: Any) -> None:
        self._ale = ale
        self.reset()

    def reset(self) -> None:
        self._last_ball = (0, 0)
        self._last_action = _NOOP

    def __call__(self, obs: object) -> int:
        x, y, paddle = self._ale.getRAM()[[_BALL_X, _BALL_Y, _PADDLE_X]].tolist()
        self._last_action = self._towards_ball(x, y, paddle) if y else _FIRE
        self._last_ball = (x, y)
        return self._last_action

    def _towards_ball(self, x: int, y: int, paddle: int) -> int:
        last_x, last_y = self._last_ball
        is_falling = 0 < last_y < y
        steps_left = max(0, _PADDLE_Y - y) / (y - last_y) if is_falling else 0
        landing = _reflected(x + steps_left * (x - last_x))
        comes_to_rest = paddle + _MOVE * _DIRECTIONS.get(self._last_action, 0)
        gap = landing - _MIDDLE - comes_to_rest
        # Just before the ball lands, only a part of a press's move comes in time.
        move = _MOVE * (min(2, max(steps_left, 0.5)) if is_falling else 2)
        if abs(gap) <= move / 2 + 1:
            return _NOOP
        return _RIGHT if gap > 0 else _LEFT


def _reflected(x: float) -> float:
    """Where a ball is that would be at `x` if there were no walls."""
    width = _RIGHT_WALL - _LEFT_WALL
    return _RIGHT_WALL - abs((x - _LEFT_WALL) % (2 * width) - width)
