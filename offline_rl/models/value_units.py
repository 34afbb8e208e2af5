"""`ValueUnits`: from a critic's outputs to sums of rewards."""

from typing import NamedTuple

from torch import Tensor


class ValueUnits(NamedTuple):
    """A value is `scale * output + shift`."""

    scale: float
    shift: float
    # With a slope, the output is first replaced by sigmoid(slope * output + offset).
    slope: float = 0
    offset: float = 0

    def of(self, output: Tensor) -> Tensor:
        if self.slope:
            output = (self.slope * output.double() + self.offset).sigmoid()
        return (self.scale * output + self.shift).float()

    def divided_by(self, factor: float) -> "ValueUnits":
        return self._replace(scale=self.scale / factor, shift=self.shift / factor)
