"""Resolve a path or URL to a file system and a path in it."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from streampca.errors import InputError, RequestError, get_user_info, redact_url, split_url_chain
from streampca.options import spelling
from streampca.options.credentials import REMOVED_CREDENTIALS
from streampca.options.storage_options import StorageOptions
from streampca.readers.filesystems.base import Location, is_url
from streampca.readers.filesystems.local import LocalFiles
from streampca.readers.filesystems.remote import CachedFiles, RemoteFiles
from streampca.readers.filesystems.request_errors import get_http_retry_options, send_request

_WEB_PROTOCOLS = ("http", "https")
_BUCKET_PROTOCOLS = ("s3", "s3a", "gs", "gcs")
_NO_HOST_PROTOCOLS = ("file", "local", "memory", "zip", "tar")


def _build_protocol_options(url: str, storage_options: StorageOptions) -> dict[str, Any]:
    """Return fsspec's options for each protocol in `url`, which may be chained.

    A mapping under a protocol's name applies to that protocol. Other keys apply to the last one.
    """
    import fsspec

    protocols = set(fsspec.available_protocols())
    chain_prefixes = [url_segment.partition("://")[0] for url_segment in url.split("::")]
    chain = [protocol for protocol in chain_prefixes if protocol in protocols] or chain_prefixes[:1]
    per_protocol = {
        n: v for n, v in storage_options.items() if n in protocols and isinstance(v, Mapping)
    }
    options: dict[str, Any] = {protocol: dict(per_protocol.get(protocol, {})) for protocol in chain}
    shared = {name: value for name, value in storage_options.items() if name not in per_protocol}
    options[chain[-1]] = shared | options[chain[-1]]
    for protocol in options.keys() & _WEB_PROTOCOLS:
        options[protocol] = get_http_retry_options() | options[protocol]
    if "cache::" in url:
        # An instance that fsspec cached in an earlier job would serve stale data.
        options["skip_instance_cache"] = True
    return options


def _require_usable_credentials(url: str) -> None:
    """Reject user info that fsspec would parse as a path or a port, and so quote in its errors."""
    from fsspec.core import strip_protocol

    name, store_url = redact_url(url), split_url_chain(url)[-1]
    if url.endswith(REMOVED_CREDENTIALS):
        raise InputError(
            f"The credentials of {name} were removed when it was pickled. Set the URL again."
        )
    protocol = store_url.partition("://")[0].rpartition("::")[2]
    if protocol in _NO_HOST_PROTOCOLS or not (user_info := get_user_info(store_url)):
        return
    is_ignored = protocol in _BUCKET_PROTOCOLS
    if not is_ignored and ":" in user_info:
        if set(user_info) & set("/?#[]"):
            raise InputError(f"The password of {name} has one of / ? # [ ]. Percent-encode it.")
        with contextlib.suppress(ImportError, ValueError):  # `locate` reports an unknown protocol
            is_ignored = strip_protocol(f"{protocol}://{user_info}@host/x").startswith(user_info)
    if is_ignored:
        raise InputError(
            f"{name} has credentials before its @, which {protocol} does not read from a URL. "
            f"Give them in {spelling.format_option('storage_options')} or in the environment."
        )


def locate(location: str, storage_options: StorageOptions | None = None) -> Location:
    """Return the `Location` of a local path or an fsspec URL."""
    if not is_url(location):
        return Location(LocalFiles(), os.path.abspath(os.path.expanduser(location)), location)
    import fsspec
    from fsspec.implementations.cached import CachingFileSystem
    from fsspec.implementations.local import LocalFileSystem

    options = _build_protocol_options(location, storage_options or StorageOptions())
    name = redact_url(location)
    _require_usable_credentials(location)
    try:  # an archive is opened here
        filesystem, path = send_request(lambda: fsspec.url_to_fs(location, **options), name)
    except FileNotFoundError:
        raise InputError(f"{name} does not exist. Check the path.") from None
    except RequestError as error:
        raise InputError(str(error)) from None
    if isinstance(filesystem, LocalFileSystem):
        return Location(LocalFiles(), path, path)
    filesystem.invalidate_cache()  # an earlier job's listings lack what has been written since
    files_class = CachedFiles if isinstance(filesystem, CachingFileSystem) else RemoteFiles
    return Location(files_class(filesystem), path, name)
