"""Matrix products that skip the zeros of the left matrix. After a ReLU, those are half or more.

Each number of the result is summed by one thread, always in the same order. So the result does not
depend on the number of threads.
"""

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from offline_rl.kernels import callback, floats, kernel, summing_kernel
from offline_rl.kernels.floats import STRIP, floats_at
from offline_rl.kernels.wide import trailing_zeros

# The terms of a sum that are taken at a time: one for each bit of a mask. So many strips of the
# right matrix, a panel, fit the fastest cache.
_DEPTH = 64
_PANEL = _DEPTH * STRIP
# The rows that share one copy of each panel.
_MOST_ROWS, _FEWEST_ROWS = 256, 32
_MASK_FLOATS = 2 * _MOST_ROWS
# A job's first numbers: the parts that threads have taken, all parts, and the products that follow.
_TAKEN, _PARTS, _COUNT, _PRODUCTS = range(4)


class Product(NamedTuple):
    """`out = left @ right + bias`, for float32 matrices given by their addresses. 0 is none.

    `left` is `[rows, terms]` and `right` is `[terms, columns]`. Each is contiguous, or the
    transpose of a contiguous matrix. With fewer columns than `STRIP`, a product is either an output
    layer, with `right` transposed and only a `bias`, or else it fills rows of `STRIP` in `out`.
    """

    rows: int
    terms: int
    columns: int
    left: int
    right: int
    out: int
    left_is_transposed: int = False
    right_is_transposed: int = False
    bias: int = 0
    # `out` is then set to 0 wherever this is 0 or less. If it is `out` itself, that is a ReLU.
    gate: int = 0
    # Gets the sum of each row of `left`.
    left_sums: int = 0


_FIELDS = len(Product._fields)


def job_for(products: Sequence[Product], threads: int) -> Any:
    """What `take_parts` is called with. An untransposed `left` may be an earlier one's `out`."""
    rows = max(product.rows for product in products)
    rounds = -(-rows // (threads * _MOST_ROWS))
    parts = min(rounds * threads, -(-rows // _FEWEST_ROWS))
    words = (0, parts, len(products), *itertools.chain(*products))
    return (ctypes.c_int64 * len(words))(*words)


def rewind(job: Any) -> None:
    job[_TAKEN] = 0


@kernel
def _find_terms(p: Product, first: int, rows: int, start: int, terms: int, masks: Any) -> None:
    """Gives each row a mask, with a bit for each of these terms that is not zero."""
    left = floats_at(p.left)
    if p.left_is_transposed:
        for row in range(rows):
            masks[row] = 0
        for term in range(terms):
            for row in range(rows):
                masks[row] |= np.int64(left[(start + term) * p.rows + first + row] != 0) << term
        return
    for row in range(rows):
        if terms == _DEPTH:
            masks[row] = floats.nonzero_bits(left, (first + row) * p.terms + start)
            continue
        mask = np.int64(0)
        for term in range(terms):
            mask |= np.int64(left[(first + row) * p.terms + start + term] != 0) << term
        masks[row] = mask


@kernel
def _copy_panel(p: Product, start: int, terms: int, column: int, panel: Any) -> None:
    right = floats_at(p.right)
    if not p.right_is_transposed:
        for term in range(terms):
            source = (start + term) * p.columns + column
            # A strip may run on into the next rows, but not past the last.
            if source + STRIP <= p.terms * p.columns:
                floats.store(panel, term * STRIP, floats.load(right, source))
                continue
            for n in range(STRIP):
                panel[term * STRIP + n] = right[source + n] if n < p.columns else np.float32(0)
        return
    whole = terms - terms % 8
    for n in range(0, STRIP, 8):
        for term in range(0, whole, 8):
            source = (column + n) * p.terms + start + term
            floats.transpose_eight(panel, term * STRIP + n, STRIP, right, source, p.terms)
    for term in range(whole, terms):
        for n in range(STRIP):
            panel[term * STRIP + n] = right[(column + n) * p.terms + start + term]


@kernel
def _by_strips(p: Product, first: int, rows: int) -> None:
    """Each row of `out` is a sum of those rows of `right` whose factor in `left` is not zero."""
    left, out = floats_at(p.left), floats_at(p.out)
    bias, gate, left_sums = floats_at(p.bias), floats_at(p.gate), floats_at(p.left_sums)
    row_stride, term_stride = (1, p.rows) if p.left_is_transposed else (p.terms, 1)
    width = max(p.columns, STRIP)
    panel = floats_at(floats.on_stack(_PANEL))
    masks = floats.words_at(floats.on_stack(_MASK_FLOATS))
    for start in range(0, p.terms, _DEPTH):
        terms = min(_DEPTH, p.terms - start)
        is_last = start + terms == p.terms
        _find_terms(p, first, rows, start, terms, masks)
        for done in range(0, width, STRIP):
            # The last strip may overlap the one before.
            column = min(done, width - STRIP)
            _copy_panel(p, start, terms, column, panel)
            for row in range(first, first + rows):
                place = row * width + column
                if start:
                    total = floats.load(out, place)
                else:
                    total = floats.load(bias, column) if p.bias else floats.zeros()

                left_sum = np.float32(0)
                mask = masks[row - first]
                while mask:
                    term = trailing_zeros(mask)
                    factor = left[row * row_stride + (start + term) * term_stride]
                    total = floats.add_scaled(total, factor, floats.load(panel, term * STRIP))
                    left_sum += factor
                    mask &= mask - 1

                if is_last and p.gate == p.out:
                    total = floats.gated(total, total)
                elif is_last and p.gate:
                    total = floats.gated(total, floats.load(gate, place))
                if column < done:
                    total = floats.spliced(floats.load(out, place), done - column, total)
                floats.store(out, place, total)
                if p.left_sums and not done:
                    left_sums[row] = left_sums[row] + left_sum if start else left_sum


@summing_kernel
def _by_dots(p: Product, first: int, rows: int) -> None:
    left, right, out = floats_at(p.left), floats_at(p.right), floats_at(p.out)
    for row in range(first, first + rows):
        for column in range(p.columns):
            total = floats_at(p.bias)[column]
            for term in range(p.terms):
                total += left[row * p.terms + term] * right[column * p.terms + term]
            out[row * p.columns + column] = total


@callback
def take_parts(job: Any) -> None:
    """Every thread runs this. A part is the same share of each product's rows."""
    parts = job[_PARTS]
    part = floats.claim(job)
    while part < parts:
        for index in range(job[_COUNT]):
            p = floats.read_as(Product, job, _PRODUCTS + index * _FIELDS)
            first, stop = p.rows * part // parts, p.rows * (part + 1) // parts
            if p.columns < STRIP and p.right_is_transposed:
                _by_dots(p, first, stop - first)
            elif first < stop:
                _by_strips(p, first, stop - first)
        part = floats.claim(job)
