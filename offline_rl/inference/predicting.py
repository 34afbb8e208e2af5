"""Gives each row of a table, or of files, the policy's action and its probabilities."""

import collections
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.core import column_names, memory
from offline_rl.core.column_names import FILE, ROW
from offline_rl.core.errors import DataError, UserError, warn
from offline_rl.core.progress import Progress
from offline_rl.data import in_memory, opening
from offline_rl.data.blocks import FileSlice
from offline_rl.data.formats import detection
from offline_rl.data.formats.arrow import arrow_tables
from offline_rl.data.options import Acting, ReadOptions
from offline_rl.data.questions import OF_EPISODES
from offline_rl.data.reading import check_same_order, is_time_format
from offline_rl.data.source import Source
from offline_rl.data.tables import acting
from offline_rl.data.tables.roles import MissingColumnError
from offline_rl.inference.actor import Actor
from offline_rl.inference.critic import Critic
from offline_rl.inference.features import Features
from offline_rl.inference.predictor import Predictor, require_room
from offline_rl.inference.provenance import Provenance, overruled

# A row's id is `file number << _ROW_BITS | position in the file`.
_ROW_BITS = 40


def predict(
    actor: Actor,
    features: Features,
    critic: Critic | None,
    provenance: Provenance,
    data: Any,
    given: Mapping[str, Any],
    budget: int,
    progress: bool,
) -> Any:
    """Does the work of `Policy.predict`. `given` are keywords of `read` that win over the run's."""
    if isinstance(data, Mapping):
        data = arrow_tables.as_table(data)
    elif isinstance(data, list) and data and isinstance(data[0], Mapping):
        data = pa.Table.from_struct_array(pa.array(data))
    reads = frozenset(map(column_names.root, actor.depths))
    wanted = Acting(reads, bool(actor.state_specs), _stand_ins(actor, features))
    source, options = _opened(data, _attempts(features, provenance), given, wanted, budget)
    check_same_order(features.reading, source.reading)
    slices = [] if source.is_in_memory else detection.slices_of(source.files, options)
    has_whole_episodes = any(each.whole_episodes for each in slices)
    if wanted.has_history and not has_whole_episodes:
        _check_order_is_known(provenance, source)
    predicted = _predicted(Predictor(actor, features, critic, source), source, features, progress)

    if has_whole_episodes or not _has_a_row_a_step(predicted):
        keys = {name: predicted[f"@{name}"] for name in ("episode_id", "t")}
        return _like(data, _beside(pa.table(keys), _outputs(predicted)))
    if source.is_in_memory:
        return _beside_own_rows(data, predicted, options)
    keys = _keys_in_files(slices, source, options)
    return _beside(keys.drop_columns([FILE, ROW]), _outputs(_in_order_of(keys, predicted)))


def _stand_ins(actor: Actor, features: Features) -> dict[str, Any]:
    """A placeholder for each action or reward that the policy reads, for data that has none."""
    names = column_names.under("action", actor.depths)
    if "reward" in actor.depths:
        names.append("reward")
    rows = {}
    for name in names:
        spec = actor.chain.inputs[name]
        vocabulary = features.labels.get(name)
        row = vocabulary.rows[0] if vocabulary else np.zeros(spec.shape, spec.dtype)
        rows[name] = row.tolist()
    return rows


def _check_order_is_known(provenance: Provenance, source: Source) -> None:
    """Checks that the data marks its episodes, if the run's own did, and that they are in order."""
    trained = provenance.data.get("reading", {}).get("roles", {})
    found = source.reading.roles
    has_ends = found.keys() & {"episode_id", "terminated", "truncated", "done", "episode_start"}
    if "episode_id" in trained and not has_ends:
        raise DataError(
            f"The policy remembers an episode's steps, and there is no column "
            f"'{trained['episode_id'][0]}' to tell episodes apart. Add it, or name another with "
            "--column episode_id=SOURCE (columns=)."
        )
    source.stop_if_in_doubt(OF_EPISODES)


def _attempts(features: Features, provenance: Provenance) -> list[dict[str, Any]]:
    """Keywords of `read` to try: the run's own, then looser ones for other column names."""
    recalled: dict[str, Any] = provenance.read_options() | {"suspect_rows": "keep"}
    saved = provenance.data.get("reading", {})
    roles = {**saved.get("roles", {}), **features.reading.roles}
    found = {
        ours: sources[0] if len(sources) == 1 else list(sources)
        for ours, sources in roles.items()
        if column_names.root(ours) in ("obs", "action", "reward", "episode_id", "t", "order_by")
    }
    # A column of dates may give the order of the rows without having a role.
    formats = {name: kind for name, kind in saved.get("kinds", {}).items() if is_time_format(kind)}
    # `act` takes a Dict observation's parts without `obs/` before them.
    bare = {
        ours: ours.removeprefix("obs/") if theirs == ours else theirs
        for ours, theirs in found.items()
    }
    readings = [overruled(recalled, {"columns": each, "kinds": formats}) for each in (found, bare)]
    others = {ours: theirs for ours, theirs in found.items() if column_names.root(ours) != "obs"}
    return [*readings, recalled, recalled | {"columns": others}]


def _opened(
    data: Any, attempts: list[dict[str, Any]], given: Mapping[str, Any], wanted: Acting, budget: int
) -> tuple[Source, ReadOptions]:
    """Opens the data with the first attempt that works, or raises the first one's error."""
    errors: list[UserError] = []
    for attempt in attempts:
        keywords = overruled(attempt, given)
        try:
            source, options = opening.open_for_acting(data, wanted, given, **keywords)
            source.budget = memory.Budget(budget)
            source.schema  # noqa: B018  (this reads the data)
            return source, options.replace(budget=budget)
        except UserError as error:
            if isinstance(error, DataError) and not isinstance(error, MissingColumnError):
                raise
            errors.append(error)
    raise errors[0]


def _predicted(
    predictor: Predictor, source: Source, features: Features, progress: bool
) -> pa.Table:
    tables = []
    nbytes = 0
    unknown: collections.Counter[str] = collections.Counter()
    with Progress("Predicting", "row", None, progress) as bar:
        for table, counts in source.map(predictor):
            tables.append(table)
            nbytes += table.nbytes
            require_room(nbytes, source.budget.nbytes)
            unknown.update(counts)
            bar.advance(table.num_rows)
    for name, count in unknown.items():
        if not count:
            continue
        warn(
            f"In {count:,} rows, '{features.sources_of(name)[0]}' is a label that the policy never "
            f"saw in training. It knows {features.labels[name]}, and acts as if it were none of "
            "them."
        )
    return _joined(tables)


def _joined(tables: list[pa.Table]) -> pa.Table:
    """Concatenates tables. A column whose type differs between them becomes text."""
    types = collections.defaultdict(set)
    for table in tables:
        for field in table.schema:
            if pa.types.is_null(field.type):
                continue
            is_number = pa.types.is_integer(field.type) or pa.types.is_floating(field.type)
            types[field.name].add("number" if is_number else field.type)
    mixed = {name for name in types if len(types[name]) > 1}
    alike = [_with_text_columns(table, mixed) for table in tables]
    return pa.concat_tables(alike, promote_options="permissive").unify_dictionaries()


def _with_text_columns(table: pa.Table, names: set[str]) -> pa.Table:
    columns = {}
    for name in table.column_names:
        columns[name] = table[name].cast(pa.large_string()) if name in names else table[name]
    return pa.table(columns)


def _row_ids(table: pa.Table, file_names: pa.Array) -> np.ndarray:
    """An id for each row, from its file's index in `file_names` and its position in that file."""
    files = table[FILE].combine_chunks()
    numbers = pc.index_in(files.dictionary, file_names).fill_null(len(file_names)).to_numpy()
    file_of_row = numbers.astype(np.int64)[files.indices.to_numpy()]
    return np.asarray((file_of_row << _ROW_BITS) | table[ROW].to_numpy())


def _file_names(table: pa.Table) -> pa.Array:
    return table[FILE].combine_chunks().dictionary


def _has_a_row_a_step(predicted: pa.Table) -> bool:
    """Whether each step came from a row of its own."""
    ids = _row_ids(predicted, _file_names(predicted))
    return len(np.unique(ids)) == len(ids)


def _in_order_of(keys: pa.Table, predicted: pa.Table) -> pa.Table:
    """The prediction for each row of `keys`. A row that was skipped as bad gets nulls."""
    file_names = _file_names(keys)
    wanted = _row_ids(keys, file_names)
    found = _row_ids(predicted, file_names)
    return predicted.take(pc.index_in(wanted, pa.array(found)))


def _outputs(predicted: pa.Table) -> pa.Table:
    return predicted.select([name for name in predicted.column_names if not name.startswith("@")])


def _keys_in_files(slices: list[FileSlice], source: Source, options: ReadOptions) -> pa.Table:
    """Reads the rows' other columns in a second pass, which leaves them as the files have them."""
    assert options.acting is not None
    options = options.replace(acting=options.acting._replace(gives_keys=True))
    tables = []
    nbytes = 0
    tasks = [functools.partial(_keys, each, options) for each in slices]
    for table in source.reading_engine.run(tasks):
        tables.append(table)
        nbytes += table.nbytes
        require_room(nbytes, source.budget.nbytes)
    keys = _joined(tables)
    # The formats that take `decimal` are those such as CSV, whose cells are all read as text.
    if not any(each.takes("decimal") for each in slices):
        return keys
    return pa.table({name: _typed(keys[name]) for name in keys.column_names})


def _keys(file_slice: FileSlice, options: ReadOptions) -> Iterator[pa.Table]:
    return (pa.table(block) for block in file_slice.read(options) if isinstance(block, dict))


def _typed(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Turns text into numbers, if those print as the same text. So `007` stays as it is."""
    if "string" not in str(column.type):
        return column
    for kind in (pa.int64(), pa.float64()):
        try:
            numbers = column.cast(kind)
        except pa.ArrowInvalid:
            continue
        written = pc.replace_substring_regex(column, r"^(-?\d+)\.0$", r"\1")
        if numbers.cast(column.type).equals(written):
            return numbers
    return column


def _free_names(own: list[Any], outputs: pa.Table) -> dict[Any, str]:
    """A `logged_` name for each of the rows' own columns whose name an output has too."""
    renamed = {}
    for name in set(own) & set(outputs.column_names):
        renamed[name] = f"logged_{name}"
        while renamed[name] in own:
            renamed[name] = f"logged_{renamed[name]}"
    return renamed


def _beside(keys: pa.Table, outputs: pa.Table) -> pa.Table:
    keys = keys.rename_columns(_free_names(keys.column_names, outputs))
    return pa.table([*keys.columns, *outputs.columns], [*keys.column_names, *outputs.column_names])


def _beside_own_rows(data: Any, predicted: pa.Table, options: ReadOptions) -> Any:
    """The user's table, with the outputs in place of the observation's columns."""
    table = arrow_tables.as_table(data)
    order = pc.index_in(np.arange(table.num_rows), predicted[ROW].combine_chunks())
    outputs = _outputs(predicted).take(order)
    columns = in_memory.named_columns(table, options)
    observed = acting.observation_columns(columns, options, "the table")
    if not hasattr(data, "iloc") or data.columns.nlevels > 1:
        return _like(data, _beside(table.drop_columns(observed & set(table.column_names)), outputs))
    # A DataFrame keeps its index and its own types.
    keys = data.drop(columns=[name for name in data.columns if str(name) in observed])
    keys = keys.rename(columns=_free_names(list(keys.columns), outputs))
    return keys.assign(**{name: outputs[name].to_numpy() for name in outputs.column_names})


def _like(data: Any, table: pa.Table) -> Any:
    """Converts `table` to the library of `data`: pandas, Polars, or else Arrow."""
    if hasattr(data, "iloc"):
        return table.to_pandas()
    return type(data)(table) if type(data).__module__.startswith("polars") else table
