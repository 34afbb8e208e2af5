"""`Estimate`: a number with its 95% interval, which supports paired differences."""

import dataclasses
import math

import numpy as np

from offline_rl.core.specs import Array

_Z = 1.959964
# Below five degrees of freedom, the series in `_t_quantile` is too rough.
_FIRST_T_QUANTILES = (12.706, 4.303, 3.182, 2.776)


@dataclasses.dataclass(frozen=True, eq=False)
class Estimate:
    """A value whose error is a sum of per-episode terms, plus an independent error."""

    value: float
    # `[episodes]`: each episode's term. Noise that two estimates share cancels in their difference.
    influence: Array
    # The effective number of episodes, which sets the degrees of freedom.
    episodes: float
    # The standard deviation of the independent error, such as a model's.
    doubt: float = 0
    # Added to the interval below and above, for episodes that leave the data's support.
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
        """Pads `influence` with zeros for a larger set of episodes. `is_own` marks its own."""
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
    """Kish's effective sample size: `sum(w)**2 / sum(w**2)`."""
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
