"""Sizes: the limits past which input is refused, and how users write sizes."""

import re

from offline_rl.core.errors import UserError

# One TFRecord record or JSON line. A 27,000-step Atari episode takes under 100 MB.
RECORD_BYTES = 2**30
# What one compressed column, or one stored array, may expand to.
DECOMPRESSED_BYTES = 2**31
IMAGE_PIXELS = 4096 * 4096
NESTING = 16
DISCRETE_CHOICES = 2**20

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_size(size: int | float | str) -> int:
    """Bytes, from a number or from text such as `500MB` or `2GiB`."""
    found = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?\s*", str(size).lower())
    if not found or float(found[1]) == 0:
        raise UserError(f"Cannot read {size!r} as a size. Write it like 500MB or 2GiB.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** _POWERS[found[2] or ""])


def format_size(size: float) -> str:
    power = min(4, (len(str(int(size))) - 1) // 3)
    return f"{size / 1000**power:.3g} {['B', 'kB', 'MB', 'GB', 'TB'][power]}"
