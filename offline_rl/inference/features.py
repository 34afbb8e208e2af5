"""`Features`: how a policy takes values by their column names, and gives labels back."""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.connectors.base import Decoder, text_decoders
from offline_rl.core import column_names, images
from offline_rl.core.errors import BadRowError, UserError, warn
from offline_rl.core.specs import TEXT_SPEC, Array, Spec, squeezed
from offline_rl.data import in_memory, pictures
from offline_rl.data.formats.arrow import arrow_tables
from offline_rl.data.labels import UNKNOWN, LabelCoder, Labels, Vocabulary
from offline_rl.data.reading import CATEGORY, NUMBER, PICTURE, TIME, Reading, is_time
from offline_rl.data.tables import kinds, printed, roles, times, values
from offline_rl.data.tables.features import with_printed_parsed
from offline_rl.inference.actor import as_condition

_ABSENT = object()


@dataclasses.dataclass(frozen=True)
class Features:
    """The training data's observation columns and labels. The default is for plain arrays."""

    # The source columns of the observation, and their kinds.
    reading: Reading = dataclasses.field(default_factory=Reading)
    labels: Labels = dataclasses.field(default_factory=dict)
    # Whether the chain fills in missing values.
    fills: bool = False
    # The columns that a connector takes as text.
    texts: tuple[str, ...] = ()

    def coder(self, inputs: Collection[str], specs: Mapping[str, Spec]) -> LabelCoder:
        """Codes the labels of data with these `specs`, for a chain that has these `inputs`."""
        coded = {name: spec for name, spec in specs.items() if name not in self.texts}
        return LabelCoder.for_policy(self.labels, inputs, coded)

    def text_decoders(self, connectors: Sequence[Any]) -> dict[str, Decoder]:
        """By column, which of these connectors takes its text."""
        return text_decoders(connectors, dict.fromkeys(self.texts, TEXT_SPEC))

    def sources_of(self, name: str) -> tuple[str, ...]:
        return self.reading.roles.get(name, (name,))

    def with_conditions(self, conditions: Sequence[str]) -> "Features":
        """A copy with the observation's columns and labels repeated under each condition's name."""
        sources: dict[str, Any] = dict(self.reading.roles)
        labels: dict[str, Any] = dict(self.labels)
        for condition in conditions:
            for by_name in (sources, labels):
                observed = column_names.under("obs", by_name)
                by_name.update({as_condition(condition, name): by_name[name] for name in observed})
        reading = dataclasses.replace(self.reading, roles=sources)
        return dataclasses.replace(self, reading=reading, labels=labels)

    def as_columns(self, obs: Any) -> Any:
        """Turns a list of dict rows, or a row of `DataFrame.itertuples`, into a dict by column."""
        sources = {source for sources in self.reading.roles.values() for source in sources}
        if not sources or column_names.under("obs/0", self.reading.roles):
            # The policy's observation may be a Tuple.
            return obs
        if isinstance(obs, tuple) and sources <= set(getattr(obs, "_fields", ())):
            return obs._asdict()  # type: ignore[attr-defined]
        if isinstance(obs, list) and obs and all(isinstance(row, Mapping) for row in obs):
            rows = [column_names.flatten("", row) for row in obs]
            return {name: [row.get(name) for row in rows] for name in rows[0]}
        return obs

    def by_name(self, obs: Any, specs: Mapping[str, Spec]) -> dict[str, Any]:
        """Builds each input in `specs` whose source columns are in `obs`, a dict or a table."""
        names = column_names.under("obs", specs)
        named = _as_named_values(obs) if names else None
        if named is None and names and _is_text(obs):
            # It is the cell of the one column that the observation came from.
            named = {re.split("[./]", roles.plain(self.sources_of(names[0])[0]))[0]: obs}
        if named is None:
            return {}
        found: dict[str, Any] = {}
        for name in names:
            sources = self.sources_of(name)
            parts = {source: _value_of(source, named) for source in sources}
            lacking = [source for source in sources if parts[source] is _ABSENT]
            if not lacking:
                is_one = len(sources) == 1
                found[name] = (
                    parts[sources[0]] if is_one else self._vector(sources, parts, specs[name])
                )
            elif len(sources) > 1 or self._is_one_named_number(name, specs[name]):
                raise UserError(
                    f"The policy needs the columns {list(sources)}, but {lacking} are missing. "
                    f"It got {list(named)}."
                )
        return found

    def _is_one_named_number(self, name: str, spec: Spec) -> bool:
        """Whether the observation is one named scalar, so that a wrong column would fit too."""
        return name == "obs" and self.sources_of(name) != ("obs",) and not squeezed(spec.shape)

    def implied_code(self, name: str) -> int | None:
        """The code of a column that was the same in all training data, and need not be given."""
        vocabulary = self.labels.get(name)
        if vocabulary is None or len(vocabulary.labels) + vocabulary.has_others > 1:
            return None
        return 0 if vocabulary.labels else UNKNOWN

    def _vector(self, sources: tuple[str, ...], parts: Mapping[str, Any], spec: Spec) -> Array:
        arrays = [self._numbers(source, parts[source]) for source in sources]
        try:
            if len(arrays) == spec.shape[0]:
                return np.stack(arrays, axis=-1)
            is_batch = any(array.ndim == 2 for array in arrays)
            return np.column_stack(arrays) if is_batch else np.hstack(arrays)
        except ValueError:
            shapes = {source: list(np.shape(parts[source])) for source in sources}
            raise UserError(f"The columns need one row each, or equally many: {shapes}.") from None

    def as_numbers(self, name: str, value: Any) -> Array:
        """An input as the chain takes it: codes for labels, seconds for times, NaN if missing."""
        source, *others = self.sources_of(name)
        if name not in self.labels:
            return self._numbers(name if others else source, value)
        texts = _converted(source, value, CATEGORY)
        codes = self.labels[name].encode(texts)
        if (codes == UNKNOWN).any() and self.labels[name].labels:
            unknown = texts[int(np.argmax(codes == UNKNOWN))].as_py()
            warn(
                f"'{source}' is {unknown!r}, a label that the policy never saw in training. It "
                f"knows {self.labels[name]}, and acts as if it were none of them."
            )
        return codes if np.ndim(value) else np.asarray(codes[0])

    def decoded_text(self, name: str, value: Any, decoder: Decoder) -> Array:
        """The decoder's output, such as an embedding, for a text or a batch of them."""
        texts = _converted(self.sources_of(name)[0], value, CATEGORY)
        rows = decoder._decode(texts, TEXT_SPEC)
        return rows if np.ndim(value) else rows[0]

    def _numbers(self, source: str, value: Any) -> Array:
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return array
        kind = self.reading.kinds.get(source)
        if kind == PICTURE or (array.size and isinstance(array.flat[0], bytes)):
            return _pictures(source, value)
        if array.dtype.kind == "U" and printed.is_printed(cells := pa.array(array.ravel())):
            return np.array(printed.parse_column(cells), float).reshape(*array.shape, -1)
        flat = _converted(source, value, kind if is_time(kind) else NUMBER)
        return np.asarray(flat).reshape(array.shape)

    def to_json(self) -> dict[str, Any]:
        return {
            "reading": self.reading.to_json(),
            "labels": {name: dataclasses.asdict(each) for name, each in self.labels.items()},
            "fills": self.fills,
            "texts": list(self.texts),
        }

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "Features":
        labels = {name: Vocabulary.from_json(each) for name, each in fields["labels"].items()}
        reading = Reading.from_json(fields["reading"])
        return Features(reading, labels, fields["fills"], tuple(fields["texts"]))


def _as_named_values(obs: Any) -> dict[str, Any] | None:
    """The observation's values by their normalised names, or None if they have no names."""
    if isinstance(obs, np.ndarray):
        return None
    if in_memory.is_table(obs):
        # A pandas Series is one row.
        is_row = getattr(obs, "ndim", 2) == 1
        if not is_row and not hasattr(obs, "columns"):
            return None
        obs = obs.to_dict() if is_row else arrow_tables.as_table(obs).to_pydict()
        if all(str(name).isdigit() for name in obs):
            return None
    if not isinstance(obs, Mapping):
        return None
    return {roles.plain(name): value for name, value in column_names.flatten("", obs).items()}


def _value_of(source: str, named: Mapping[str, Any]) -> Any:
    """A source column's value, or `_ABSENT`. The source `obs.cash` is also found as `cash`."""
    path = roles.plain(source).split(".")
    for stop in range(len(path), 0, -1):
        for start in (0, 1):
            value = named.get(".".join(path[start:stop]), _ABSENT)
            if value is not _ABSENT and stop < len(path):
                value = _part_of(value, ".".join(["cell", *path[stop:]]))
            if value is not _ABSENT:
                return value
    return _ABSENT


def _part_of(cell: Any, path: str) -> Any:
    """The part at `path` of a list or of its printed form, split as `read` splits it.

    `cell` may be a batch of those. It gives `_ABSENT` if there is no such part.
    """
    for rows, chosen in (([cell], 0), (cell, slice(None))):
        with contextlib.suppress(BadRowError):
            parts = with_printed_parsed(values.to_columns("cell", rows, keep_missing=True), True)
            for name, column in parts.items():
                if roles.plain(name) == path:
                    return np.asarray(column)[chosen]
    return _ABSENT


def _is_text(value: Any) -> bool:
    """Whether this is a text, or a batch of them."""
    return isinstance(value[0] if isinstance(value, list) and value else value, str)


def _pictures(source: str, value: Any) -> Array:
    """Decodes a picture, or a batch of them, from their paths or their files' content."""
    cells = [value] if isinstance(value, str | bytes) else list(value)
    try:
        contents = [c if isinstance(c, bytes) else pictures.from_own_path(c) for c in cells]
        encoded = pa.array(contents, pa.large_binary())
        pixels = images.decode(encoded, images.image_spec(encoded))
    except (OSError, ValueError) as error:
        raise UserError(f"The policy cannot open the picture of '{source}': {error!r}.") from error
    return pixels[0] if isinstance(value, str | bytes) else pixels


def _converted(source: str, value: Any, kind: str | None) -> Any:
    """The values in one flat column, read as the training data was."""
    is_numpy_time = getattr(getattr(value, "dtype", None), "kind", "") == "M"
    flat = np.ravel(value).astype("M8[us]") if is_numpy_time else np.ravel(np.array(value, object))
    try:
        try:
            array = pa.array(flat, from_pandas=True)
        except pa.ArrowException:
            array = pa.array([None if item is None else str(item) for item in flat])
        columns = values.to_columns(source, array, keep_missing=True, keep_times=True)
        column = columns[source]
        if is_time(kind) and values.is_text(column) and times.is_iso(column):
            kind = TIME
        return kinds.convert(column, kind, keep_missing=True)
    except (BadRowError, KeyError) as error:
        raise UserError(f"The policy cannot take this value of '{source}': {error}.") from error
