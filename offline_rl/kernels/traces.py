"""A running sum that decays, as eligibility traces do."""

from offline_rl.kernels import Array, kernel


@kernel
def accumulate(rows: Array, decays: Array) -> None:
    """In place and in order, adds `decays[i] * rows[i - 1]` to `rows[i]`."""
    for row in range(1, len(rows)):
        for column in range(rows.shape[1]):
            rows[row, column] += decays[row] * rows[row - 1, column]
