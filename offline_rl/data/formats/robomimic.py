"""robomimic's HDF5 files, which MimicGen and LIBERO also write."""

import functools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.core import column_names
from offline_rl.core.errors import BadRowError, DataError, MalformedError, warn
from offline_rl.data.bad_records import parsing
from offline_rl.data.blocks import Block, FileSlice
from offline_rl.data.formats import hdf5, keyed
from offline_rl.data.formats.base import Format
from offline_rl.data.formats.keyed import TASK, KeyChoice, StoredEpisode
from offline_rl.data.options import ReadOptions
from offline_rl.data.storage.files import File
from offline_rl.data.tables import roles

_DEMO = re.compile(r"demo_(\d+)")
# robomimic never writes these, so such a file is read as groups of any arrays.
_OTHER_FLAGS = {name for role in roles.FLAGS for name in roles.USUAL_NAMES[role]} - {"dones"}
# In LIBERO, row t of these keys belongs to step t. The other keys are recorded after the action.
_RECORDED_IN_TIME = ("actions", "rewards", "dones", "states")
_SLICE_BYTES = 2**26


class Robomimic(Format):
    """Each group `data/demo_N` is an episode, and each list in `mask` is a split."""

    name = "robomimic"
    options = keyed.OPTIONS | {"split"}

    def detect(self, file: File, head: bytes) -> bool:
        if not head.startswith(hdf5.MAGIC):
            return False
        with hdf5.opened(file) as top:
            demos = hdf5.members(top, "data")
            if not demos or not all(map(_DEMO.fullmatch, demos)):
                return False
            members = set(hdf5.members(top["data"], demos[0]))
            if "actions" not in members or members & _OTHER_FLAGS:
                return False
            is_raw = "states" in members and "env_args" in top["data"].attrs
            return bool(hdf5.members(top["data"][demos[0]], "obs")) or is_raw

    def slices(self, file: File, head: bytes, options: ReadOptions) -> list[FileSlice]:
        with hdf5.opened(file) as top:
            demos = sorted(top["data"], key=column_names.natural_key)
            task = _libero_task(top["data"], file)
            choice = _choose_keys(hdf5.arrays(top["data"][demos[0]]), task, options, file)
            demo_bytes = file.size // len(demos)
            if options.split is not None:
                demos = _in_mask(top, demos, options.split, file)
        reading = choice.reading("with its group")
        demos_per_slice = max(1, _SLICE_BYTES // demo_bytes)
        slices = []
        for start in range(0, len(demos), demos_per_slice):
            own = demos[start : start + demos_per_slice]
            read = functools.partial(_read, file, choice, task, own)
            size = len(own) * demo_bytes
            slices.append(
                FileSlice(file.name, self.name, size, read, whole_episodes=True, reading=reading)
            )
        return slices


def _libero_task(data: Any, file: File) -> str | None:
    """The instruction, if the file is LIBERO's."""
    if "problem_info" not in data.attrs:
        return None
    with parsing(file.name, "LIBERO's problem_info"):
        # Some files have it as a list of words or letters.
        words = json.loads(data.attrs["problem_info"])["language_instruction"]
        return "".join(words).strip('"')


def _choose_keys(
    arrays: Mapping[str, Any], task: str | None, options: ReadOptions, file: File
) -> KeyChoice:
    keys = [key for key in arrays if arrays[key].shape and column_names.root(key) != "next_obs"]
    usual = {key: key for key in column_names.under("obs", keys)} | {"action": "actions"}
    if "rewards" in keys:
        usual["reward"] = "rewards"
    if not column_names.under("obs", keys) and not options.columns:
        raise DataError(
            f"{file.name} has the simulator's states, but no observations. Extract those with "
            "robomimic's dataset_states_to_obs.py, or train on the states with --column obs=states."
        )
    cameras = [key for key in keys if keyed.is_camera(arrays[key])]
    if task is not None:
        keys.append(TASK)
        # Its width follows the scene, which differs among the files of a suite.
        if "states" not in roles.chosen_names(options):
            keys = [key for key in keys if key != "states"]
    return KeyChoice.of(keys, usual, cameras, options, file.name)


def _in_mask(top: Any, demos: list[str], split: str, file: File) -> list[str]:
    masks = hdf5.arrays(top["mask"]) if hdf5.members(top, "mask") else {}
    if split not in masks:
        raise DataError(f"{file.name} has no split {split!r}. Its masks are {list(masks)}.")
    listed = set(hdf5.load(masks[split]))
    present = [demo for demo in demos if demo in listed]
    if not present:
        raise DataError(f"{file.name} holds none of the demos of {split!r}. Choose another split.")
    if len(present) < len(listed):
        warn(f"{file.name} holds only {len(present)} of the {len(listed)} demos of {split!r}.")
    return present


def _read(
    file: File, choice: KeyChoice, task: str | None, demos: list[str], options: ReadOptions
) -> Iterator[Block]:
    with hdf5.opened(file) as top:
        find = functools.partial(_stored_demo, file, top["data"], choice, task, options)
        numbered = [(int(demo.removeprefix("demo_")), demo) for demo in demos]
        yield from choice.read(f"{file.name}, demo_", "a robomimic demo", numbered, find, options)


def _stored_demo(
    file: File, data: Any, choice: KeyChoice, task: str | None, options: ReadOptions, demo: str
) -> StoredEpisode:
    if not hdf5.members(data, demo):
        raise MalformedError("expected a group of arrays")
    arrays = hdf5.arrays(data[demo], options.budget, f"{file.name}, {demo}")
    steps = len(arrays["actions"])
    declared = data[demo].attrs.get("num_samples", steps)
    if declared != steps:
        raise MalformedError(f"num_samples is {declared}, but it has {steps} actions")
    observed = roles.used(choice.sources, column_names.under("obs", choice.sources))
    has_final_obs = steps > 0 and all(
        f"next_{k}" in arrays for k in observed if k != TASK or task is None
    )
    # LIBERO steps first and records afterwards, so its first action has no observation.
    groups = set(map(column_names.root, arrays))
    is_late = task is not None and steps > 1 and "obs" in groups and "next_obs" not in groups

    def load(key: str, role: str) -> Any:
        rows = stored(key, role)
        if not is_late:
            return rows
        if key in _RECORDED_IN_TIME:
            return rows[1:]
        return rows if role == "obs" and "states" not in observed else rows[:-1]

    def stored(key: str, role: str) -> Any:
        if key == TASK and task is not None:
            return pa.array([task] * (steps + (role == "obs" and has_final_obs)), pa.large_string())
        if key not in arrays:
            raise BadRowError(0, "expected this array, but the demo has none")
        if len(arrays[key]) != steps:
            raise BadRowError(0, f"expected {steps} rows, but found {len(arrays[key])}")
        rows = hdf5.load(arrays[key])
        if role == "obs" and has_final_obs:
            return np.concatenate([rows, hdf5.load(arrays[f"next_{key}"], slice(-1, None))])
        return rows

    nbytes = sum(arrays[key].nbytes for key in choice.keys_for(options) if key in arrays)
    return StoredEpisode(load, nbytes, terminated=_has_succeeded(arrays))


def _has_succeeded(arrays: Mapping[str, Any]) -> bool:
    """Whether the demo ends in success.

    `dones` alone cannot tell: robomimic may set it at every last step. So the reward counts too.
    """
    last = {
        key: hdf5.load(arrays[key], slice(-1, None))
        for key in ("dones", "rewards")
        if key in arrays
    }
    return "dones" in last and all(np.any(values > 0) for values in last.values())
