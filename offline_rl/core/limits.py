"""Sizes: the limits past which input is refused, and how users write sizes."""

import re

from offline_rl.core.errors import MalformedError, UserError

# One TFRecord record or JSON line. A 27,000-step Atari episode takes under 100 MB.
RECORD_BYTES = 2**30
# What one compressed column, or one stored array, may expand to.
DECOMPRESSED_BYTES = 2**31
IMAGE_PIXELS = 4096 * 4096
NESTING = 16
# A file that describes a dataset or a run, and the episodes that such a file may list.
METADATA_BYTES = 2**26
LISTED_EPISODES = 2**21
DISCRETE_CHOICES = 2**20

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_UNITS = ("B", "kB", "MB", "GB", "TB")
_SIZE = re.compile(r"\s*(?P<number>\d+\.?\d*)\s*(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?\s*")


def check_metadata(nbytes: int) -> None:
    if nbytes > METADATA_BYTES:
        raise MalformedError(f"it is past the limit of {METADATA_BYTES:,} bytes for metadata")


def check_decompressed(name: str, nbytes: float) -> None:
    if nbytes > DECOMPRESSED_BYTES:
        raise MalformedError(f"'{name}' expands past the limit of {DECOMPRESSED_BYTES:,} bytes")


def check_picture(name: str, shape: tuple[int, ...]) -> None:
    """Refuses rows of this shape if they are pictures past the limit, channels first or last."""
    if len(shape) in (2, 3) and (len(shape) == 2 or min(shape) <= 4):
        height, width = sorted(shape)[-2:]
        if height * width > IMAGE_PIXELS:
            raise MalformedError(
                f"'{name}' is {height}x{width}, past the limit of {IMAGE_PIXELS:,} pixels"
            )


def parse_size(size: int | float | str) -> int:
    """Bytes, from a number or from text such as `500MB` or `2GiB`."""
    match = _SIZE.fullmatch(str(size).lower())
    nbytes = 0
    if match:
        base = 1024 if match["binary"] else 1000
        nbytes = int(float(match["number"]) * base ** _POWERS[match["prefix"] or ""])
    if not nbytes:
        raise UserError(f"Cannot read {size!r} as a size. Write it like 500MB or 2GiB.")
    return nbytes


def format_size(size: float) -> str:
    """A number of bytes as text, such as `1.5 GB`."""
    # Rounding first keeps 999,900 from being 1e+03 kB.
    size = float(f"{size:.3g}")
    digits = len(str(int(size)))
    power = min((digits - 1) // 3, len(_UNITS) - 1)
    return f"{size / 1000**power:.3g} {_UNITS[power]}"
