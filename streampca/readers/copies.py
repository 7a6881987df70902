"""Share the temporary copies of inputs that are slow to parse, so that each is created once.

A copy exists while a source refers to it, or until the end of a `cache_copies` block.
"""

import contextlib
import shutil
import threading
import uuid
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from streampca.readers.filesystems.base import Location
from streampca.readers.filesystems.temporary import get_temporary_directory

_copies: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_creation_lock = threading.Lock()
"""A process creates one copy at a time, which bounds the memory that parsing takes."""


class _CopyCache:
    def __init__(self) -> None:
        self.copies: list[object] = []
        self._initial_free_bytes = shutil.disk_usage(get_temporary_directory()).free

    def evict_if_full(self) -> None:
        """Drop all cached copies once half of the initially free disk space is used."""
        if shutil.disk_usage(get_temporary_directory()).free < self._initial_free_bytes / 2:
            self.copies.clear()


_caches: list[_CopyCache] = []


@contextlib.contextmanager
def cache_copies() -> Iterator[None]:
    """Cache the copies that are created in the block, so that later jobs reuse them."""
    _caches.append(cache := _CopyCache())
    try:
        yield
    finally:
        _caches.remove(cache)


class SharedCopy[Copy]:
    """The result of `create(location, options)` for one version of a file.

    It pickles without that result, so a worker creates its own.
    """

    def __init__[Options: Hashable](
        self, location: Location, create: Callable[[Location, Options], Copy], options: Options
    ) -> None:
        self.location, self._create, self._options = location, create, options
        versions = list(location.files.iterate_versions(location.path))
        is_reliable = all(version.is_reliable for version in versions)
        self._key = (location.path, repr(versions), options) if is_reliable else uuid.uuid4()
        self._copy: Copy | None = None

    def get(self) -> Copy:
        if self._copy is None:
            with _creation_lock:
                self._copy = _copies.get(self._key) or self._create_copy()
        return self._copy

    def _create_copy(self) -> Copy:
        for cache in _caches:
            cache.evict_if_full()
        _copies[self._key] = copy = self._create(self.location, self._options)
        for cache in _caches:
            cache.copies.append(copy)
        return copy

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_copy": None}
