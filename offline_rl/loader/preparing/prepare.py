"""`prepare`: writes a dataset as shards that training maps."""

import uuid
from collections.abc import Sequence
from typing import Any

from offline_rl.connectors import base
from offline_rl.connectors.builtin import defaults
from offline_rl.connectors.builtin.observations import DecodePNG
from offline_rl.connectors.graph import probing
from offline_rl.connectors.graph.building import build
from offline_rl.connectors.graph.chain import Chain
from offline_rl.core import addresses, column_names, memory
from offline_rl.core.errors import UserError, warn
from offline_rl.core.memory import Budget
from offline_rl.core.signals import exit_on_termination
from offline_rl.core.video_frames import VideoFrames
from offline_rl.data.dataset import Dataset, source_of
from offline_rl.data.opening import read
from offline_rl.data.prepared import cache
from offline_rl.data.prepared.manifest import MANIFEST, key_of
from offline_rl.data.prepared.writer import FolderWriter, is_ours
from offline_rl.data.source import Source
from offline_rl.data.storage.store import PathLike, locate
from offline_rl.loader.preparing import baked, baking
from offline_rl.loader.preparing.recipe import Recipe, write_shards


def prepare(
    data: Dataset,
    out: PathLike,
    *,
    connectors: Sequence[Any] | None = None,
    overwrite: bool = False,
    memory_budget: int | str | None = None,
) -> Dataset:
    """Reads, checks and decodes the data once, into a folder or URI that `read` opens again.

    The same call goes on after an interruption, and remakes shards that are lost or damaged.

    Args:
        connectors: Stages to bake in, such as `[DecodePNG(), Resize(84)]` or your own that work on
            one step of one observation. The default decodes images, and makes large video small. A
            policy that is trained on the result has them in its chain, and `batches` does not run
            them again.
        overwrite: Replaces other prepared data in `out`, once the new is complete.
        memory_budget: The most that preparing may take. The default is half of the memory.
    """
    source = source_of(data)
    if source.shares:
        raise UserError("Prepared data holds no weights. Prepare each dataset, and mix those.")
    source.limit_to(Budget(memory.budget_bytes(memory_budget)), may_use_disk=True)
    source.check_files()
    source.stop_if_in_doubt(["steps"])
    recipe = _recipe(baked.as_logged(source), connectors)
    storage, path = locate(out)
    writer = FolderWriter(storage, path, addresses.bare(out), _key(recipe))
    with exit_on_termination():
        _check_target(writer, source, overwrite)
        folder = write_shards(recipe, writer, shows_progress=True, repairs=not overwrite)
    source.release()
    for warning in folder.manifest.all_warnings:
        source.warnings.record(warning)
    return read(out)


def _recipe(source: Source, given: Sequence[Any] | None) -> Recipe:
    specs = source.schema.specs
    if given is None:
        names = column_names.under("obs", specs)
        given = [DecodePNG(column=name) for name in names if specs[name].encoding == "image"]
        for name in names:
            if isinstance(source.example.columns[name], VideoFrames):
                given += defaults.shrinking(name, specs[name])
        given += baked.later_connectors(source) or []
    connectors = baked.with_baked(list(map(base.as_connector, base.require_list(given))), source)
    chain = build(connectors, specs, samples=source.example.columns)
    count = _bakeable_count(chain, source)
    if count < len(connectors):
        warn(
            f"{connectors[count]._label()} cannot be baked in, so it and the connectors after it "
            "run for each batch. They are the chain of `train` and `batches` when none is given."
        )
    chain = build(connectors[:count], specs, samples=source.example.columns)
    baker = baking.Baker(chain.inputs, baking.lineages(chain, lambda stage: True))
    described = [each for each in probing.described(chain) if each]
    return Recipe(source, baker, None, described, list(map(base.describe, connectors[count:])))


def _bakeable_count(chain: Chain, source: Source) -> int:
    """How many connectors, from the first, can be baked."""
    for stage in chain.stages.values():
        name = stage.connector.writes
        # Missing values are filled in first, with the mean of the episodes that a run trains on.
        may_be_filled = source.fill and name in chain.inputs and chain.inputs[name].is_float
        if stage.number and (may_be_filled or not baking.can_be_baked(stage)):
            return stage.number - 1
    return len(chain.connectors)


def _key(recipe: Recipe) -> str:
    """A hash of the files, options and code. A call with the same key reuses existing shards."""
    described = [*recipe.connectors, *recipe.later_connectors]
    settings = [(each.get("name"), each.get("fields"), each.get("function")) for each in described]
    origins = [each.get("origin", {}) for each in recipe.connectors]
    code = [[each.get(key) for key in ("instructions", "numbers", "results")] for each in origins]
    return key_of(recipe.source.content_key or uuid.uuid4().hex, settings, code)


def _check_target(writer: FolderWriter, source: Source, overwrite: bool) -> None:
    with cache.writing(writer.name):
        if writer.storage.is_file(writer.path):
            raise UserError(f"{writer.name} is a file. Name a new folder to prepare into.")
        names = writer.names()
    if not all(map(is_ours, names)):
        raise UserError(f"{writer.name} holds files that prepare did not write. Name a new folder.")
    if any(folder.path == writer.path for folder in source.prepared):
        raise UserError(f"{writer.name} is the data that is being read. Name a new folder.")
    present = writer.present()
    is_unfinished = present is not None and present.manifest.parts is None
    is_same = present is not None and present.manifest.key == writer.key
    if MANIFEST in names and not (overwrite or is_unfinished or is_same):
        raise UserError(
            f"{writer.name} holds data that was prepared from other files, options or code. Name "
            "a new folder, or add --overwrite (overwrite=True)."
        )
