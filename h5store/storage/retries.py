"""Which failed requests are tried again, and after how long."""

import errno
import secrets
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from h5store.errors import Error
from h5store.storage import background

T = TypeVar("T")

# The most seconds before each retry. A wrong address should fail soon, so a server that has never
# answered gets only the first few. A job that is under way should outlast a short outage.
PAUSES: tuple[float, ...] = (0.2, 0.8, 2.0, 4.0, 8.0, 15.0, 30.0)
_RETRIES_WITHOUT_ANSWER = 3

_PASSING_STATUSES = {408, 425, 429}  # and 500 and above, except for these:
_LASTING_STATUSES = {501, 505}
# S3 reports these with status 400 or 409, though the same request may well succeed.
_PASSING_CODES = {
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "OperationAborted",
    "RequestLimitExceeded",
    "RequestTimeout",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
    "XAmzContentChecksumMismatch",
    "XAmzContentSHA256Mismatch",
}
_NO_CREDENTIALS = {"NoCredentialsError", "PartialCredentialsError"}  # botocore is optional


def retried(request: Callable[[], T], answered: bool = False) -> T:
    """Return what a request returns, or raise its last error once retries cannot help.

    Pass `answered` if the server is known to exist. A FileNotFoundError that comes out of this
    does mean that the file is missing.
    """
    import tenacity  # local stores never need it

    def attempt() -> T:
        nonlocal answered
        try:
            return request()
        except Exception as error:  # each storage library has its own classes
            failure = _real_failure(error)
        answered = answered or status_of(failure) is not None
        raise failure

    def is_last(state: tenacity.RetryCallState) -> bool:
        return state.attempt_number > (len(PAUSES) if answered else _RETRIES_WITHOUT_ANSWER)

    def pause(state: tenacity.RetryCallState) -> float:
        most = PAUSES[min(state.attempt_number, len(PAUSES)) - 1]
        asked = _retry_after(state.outcome.exception()) if state.outcome else 0
        # At random, so that ranks do not retry in step, and without touching the user's seeds.
        return max(most * secrets.SystemRandom().uniform(0.5, 1), min(asked, PAUSES[-1]))

    passing = tenacity.retry_if_exception(lambda error: not is_final(error))
    return tenacity.Retrying(background.sleep, is_last, pause, passing, reraise=True)(attempt)


def is_final(error: BaseException) -> bool:
    """Whether the same request would fail again, as when the server understood it and said no."""
    if isinstance(error, Error) or not isinstance(error, Exception):  # ours, or Ctrl-C
        return True
    if any(_s3_reply(cause, "Error").get("Code") in _PASSING_CODES for cause in _causes(error)):
        return False
    status = status_of(error)
    if status is not None:
        return status in _LASTING_STATUSES or (status < 500 and status not in _PASSING_STATUSES)
    if isinstance(error, FileNotFoundError | PermissionError | NotImplementedError):
        return True
    return type(error).__name__ in _NO_CREDENTIALS or getattr(error, "errno", 0) == errno.EINVAL


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status behind an error, wherever its library keeps it."""
    if any(type(cause).__module__ == "aiohttp.http_exceptions" for cause in _causes(error)):
        return None  # aiohttp makes up a 400 for a reply that is cut or garbled
    for cause in _causes(error):
        for status in (
            _s3_reply(cause, "ResponseMetadata").get("HTTPStatusCode"),
            getattr(cause, "status", None),  # aiohttp
            getattr(cause, "status_code", None),  # Azure
            getattr(getattr(cause, "response", None), "status_code", None),  # requests, httpx
            vars(cause).get("code"),  # gcsfs
        ):
            if isinstance(status, int) and 300 <= status < 600:
                return status
    return None


def _real_failure(error: BaseException) -> BaseException:
    """fsspec reports any failure to learn about an HTTP file as the file being missing."""
    cause = error.__cause__
    if not isinstance(error, FileNotFoundError) or cause is None:
        return error
    from_http = isinstance(cause, TimeoutError) or type(cause).__module__.startswith("aiohttp")
    return cause if from_http and status_of(cause) not in (404, 410) else error


def _retry_after(error: BaseException | None) -> float:
    """Return the seconds for which the server asked to be left alone."""
    for cause in _causes(error):
        headers = getattr(cause, "headers", None)
        headers = headers or _s3_reply(cause, "ResponseMetadata").get("HTTPHeaders", {})
        seconds = str(headers.get("retry-after", ""))
        if seconds.isdecimal():
            return float(seconds)
    return 0


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _s3_reply(error: BaseException, part: str) -> dict[str, Any]:
    reply = getattr(error, "response", None)
    return reply.get(part, {}) if isinstance(reply, dict) else {}
