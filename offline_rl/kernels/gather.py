"""Collects stretches of bytes from buffers and from open files."""

from numba import types

from offline_rl.kernels import Array, kernel

_memmove = types.ExternalFunction("memmove", types.intp(types.intp, types.intp, types.intp))
_pread = types.ExternalFunction(
    "pread", types.intp(types.intc, types.intp, types.intp, types.int64)
)


@kernel
def gather(cells: Array, addresses: Array, descriptors: Array, out: Array) -> int:
    """Copies the cells end to end into `out`. Gives a holder that could not be read, or -1.

    A cell has a `holder`, a `start` and a `size`, which the caller has checked. A holder is in
    memory if it has an address, and is otherwise a file.
    """
    target = types.intp(out.ctypes.data)
    index = 0
    while index < len(cells):
        holder = cells[index].holder
        start = cells[index].start
        stop = start
        # The frames of one stack are neighbours, and take one system call.
        while index < len(cells) and cells[index].holder == holder and cells[index].start == stop:
            stop += cells[index].size
            index += 1
        if addresses[holder]:
            _memmove(target, addresses[holder] + start, stop - start)
            target += stop - start
            continue
        while start < stop:
            count = _pread(descriptors[holder], target, stop - start, start)
            if count <= 0:
                return int(holder)
            start += count
            target += count
    return -1
