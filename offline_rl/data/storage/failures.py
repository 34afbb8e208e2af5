"""Tells a remote file that is absent from one that is forbidden, or that failed for now."""

import re
import time
from collections.abc import Callable
from typing import TypeVar

from offline_rl.core.errors import UserError, warn

T = TypeVar("T")
# With waits that double, these span about half a minute. Each library makes a few tries of its own.
ATTEMPTS = 8
FIRST_WAIT_SECONDS = 0.25
_ATTEMPTS_BEFORE_WARNING = 3
# Arrow's errors from S3 and Cloud Storage are plain `OSError`s, with the cause in their text.
_FORBIDDEN = re.compile(
    r"ACCESS_DENIED|PERMISSION_DENIED|UNAUTHENTICATED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT_MATCH"
    r"|ExpiredToken|HTTP status 40[13]|40[13] (Client Error|Forbidden|Unauthorized)"
)
_PERMANENT_ERRORS = (
    IsADirectoryError,
    NotADirectoryError,
    NotImplementedError,
    TypeError,
    ValueError,
)


class StorageError(UserError):
    """A remote request failed for good. The data may be sound, so `skip_bad` never skips this."""


def retried(request: Callable[[], T], what: str, warns: bool = True) -> T:
    """Makes the request, and tries again with backoff if the failure may pass.

    It raises `FileNotFoundError` only if the store says so. `what` is like `read s3://a/b`.
    """
    attempt = 1
    while True:
        try:
            return request()
        except (FileNotFoundError, UserError, MemoryError):
            raise
        # Each library has errors of its own for a broken connection.
        except Exception as error:
            # The cause may quote credentials, so it is only passed on in our own message.
            cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
            problem = f"Cannot {what}: {cause}"
            if isinstance(error, PermissionError) or _FORBIDDEN.search(cause):
                raise StorageError(f"{problem}. Check your credentials and rights.") from None
            if isinstance(error, _PERMANENT_ERRORS):
                raise StorageError(f"{problem}. Check the path.") from None
            if attempt == ATTEMPTS:
                raise StorageError(
                    f"{problem}. That was tried {ATTEMPTS} times. Check the address and the "
                    "connection, and try again."
                ) from None
            if warns and attempt == _ATTEMPTS_BEFORE_WARNING:
                warn(f"{problem}. Trying again.")
        time.sleep(FIRST_WAIT_SECONDS * 2 ** (attempt - 1))
        attempt += 1
