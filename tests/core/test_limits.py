import pytest

import offline_rl as orl
from offline_rl.core.limits import parse_size


def test_sizes():
    assert list(map(parse_size, [7, "0.5GB", "2 KiB"])) == [7, 500_000_000, 2048]


@pytest.mark.parametrize("size", [0, "0.5", "0GB", "-1", "much"])
def test_less_than_a_byte_is_no_size(size):
    with pytest.raises(orl.UserError, match="as a size"):
        parse_size(size)
