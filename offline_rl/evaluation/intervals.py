"""95% intervals from samples that can be subtracted in pairs."""

import dataclasses
import math

import numpy as np

from offline_rl.core.specs import Array

# `value`, and the `low` and `high` ends of its interval.
Estimate = dict[str, float]
_Z = 1.959964
# Below five degrees of freedom, the series in `_t_quantile` is too rough.
_FIRST_T_QUANTILES = (12.706, 4.303, 3.182, 2.776)


@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """Numbers whose mean is an estimate. Two samples of one kind pair up by position."""

    values: Array
    # Whether each value is itself an estimate, from a random half of the episodes. Their spread is
    # then the standard error, and does not shrink with their number.
    are_refits: bool = False

    @property
    def mean(self) -> float:
        return float(self.values.mean())

    @property
    def margin(self) -> float:
        """Half the width of Student's 95% interval."""
        count = len(self.values)
        if count < 2:
            return math.inf
        spread = float(self.values.std(ddof=1))
        return _t_quantile(count - 1) * (spread if self.are_refits else spread / math.sqrt(count))

    def estimate(self) -> Estimate:
        return _around(self.mean, self.margin)

    def minus(self, other: "Sample", paired: bool = True) -> Estimate:
        """The difference of the means. Pairing cancels shared noise, which narrows the interval."""
        if paired:
            return Sample(self.values - other.values, self.are_refits).estimate()
        return _around(self.mean - other.mean, math.hypot(self.margin, other.margin))


def _around(value: float, margin: float) -> Estimate:
    return {"value": value, "low": value - margin, "high": value + margin}


def _t_quantile(degrees: int) -> float:
    """The 97.5% quantile of Student's t, by the expansion in Abramowitz and Stegun, 26.7.5."""
    if degrees <= len(_FIRST_T_QUANTILES):
        return _FIRST_T_QUANTILES[degrees - 1]
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    return _Z + float(np.dot(terms, float(degrees) ** -np.arange(1, 4)))
