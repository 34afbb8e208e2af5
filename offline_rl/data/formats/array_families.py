"""Arrays saved by imitation, OGBench, Dreamer, ExORL and V-D4RL, told apart by their keys.

Each library lines up observations, actions and rewards in its own way.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from offline_rl.core.errors import MalformedError
from offline_rl.core.specs import Array
from offline_rl.data.blocks import Block, FileSlice
from offline_rl.data.formats import keyed
from offline_rl.data.formats.keyed import KeyChoice, StoredEpisode
from offline_rl.data.options import ReadOptions
from offline_rl.data.storage.files import File
from offline_rl.data.tables import roles

# By key. Each has a `shape` and a `dtype`, and reads rows when it is sliced.
Arrays = Mapping[str, Any]
# Takes the file and the memory budget.
Opener = Callable[[File, int | None], AbstractContextManager[Arrays]]

_OGBENCH_KEYS = {"observations", "actions", "terminals"}
_OGBENCH_NAME = re.compile(r".*-(navigate|stitch|explore|play|noisy)(-\w+)*-v\d+(-\w+)*\.npz")
_EPISODE_NAME = re.compile(r"(episode_\d+|\d{8}T\d{6}[-_]\w+)[-_]\d+\.npz")
_DREAMER_FLAGS = ("is_first", "is_last", "is_terminal", "discount", "step_type")
# Neither observed nor flags: Dreamer's logs, and the agent's own states that version 3 saves.
_DREAMER_OTHERS = re.compile(
    r"action|reward|physics|logprob|stepid|consec|deter|stoch|log_.*|(log|dyn|enc|dec)/.*"
)
_FIRST_STEP, _LAST_STEP = 0, 2


class Span(NamedTuple):
    """An episode's rows: those of its observations with the final one, and those of its steps."""

    observations: slice
    steps: slice
    terminated: bool = False
    truncated: bool = True


@dataclasses.dataclass(frozen=True)
class Family:
    """One library's archives: what its keys are, and how its rows are cut into episodes."""

    name: str
    # For `inspect`: the rest of a sentence that starts "An episode ends".
    ends: str
    # The default key for each of our column names, such as `{"action": "acts"}`.
    usual: Mapping[str, str]
    # The keys that only `spans` reads. They do not become columns.
    bookkeeping: tuple[str, ...]
    spans: Callable[[Arrays], list[Span]]
    options: frozenset[str] = keyed.OPTIONS
    # The roles that are stored one row late: row t has the value of step t-1.
    late: tuple[str, ...] = ()

    def slices(
        self, file: File, opener: Opener, arrays: Arrays, options: ReadOptions
    ) -> list[FileSlice]:
        """The file as one slice. `arrays` is its content, which `opener` gives again later."""
        choice = self._choose_keys(arrays, options, file.name)
        read = functools.partial(self._read, file, opener, choice)
        reading = choice.reading(self.ends)
        return [
            FileSlice(
                file.name,
                self.name,
                file.size,
                read,
                whole_episodes=True,
                reading=reading,
                options=self.options,
            )
        ]

    def _choose_keys(self, arrays: Arrays, options: ReadOptions, place: str) -> KeyChoice:
        pickled = [key for key in arrays if arrays[key].dtype.hasobject]
        keys = [k for k in arrays if arrays[k].shape and k not in (*self.bookkeeping, *pickled)]
        cameras = [key for key in keys if keyed.is_camera(arrays[key])]
        usual = {ours: key for ours, key in self.usual.items() if key in keys}
        choice = KeyChoice.of(keys, usual, cameras, options, place)
        left_out = {**choice.left_out, **dict.fromkeys(pickled, "pickled Python objects")}
        return dataclasses.replace(choice, left_out=left_out)

    def _read(
        self, file: File, opener: Opener, choice: KeyChoice, options: ReadOptions
    ) -> Iterator[Block]:
        with opener(file, options.budget) as arrays:
            row_bytes = sum(
                arrays[key].nbytes // max(1, len(arrays[key])) for key in choice.keys_for(options)
            )
            find = functools.partial(self._stored_episode, arrays, row_bytes)
            spans = enumerate(self.spans(arrays))
            expected = f"an episode of {self.name}"
            yield from choice.read(f"{file.name}, episode ", expected, spans, find, options)

    def _stored_episode(self, arrays: Arrays, row_bytes: int, span: Span) -> StoredEpisode:
        def load(key: str, role: str) -> Array:
            rows = span.observations if role == "obs" else span.steps
            if role in self.late:
                rows = slice(rows.start + 1, rows.stop + 1)
            return np.asarray(arrays[key][rows])

        nbytes = row_bytes * (span.observations.stop - span.observations.start)
        return StoredEpisode(load, nbytes, span.terminated, span.truncated)


def family_of(arrays: Arrays, file_name: str) -> Family | None:
    """The archive's family, or None for a plain table of steps, such as Stable Baselines'."""
    keys = set(arrays)
    has_imitation_keys = {"obs", "acts", "indices"} <= keys
    if has_imitation_keys and arrays["indices"].shape[:1] != arrays["acts"].shape[:1]:
        usual = {"obs": "obs", "action": "acts", "reward": "rews"}
        return Family("imitation", "at indices", usual, ("indices", "terminal"), _imitation_spans)
    # OGBench stores no further key that has a role, such as `rewards` or `timeouts`.
    has_only_states = keys >= _OGBENCH_KEYS and not any(map(roles.role_named, keys - _OGBENCH_KEYS))
    if has_only_states and ("qpos" in keys or _OGBENCH_NAME.fullmatch(file_name)):
        usual = {"obs": "observations", "action": "actions"}
        return Family(
            "ogbench",
            "at the final observation that terminals marks",
            usual,
            ("terminals",),
            _ogbench_spans,
            options=keyed.OPTIONS | {"split"},
        )
    is_dreamer_3 = {"stepid", "is_first", "is_terminal", "action", "reward"} <= keys
    if is_dreamer_3 or _starts_with_a_reset(arrays, file_name):
        series = [key for key in arrays if arrays[key].shape and key not in _DREAMER_FLAGS]
        observed = [key for key in series if not _DREAMER_OTHERS.fullmatch(key)]
        usual = keyed.observation_names({key: key for key in observed})
        usual |= {"action": "action", "reward": "reward"}
        return Family(
            "dreamer",
            "before the next reset",
            usual,
            _DREAMER_FLAGS,
            _dreamer_spans,
            late=("reward",) if is_dreamer_3 else ("action", "reward"),
        )
    return None


def _starts_with_a_reset(arrays: Arrays, file_name: str) -> bool:
    """Whether each action is stored with the observation that it led to, as in Dreamer and ExORL.

    RLDS has the same flags, but stores an action with the observation that it was taken from. The
    sign of Dreamer's alignment is a zero action and reward in the first row of every episode.
    """
    is_named_as_episode = _EPISODE_NAME.fullmatch(file_name)
    is_of_dm_env = "physics" in arrays or "step_type" in arrays or is_named_as_episode
    has_dreamer_flags = {"is_first", "is_terminal"} <= set(arrays)
    has_flags = has_dreamer_flags or ("discount" in arrays and is_of_dm_env)
    if not has_flags or not {"action", "reward"} <= set(arrays):
        return False
    if any(key.startswith("next") or arrays[key].dtype.hasobject for key in arrays):
        return False
    if not all(arrays[key].shape and len(arrays[key]) > 1 for key in ("action", "reward")):
        return False
    if is_named_as_episode:
        return not np.any(arrays["action"][:1]) and not np.any(arrays["reward"][:1])
    # A discrete action 0 is no sign of a reset, and a robot may well start at rest.
    if arrays["action"].dtype.kind != "f" or not np.any(arrays["action"][-1:]):
        return False
    starts = np.flatnonzero(_is_first(arrays)).tolist()
    return not any(
        np.any(arrays[key][row : row + 1]) for key in ("action", "reward") for row in starts
    )


def _is_first(arrays: Arrays) -> Array:
    is_first = np.zeros(len(arrays["action"]), bool)
    if "step_type" in arrays:
        is_first = np.ravel(arrays["step_type"][:]) == _FIRST_STEP
    elif "is_first" in arrays:
        is_first = np.ravel(arrays["is_first"][:]) != 0
    is_first[0] = True
    return is_first


def _require_rows(arrays: Arrays, rows: int, *keys: str) -> None:
    for key in keys:
        if key in arrays and len(arrays[key]) != rows:
            raise MalformedError(f"expected {rows} rows of '{key}', but found {len(arrays[key])}")


def _imitation_spans(arrays: Arrays) -> list[Span]:
    """`terminal` is also true at a time limit, so a tie for the longest counts as truncated."""
    steps = len(arrays["acts"])
    bounds = np.r_[0, arrays["indices"][:], steps].astype(np.int64)
    lengths = np.diff(bounds)
    if (lengths < 0).any():
        raise MalformedError(
            f"episode {np.argmax(lengths < 0)} ends before it starts, by 'indices'"
        )
    _require_rows(arrays, steps + len(lengths), "obs")
    _require_rows(arrays, steps, "rews")
    _require_rows(arrays, len(lengths), "terminal")
    has_ended = arrays["terminal"][:] if "terminal" in arrays else np.ones(len(lengths), bool)
    is_longest = lengths == lengths.max()
    at_limit = is_longest & (is_longest.sum() > 1)
    spans = []
    for number, (start, stop) in enumerate(itertools.pairwise(bounds.tolist())):
        # Each earlier episode has one more observation than it has steps.
        observations = slice(start + number, stop + number + 1)
        terminated = bool(has_ended[number] and not at_limit[number])
        spans.append(Span(observations, slice(start, stop), terminated))
    return spans


def _ogbench_spans(arrays: Arrays) -> list[Span]:
    rows = len(arrays["terminals"])
    _require_rows(arrays, rows, *(key for key in arrays if arrays[key].shape))
    is_final = np.ravel(arrays["terminals"][:]) != 0
    stops = (np.flatnonzero(is_final[:-1]) + 1).tolist()
    return [
        Span(slice(start, stop), slice(start, stop - 1), truncated=bool(is_final[stop - 1]))
        for start, stop in itertools.pairwise([0, *stops, rows])
    ]


def _dreamer_spans(arrays: Arrays) -> list[Span]:
    rows = len(arrays["action"])
    _require_rows(arrays, rows, *(key for key in arrays if arrays[key].shape))
    flags = {key: np.ravel(arrays[key][:]) for key in _DREAMER_FLAGS if key in arrays}
    is_last = flags.get("is_last", np.ones(rows))
    if "step_type" in flags:
        is_last = flags["step_type"] == _LAST_STEP
    is_terminal = flags["is_terminal"] if "is_terminal" in flags else flags["discount"] == 0
    starts = np.flatnonzero(_is_first(arrays))[1:].tolist()
    return [
        Span(
            slice(start, stop),
            slice(start, stop - 1),
            bool(is_terminal[stop - 1]),
            bool(is_last[stop - 1]),
        )
        for start, stop in itertools.pairwise([0, *starts, rows])
    ]
