"""Opens files as a `Source`, without reading them if the cache has them prepared."""

import contextlib
import functools
from collections.abc import Callable, Sequence

from offline_rl.core import addresses
from offline_rl.core.errors import DataError, UserError
from offline_rl.core.memory import Budget
from offline_rl.data.blocks import FORMAT_OPTIONS, FileSlice
from offline_rl.data.formats import detection, prepared, registry
from offline_rl.data.options import ReadOptions
from offline_rl.data.prepared import cache
from offline_rl.data.prepared.folder import PreparedFolder
from offline_rl.data.prepared.manifest import key_of
from offline_rl.data.source import Contents, Source
from offline_rl.data.storage.files import File
from offline_rl.execution.engines import Engine

# Chooses an engine, given the size of the files in bytes.
EngineChoice = Callable[[int], Engine]


def open_files(
    files: Sequence[File], options: ReadOptions, engine_for: EngineChoice, description: str
) -> Source:
    key = _key(files, options)
    source = _known_to_cache(key, files, options, engine_for, description) if key else None
    if source is None:
        slices = detection.slices_of(files, options)
        refuse_idle_options(slices, options, description)
        folders = prepared.folders_of(slices)
        size = 0 if folders else sum(each.size for each in slices)
        source = Source.of_slices(slices, options, engine_for(size), description)
        if folders:
            return _as_prepared(source, folders, options)
        # The output of a user's own format depends on its code, so it is not cached.
        if any(each.format in registry.added_names() for each in slices):
            key = None
    source.files = files
    source.key = key
    return source


def _key(files: Sequence[File], options: ReadOptions) -> str | None:
    """The cache key of these files with these options, or None if they cannot be cached."""
    if options.to_steps or options.acting or not all(file.stamp.version for file in files):
        return None
    listed = [(file.storage.kind, _identity(file), file.is_in_folder, file.stamp) for file in files]
    return key_of(listed, options.saved(), registry.added_names())


def _identity(file: File) -> str:
    """The file's path without its password, which could be guessed from a hash."""
    _, query = addresses.split_query(file.path)
    return addresses.bare(file.path) + query


def _known_to_cache(
    key: str,
    files: Sequence[File],
    options: ReadOptions,
    engine_for: EngineChoice,
    description: str,
) -> Source | None:
    for path in cache.root().glob(f"{key}-*"):
        with contextlib.suppress(OSError, DataError):
            folder = PreparedFolder.in_cache(cache.Entry(path))
            if folder is None:
                continue
            manifest = folder.manifest
            engine = engine_for(manifest.size)
            return Source(
                functools.partial(_index, files, options, engine),
                engine,
                description,
                manifest.format,
                manifest.size,
                manifest.spaces,
                fill=options.fill,
                known_example=folder.source_example(),
                known_reading=manifest.reading,
            )
    return None


def _index(files: Sequence[File], options: ReadOptions, engine: Engine, budget: Budget) -> Contents:
    return Contents.of_slices(detection.slices_of(files, options), options, engine, budget)


def _as_prepared(
    source: Source, folders: tuple[PreparedFolder, ...], options: ReadOptions
) -> Source:
    first = folders[0]
    source.prepared = folders
    source.known_example = first.presented(first.example())
    source.fill = options.fill or first.manifest.fill
    source.key = key_of([folder.identity for folder in folders], options.saved())
    return source


def refuse_idle_options(slices: list[FileSlice], options: ReadOptions, description: str) -> None:
    """Refuses an option that these formats ignore, since the user would think that it worked."""
    slices = [each for each in slices if each.format]
    formats = {each.format for each in slices}
    for name in sorted(FORMAT_OPTIONS - options.recalled):
        takes = [each.takes(name) for each in slices]
        # Shifting only some of the rewards would be wrong. Other options may be for some files.
        applies = all(takes) if name == "shift" else any(takes)
        if slices and not applies and getattr(options, name) != getattr(ReadOptions(), name):
            raise UserError(
                f"The option '{name}' does not apply to {description}, whose format is "
                f"{' and '.join(sorted(formats))}. Leave it out."
            )
