"""The stores through which zarr-python reads an input."""

import asyncio
from typing import NoReturn

import zarr
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.sync import sync

from streampca.readers.filesystems.archives import ZipFiles
from streampca.readers.filesystems.base import ByteRange, FileSystem, Location


class _RemoteStore(Store):  # type: ignore[misc]
    """Unlike zarr's FsspecStore, it keeps a URL's query last and retries failed requests."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, files: FileSystem, root: str) -> None:
        super().__init__(read_only=True)
        self._files, self._root = files, root

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(
        self,
        key: str,
        prototype: BufferPrototype,
        byte_range: ByteRequest | None = None,
    ) -> Buffer | None:
        path = self._files.join(self._root, key)
        if byte_range is None:
            request = ByteRange(path)
        elif isinstance(byte_range, RangeByteRequest):
            request = ByteRange(path, byte_range.start, byte_range.end - byte_range.start)
        elif isinstance(byte_range, OffsetByteRequest):
            request = ByteRange(path, byte_range.offset)
        else:
            request = ByteRange(path, -byte_range.suffix)
        data = await asyncio.to_thread(self._files.read, request)
        return None if data is None else prototype.buffer.from_bytes(data)

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread(self._files.is_file, self._files.join(self._root, key))

    def _raise_unsupported(self, *arguments: object) -> NoReturn:
        raise NotImplementedError("This store only reads the keys that it is given.")

    get_partial_values = set = delete = list = list_prefix = list_dir = _raise_unsupported


def create_store_path(location: Location) -> zarr.storage.StorePath:
    """Return zarr's StorePath for the directory `location`."""
    files, path, _ = location
    if isinstance(files, ZipFiles):
        store = sync(zarr.storage.ZipStore.open(files.archive, mode="r"))
        return zarr.storage.StorePath(store, files.get_member_name(path))
    if files.remote:
        return zarr.storage.StorePath(_RemoteStore(files, path))
    return zarr.storage.StorePath(zarr.storage.LocalStore(path, read_only=True))
