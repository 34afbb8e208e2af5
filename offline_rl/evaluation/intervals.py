"""`Estimate`: a number with its 95% interval, in a form that can be subtracted in pairs."""

import dataclasses
import math

import numpy as np

from offline_rl.core.specs import Array

_Z = 1.959964
# Below five degrees of freedom, the series in `_t_quantile` is too rough.
_FIRST_T_QUANTILES = (12.706, 4.303, 3.182, 2.776)


@dataclasses.dataclass(frozen=True, eq=False)
class Estimate:
    """Its error is the sum of a term for each episode, and of a part that no other one shares."""

    value: float
    # Each episode's term. Luck that two estimates share cancels in their difference.
    influence: Array
    # How many episodes it really rests on.
    episodes: float
    # The standard deviation of the other part, such as a model's error.
    doubt: float = 0
    # How far the interval reaches further down and up, for what the data cannot show.
    slack: tuple[float, float] = (0, 0)

    @staticmethod
    def mean_of(values: Array) -> "Estimate":
        return Estimate(float(values.mean()), (values - values.mean()) / len(values), len(values))

    @property
    def margin(self) -> float:
        """Half the width of Student's interval."""
        if self.episodes < 2:
            return math.inf
        variance = np.square(self.influence).sum() * self.episodes / (self.episodes - 1)
        return _t_quantile(int(self.episodes - 1)) * math.sqrt(variance + self.doubt**2)

    @property
    def low(self) -> float:
        return self.value - self.margin - self.slack[0]

    @property
    def high(self) -> float:
        return self.value + self.margin + self.slack[1]

    def replace(self, **changes: object) -> "Estimate":
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def among(self, is_own: Array) -> "Estimate":
        """As an estimate from more episodes, of which `is_own` marks the ones that it used."""
        influence = np.zeros(len(is_own))
        influence[is_own] = self.influence
        return self.replace(influence=influence)

    def __add__(self, other: "Estimate") -> "Estimate":
        return Estimate(
            self.value + other.value,
            self.influence + other.influence,
            min(self.episodes, other.episodes),
            math.hypot(self.doubt, other.doubt),
            (self.slack[0] + other.slack[0], self.slack[1] + other.slack[1]),
        )

    def __sub__(self, other: "Estimate") -> "Estimate":
        return self + other.replace(
            value=-other.value, influence=-other.influence, slack=other.slack[::-1]
        )

    def within(self, low: float = -math.inf, high: float = math.inf) -> dict[str, float]:
        """Its `value`, `low` and `high`, each kept within these bounds."""
        ends = {"value": self.value, "low": self.low, "high": self.high}
        return {name: float(min(high, max(low, each))) for name, each in ends.items()}


def effective_count(weights: Array) -> float:
    """How many equal weights would give a mean that is as precise as these do (Kish)."""
    squares = np.square(weights).sum()
    return float(weights.sum() ** 2 / squares) if squares else 0.0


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
