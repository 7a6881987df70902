"""The exception classes, and the removal of credentials from their messages."""

import re

_NEXT_IN_CHAIN = re.compile(r"::(?=\w+://)")
# A path may have spaces and quotes, so it runs to the end of the line, or to the next URL.
_PATH = r"(?:(?!://)[^?\n])*"
# A quote, stop or colon after the query belongs to the sentence.
_QUERY = r"\S*?(?=['\"]?[.,:;]?(?:\s|$))"
# A password can contain an unescaped slash, as AWS secret keys do. A port, an IPv6 address and an
# ARN also have a colon, so they are excluded.
_USER_AND_PASSWORD = r"(?!arn:)[^/:@\[\s]+:(?!\d+/|:)(?:(?!://)[^@\s])*(?=@)"
_USER_INFO = re.compile(rf"[^/]*(?=@)|{_USER_AND_PASSWORD}")


def get_user_info(url: str) -> str:
    """Return the USER:PASSWORD or USER before the host of an unchained URL, or an empty string."""
    match = _USER_INFO.match(url.partition("://")[2])
    return match[0] if match else ""


def split_url_chain(url: str) -> list[str]:
    """Split an fsspec URL such as zip://x.h5::https://host/a.zip into its URLs."""
    return _NEXT_IN_CHAIN.split(url)


def _remove_credentials(url: str) -> str:
    scheme, separator, address = url.partition("://")
    address = address.removeprefix(f"{get_user_info(url)}@")
    path, _, query = address.partition("?")
    # In other URLs, a question mark with no setting after it is part of a pattern.
    has_query = scheme.endswith(("http", "https")) or "=" in query
    return scheme + separator + (path if has_query else address)


def redact_url(url: str) -> str:
    """Remove the user, password and query of one whole URL, which may be chained."""
    return "::".join(map(_remove_credentials, split_url_chain(url)))


def redact(text: str) -> str:
    """Remove the user, password and query of every URL in a text: any can be a credential.

    A text does not show where a query with a space in it ends, so prefer `redact_url`.
    """
    text = re.sub(rf"(?<=://)(?:[^/\s]*|{_USER_AND_PASSWORD})@", "", text)
    text = re.sub(rf"(https?://{_PATH})\?(?=\S){_QUERY}", r"\1", text)
    text = re.sub(rf"(://{_PATH})\?[^\s'\"=]*={_QUERY}", r"\1", text)
    # fsspec's paths have no scheme, and YAML's flow style splits a query at its commas.
    return re.sub(rf"([?&][\w-]+=){_QUERY}", r"\1…", text)


class StreamPCAError(Exception):
    """The base class of expected failures. Credentials are removed from URLs in the message.

    Attributes
    ----------
    exit_status : int
        The shell's exit status: 2 for an `InputError`, and otherwise 1.

    Examples
    --------
    >>> str(StreamPCAError("Cannot read https://user:secret@host/x.h5"))
    'Cannot read https://host/x.h5'
    """

    exit_status = 1

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(arg) if isinstance(arg, str) else arg for arg in args))


class StreamPCAWarning(UserWarning):
    """A property of the data that may make a result unreliable."""


class InputError(StreamPCAError, ValueError):
    """The data, a model or a config cannot be used as it is."""

    exit_status = 2


class OptionError(InputError):
    """An option is unknown, malformed or inconsistent with the data.

    Examples
    --------
    >>> import streampca
    >>> streampca.fit("data.h5", scael=True)
    Traceback (most recent call last):
    streampca.errors.OptionError: streampca.fit has no option scael. Did you mean scale?
    """


class AmbiguousError(OptionError):
    """The input has several plausible readings. `choices` has the options that select each."""

    def __init__(self, message: str, choices: list[dict[str, object]] | None = None) -> None:
        super().__init__(message)
        self.choices = choices or []


class BudgetError(InputError):
    """The job needs more than `memory`.

    Attributes
    ----------
    needed : int
        The minimum budget, in bytes.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> try:
    ...     streampca.plan(np.ones((2000, 2000)), solver="covariance", memory="1MB")
    ... except streampca.BudgetError as error:
    ...     error.needed > 1_000_000
    True
    """

    def __init__(self, message: str, needed: int = 0) -> None:
        super().__init__(message)
        self.needed = needed


class OutputError(InputError):
    """The output cannot be written at the requested path."""


class StorageError(StreamPCAError):
    """Reading or writing failed while the job ran."""


class RequestError(StorageError):
    """A request to a server failed. With `refused`, the server declined it.

    It is not an OSError or a ValueError, which readers interpret as a malformed file.
    """

    def __init__(self, message: str, refused: bool = False) -> None:
        super().__init__(message)
        self.refused = refused


class ClusterError(StreamPCAError):
    """The cluster cannot run the job."""


class ConvergenceError(StreamPCAError):
    """The solver could not reach `tol`."""
