"""RLlib's packed columns: base64 of LZ4 of a pickle. Reading one never runs code."""

import base64
import io
import math
import pickle
import pickletools
from typing import Any

import lz4.frame
import numpy as np
import pyarrow as pa

from offline_rl.core import limits
from offline_rl.core.errors import MalformedError
from offline_rl.core.specs import Array

# Base64 of the LZ4 frame's magic number.
PREFIX = "BCJNG"


def is_packed(value: object) -> bool:
    return isinstance(value, str) and value.startswith(PREFIX)


def pack(value: Any) -> str:
    # Protocol 4 names helpers that both NumPy 1 and NumPy 2 have.
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value, protocol=4))).decode()


def unpack(text: str) -> Any:
    frame = base64.b64decode(text)
    too_large = f"a packed column expands past the limit of {limits.DECOMPRESSED_BYTES:,} bytes"
    if lz4.frame.get_frame_info(frame)["content_size"] > limits.DECOMPRESSED_BYTES:
        raise MalformedError(too_large)
    decompressor = lz4.frame.LZ4FrameDecompressor()
    # LZ4 expands at most 255 times. A tight bound matters, since the library allocates it.
    bound = min(limits.DECOMPRESSED_BYTES, 256 * len(frame))
    payload = decompressor.decompress(frame, max_length=bound)
    if not decompressor.eof:
        cut_off = len(payload) < limits.DECOMPRESSED_BYTES
        raise MalformedError("a packed column is cut off" if cut_off else too_large)
    if payload.startswith(b"\x00"):
        return _pyarrow_serialized(payload)
    _check_sizes(payload)
    return _resolved(_ArrayUnpickler(io.BytesIO(payload)).load(), depth=0)


def _check_sizes(payload: bytes) -> None:
    """Refuses oversized lengths and memo indices, for which the unpickler would allocate."""
    for count, (opcode, argument, _) in enumerate(pickletools.genops(io.BytesIO(payload))):
        most = {"PUT": count, "LONG_BINPUT": count, "FRAME": len(payload)}.get(opcode.name)
        if most is not None and int(argument or 0) > most:
            raise MalformedError("a packed column's pickle is damaged")


def plain_dtype(code: Any) -> np.dtype[Any]:
    dtype = np.dtype(code)
    if dtype.kind not in "biuf":
        raise MalformedError(f"expected an array of numbers, but found one of type '{dtype}'")
    return dtype


# NumPy's own constructors trust the state that a pickle gives them, and can be led to treat bytes
# as pointers. These stand-ins take the same arguments and build only plain arrays of numbers.
class _Dtype:
    def __init__(self, code: str, *flags: bool) -> None:
        self.value = plain_dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.value = self.value.newbyteorder(state[1])


class _Reconstructed:
    def __init__(self, *placeholders: object) -> None:
        self.value: Array | None = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.value = _from_buffer(data, dtype, shape, "F" if fortran else "C")


def _from_buffer(
    data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any, axes: Any = None
) -> Array:
    flat = np.frombuffer(data, dtype.value).astype(dtype.value.newbyteorder("="), copy=False)
    return flat.reshape(shape).transpose(axes) if axes else flat.reshape(shape, order=order)


def _scalar(dtype: _Dtype, data: bytes) -> Array:
    return _from_buffer(data, dtype, (), "C")


_STAND_INS = {
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): _Reconstructed,
    ("numpy.core.multiarray", "_reconstruct"): _Reconstructed,
    ("numpy.core.multiarray", "scalar"): _scalar,
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
    ("ray.cloudpickle.cloudpickle_fast", "_numpy_frombuffer"): _from_buffer,
    ("collections", "OrderedDict"): dict,
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_in = _STAND_INS.get((module.replace("numpy._core", "numpy.core"), name))
        if stand_in is None:
            raise MalformedError(
                f"a packed column's pickle names {module}.{name}, "
                "but only NumPy arrays are allowed, since a pickle can run code"
            )
        # A fresh function each time, so that a pickle cannot set attributes on a shared object.
        return lambda *arguments: stand_in(*arguments)  # type: ignore[operator]


def _resolved(value: Any, depth: int, seen: set[int] | None = None) -> Any:
    """The unpickled value, with each stand-in replaced by its array."""
    if isinstance(value, _Reconstructed):
        return value.value
    if not isinstance(value, dict | list | tuple):
        return value
    # A container that holds itself, or one many times over, would expand without bound.
    seen = set() if seen is None else seen
    if depth > limits.NESTING or (value and id(value) in seen):
        raise MalformedError(
            f"a packed column repeats itself or is nested over {limits.NESTING} deep"
        )
    seen.add(id(value))
    if isinstance(value, dict):
        return {key: _resolved(item, depth + 1, seen) for key, item in value.items()}
    return type(value)(_resolved(item, depth + 1, seen) for item in value)


def _pyarrow_serialized(payload: bytes) -> Array:
    """Reads the old `pyarrow.serialize`: counts, an IPC stream, then a 64-byte aligned tensor."""
    reader = pa.BufferReader(payload)
    reader.seek(16)
    layout = pa.ipc.open_stream(reader).read_all()
    if payload[4:8] != b"\x01\x00\x00\x00" or layout.num_rows != 1:
        raise MalformedError(
            "a column from pyarrow.serialize (2019) is read only if it is one array"
        )
    reader.seek(math.ceil(reader.tell() / 64) * 64)
    return np.array(pa.ipc.read_tensor(reader).to_numpy())
