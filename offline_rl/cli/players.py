"""What the commands evaluate: a run, `random`, `always:ACTION`, or `FILE.py:FUNCTION`."""

import contextlib
import json
from typing import Any

import offline_rl as orl
from offline_rl.core import user_code

_ALWAYS = "always:"


def is_rule(text: str) -> bool:
    """Whether the text names something other than a run."""
    from offline_rl.evaluation.players import is_random

    return is_random(text) or text.startswith(_ALWAYS) or ".py:" in text


def of(text: str) -> Any:
    """The function that the text names. Any other text is left for `compare` or `evaluate`."""
    if text.startswith(_ALWAYS):
        action = text.removeprefix(_ALWAYS)
        # What is not a number or a list of them is a label.
        with contextlib.suppress(ValueError):
            action = json.loads(action)
        return lambda obs: action
    if ".py:" not in text:
        return text
    file, _, name = text.rpartition(":")
    function = getattr(user_code.load(file), name, None)
    if not callable(function):
        raise orl.UserError(f"{file} has no function {name!r}. Name one that takes an observation.")
    return function
