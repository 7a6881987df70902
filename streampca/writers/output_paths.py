"""Resolve and validate output paths: on a disk or in an object store, and never over an input."""

import os
from collections.abc import Iterable
from pathlib import Path

from streampca.errors import OutputError, redact_url
from streampca.options.storage_options import StorageOptions
from streampca.readers.filesystems.base import Location, is_url
from streampca.readers.filesystems.locations import locate
from streampca.readers.filesystems.remote import RemoteFiles
from streampca.writers.object_paths import ObjectPath, OutputPath, is_within

_READ_ONLY_PROTOCOLS = ("http", "https", "zip", "tar")


def is_writable_url(url: str) -> bool:
    """Return True for a local path, or a URL that is not a web server, an archive or a cache.

    A key with an empty segment is rejected: a store distinguishes a//b from a/b, but joining and
    splitting keys does not.
    """
    protocol, _, address = url.partition("://")
    has_empty_segment = protocol != "file" and "//" in address.rstrip("/")
    is_read_only = "::" in url or protocol in _READ_ONLY_PROTOCOLS
    return not is_url(url) or not (is_read_only or has_empty_segment)


def resolve_location(location: Location) -> OutputPath:
    """Return the path of `location`, with symbolic links resolved."""
    files, path, name = location
    if not isinstance(files, RemoteFiles):
        return Path(os.path.realpath(getattr(files, "archive", path)))
    key = path.rstrip("/")
    prefix = name.rstrip("/").removesuffix(key.lstrip("/"))
    # The display name of a file in an input directory need not end in its key.
    is_url_prefix = is_url(prefix) and prefix.endswith("/")
    return ObjectPath(files, key, prefix if is_url_prefix else f"{files.protocols[0]}://")


def resolve_output_path(
    out: str | os.PathLike[str], storage_options: StorageOptions | None
) -> OutputPath:
    """Return the path for `out`, or raise OutputError if its protocol is not writable."""
    if not (url := os.fspath(out)).strip() or not is_writable_url(url):
        raise OutputError(
            f"Cannot write to '{redact_url(url)}'. Give a local path, or the URL of a store "
            "that can be listed and written, such as s3://bucket/name, with no doubled / in it."
        )
    # Other jobs and workers write there too, so listings must not be cached.
    options = StorageOptions(storage_options or {}, use_listings_cache=False)
    return resolve_location(locate(url, options))


def get_public_path(path: OutputPath, out: str | os.PathLike[str]) -> Path | str:
    """Return what the public API returns for an output: a local `path`, or the URL `out`."""
    return path if isinstance(path, Path) else os.fspath(out)


def require_disjoint_from_inputs(path: OutputPath, inputs: Iterable[Location]) -> None:
    """Raise OutputError if `path` is, contains or is inside an input, also through links."""
    resolved = path.resolve() if isinstance(path, Path) else path
    for location in inputs:
        source = resolve_location(location)
        is_nested = is_within(source, resolved) or is_within(resolved, source)
        if is_nested or _is_same_file(source, resolved):
            raise OutputError(
                f"Writing {path} would change the input {location.name}. Choose another out."
            )


def _is_same_file(first: OutputPath, second: OutputPath) -> bool:
    if isinstance(first, Path) and isinstance(second, Path):
        return first.exists() and second.exists() and first.samefile(second)
    return False
