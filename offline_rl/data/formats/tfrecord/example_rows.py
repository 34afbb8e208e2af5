"""Many small `tf.train.Example`s as columns, with no Python object for each value."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from offline_rl.core import columns as cols
from offline_rl.core.errors import MalformedError
from offline_rl.core.specs import Array
from offline_rl.kernels import protobuf
from offline_rl.kernels.protobuf import Spans

# Field numbers in TensorFlow's feature.proto. Every other field on the way is number 1.
_ENTRY_VALUE, _BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 2, 1, 2, 3


class ExampleRows:
    """Finds each record's features in the bytes, and reads a feature of all records at once."""

    def __init__(self, payloads: Collection[bytes]) -> None:
        self._data = np.frombuffer(b"".join(payloads), np.uint8)
        self._count = len(payloads)
        bounds = cols.offsets_of(np.fromiter(map(len, payloads), np.int64))
        examples = Spans(np.arange(self._count), bounds[:-1], bounds[1:])
        # An Example's field is a Features message, whose field is its map's entries.
        entries = self._field(self._field(examples))
        self._record = entries.record
        # From here on, spans are numbered by their entry.
        self._entries = entries._replace(record=np.arange(len(entries.record)))
        self._keys = self._field(self._entries)

    def having(self, name: str) -> Array:
        """Which rows have this feature."""
        return np.bincount(self._record[self._named(name)], minlength=self._count) > 0

    def integers(self, name: str) -> Array:
        return protobuf.integers(self._data, self._values(name, _INT64_LIST, 1, "one integer"))

    def floats(self, name: str) -> Array:
        _, start, end = self._values(name, _FLOAT_LIST, 1, "one float")
        if (end - start != 4).any():
            raise MalformedError(f"expected one float in '{name}'")
        return self._data[start[:, None] + np.arange(4)].view("<f4")[:, 0]

    def byte_strings(self, name: str, each: int) -> pa.Array:
        _, start, end = self._values(name, _BYTES_LIST, each, f"{each} byte strings")
        # As offsets, the starts and ends give values and gaps in turn. The even ones are values.
        buffers = [None, pa.py_buffer(np.column_stack([start, end])), pa.py_buffer(self._data)]
        stretches = pa.Array.from_buffers(pa.large_binary(), 2 * len(start) - 1, buffers)
        values = stretches.take(np.arange(0, len(stretches), 2))
        return pa.FixedSizeListArray.from_arrays(values, each)

    def _field(self, messages: Spans, number: int = 1) -> Spans:
        return protobuf.field(self._data, messages, number)

    def _named(self, name: str) -> Array:
        """The numbers of the entries with this key."""
        entry, start, end = self._keys
        alike = np.flatnonzero(end - start == len(name))
        keys = self._data[start[alike, None] + np.arange(len(name))].view(f"S{len(name)}")
        return np.asarray(entry[alike[keys[:, 0] == name.encode()]])

    def _values(self, name: str, kind: int, each: int, expected: str) -> Spans:
        chosen = self._named(name)
        entries = Spans(self._record[chosen], *(part[chosen] for part in self._entries[1:]))
        values = self._field(self._field(self._field(entries, _ENTRY_VALUE), kind))
        counts = np.bincount(values.record, minlength=self._count)
        wrong = counts[counts != each]
        if len(wrong):
            raise MalformedError(f"expected {expected} in '{name}', but found {wrong[0]}")
        return values
