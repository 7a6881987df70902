"""Configure fsspec's retries, and translate failed requests into errors without credentials.

s3fs, gcsfs and adlfs retry by default. fsspec's HTTP file system gets `get_http_retry_options`.
Requests to any other file system are retried with `delays`.
"""

import errno
import logging
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from http import HTTPStatus

from streampca.errors import RequestError, redact, redact_url
from streampca.tuning import get_tuning

PERMANENT_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_TRANSIENT_STATUSES = (408, 429, *range(500, 600))
_NOT_FOUND_STATUSES = (404, 410)


def _redact_log_record(record: logging.LogRecord) -> bool:
    """Redact fsspec's retry warning. It has the URL, and an error with the request's headers."""
    if record.levelno >= logging.WARNING and isinstance(record.args, tuple):
        arguments = (_describe_error(a) if isinstance(a, Exception) else a for a in record.args)
        record.args = tuple(redact_url(a) if isinstance(a, str) else a for a in arguments)
    return True


# On import, because a worker receives its file system by pickle.
logging.getLogger("fsspec.http").addFilter(_redact_log_record)


def get_http_retry_options() -> dict[str, object]:
    """Return `HTTPFileSystem` options with the retry count and total delay of `retry_seconds`."""
    delays = get_tuning().retry_seconds
    return {
        "retries": len(delays),
        "retry_wait": sum(delays) / max(1, 2 ** len(delays) - 1),  # fsspec doubles it each time
        "retry_statuses": _TRANSIENT_STATUSES,
    }


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and its causes. fsspec's `info` wraps even a 503 in FileNotFoundError."""
    while error is not None:
        yield error
        context = None if isinstance(error, PERMANENT_ERRORS) else error.__context__
        error = error.__cause__ or context


def _get_http_status(error: BaseException) -> int | None:
    statuses = (getattr(cause, "status", None) for cause in _iterate_causes(error))
    return next((status for status in statuses if isinstance(status, int)), None)


def _is_connection_error(error: BaseException) -> bool:
    import aiohttp

    if isinstance(error, (*PERMANENT_ERRORS, aiohttp.ClientSSLError)):
        return False
    if isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError):
        return True
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    # Libraries raise OSError without an errno for invalid data.
    return isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)


def is_transient(error: object) -> bool:
    """Return True if `error` is a 5xx, 408 or 429 response, a timeout or a connection failure."""
    if not isinstance(error, BaseException):
        return False
    if (status := _get_http_status(error)) is not None:
        return status in _TRANSIENT_STATUSES
    return any(map(_is_connection_error, _iterate_causes(error)))


def is_not_found(error: BaseException) -> bool:
    if (status := _get_http_status(error)) is not None:
        return status in _NOT_FOUND_STATUSES
    return isinstance(error, FileNotFoundError) and not is_transient(error)


def is_refusal(error: BaseException) -> bool:
    """Return True if the server rejected the request, as object stores do for a missing key."""
    has_response = _get_http_status(error) is not None or isinstance(error, PERMANENT_ERRORS)
    return has_response and not is_transient(error)


def release_frames(error: RequestError) -> None:
    """Free the h5py objects that the traceback of `error` references.

    The garbage collector could free them in fsspec's I/O thread. That thread would block on h5py's
    lock, which the next reader of a URL holds while it waits for that thread: a deadlock.
    """
    traceback.clear_frames(error.__traceback__)


def _describe_error(error: Exception) -> str:
    if (status := _get_http_status(error)) is not None:
        phrase = f" {HTTPStatus(status).phrase}" if status in HTTPStatus else ""
        return f"the server answered {status}{phrase}"
    cause = error.__cause__ if isinstance(error, FileNotFoundError) else error
    return redact(str(cause)).rstrip(".") or type(cause).__name__


def translate_error(error: Exception, path: str, action: str = "read") -> Exception:
    """Return an error to raise instead of `error`, whose text and causes may contain the URL."""
    if is_not_found(error):
        return FileNotFoundError(redact_url(path))
    advice = ", or try again later" if is_transient(error) else " and the credentials"
    reason = f"{_describe_error(error)}. Check the address{advice}."
    return RequestError(f"Cannot {action} {redact_url(path)}: {reason}", refused=is_refusal(error))


def drop_tracebacks[T](response: T) -> T:
    """If `response` is an error, break its reference cycles with frames: see `release_frames`."""
    if isinstance(response, Exception):
        for cause in _iterate_causes(response):
            cause.__traceback__ = None
    return response


def capture_error[T](request: Callable[[], T]) -> T | Exception:
    """Return the result of `request()`, or the exception that it raises."""
    try:
        return request()
    except MemoryError:
        raise
    except Exception as error:
        return drop_tracebacks(error)


def send_request[T](
    request: Callable[[], T], path: str, action: str = "read", delays: Sequence[float] = ()
) -> T:
    """Return `request()`, retried after each of `delays`, or raise its translated error."""
    response = capture_error(request)
    for delay in delays:
        if is_transient(response):
            time.sleep(delay)
            response = capture_error(request)
    if isinstance(response, Exception):
        raise translate_error(response, path, action)
    return response
