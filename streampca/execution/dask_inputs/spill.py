"""Hold an intermediate value for a later task: in memory if it is small, and otherwise on disk."""

import contextlib
import pickle
import shutil
import uuid
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import cloudpickle
import numpy as np
from dask.sizeof import sizeof

from streampca.errors import StorageError
from streampca.readers.filesystems.temporary import get_temporary_directory

_MIN_SPILLED_BYTES = 1024  # a SpilledValue itself takes about this much memory


def remove_spill_directory(directory_name: str) -> None:
    shutil.rmtree(Path(get_temporary_directory(), directory_name), ignore_errors=True)


class SpilledValue:
    """A pickled value in a temporary file, which is deleted when this object is collected.

    When dask transfers it to another worker, the contents are copied to a file on that worker.
    """

    def __init__(self, directory_name: str, size: int) -> None:
        self.size = size
        """The value's size in memory, in bytes."""
        self._path = Path(get_temporary_directory(), directory_name, uuid.uuid4().hex)

    @contextlib.contextmanager
    def open_for_writing(self) -> Iterator[BinaryIO]:
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._path.open("wb") as file:
                weakref.finalize(self, self._path.unlink, missing_ok=True)
                yield file
        except OSError as error:
            raise StorageError(
                "The dask array's shared intermediate results do not fit in memory, and spilling "
                f"them to {self._path.parent.parent} failed: {error.strerror}. Set dask's "
                "temporary-directory to a disk with free space, or save the array with to_zarr."
            ) from None

    def load(self) -> object:
        with self._path.open("rb") as file:
            return pickle.load(file)

    def __reduce__(self) -> tuple[Callable[..., SpilledValue], tuple[str, int, bytes]]:
        return _restore_spilled_value, (self._path.parent.name, self.size, self._path.read_bytes())


def _restore_spilled_value(directory_name: str, size: int, contents: bytes) -> SpilledValue:
    spilled = SpilledValue(directory_name, size)
    with spilled.open_for_writing() as file:
        file.write(contents)
    return spilled


def store_value(value: object, max_bytes: int, directory_name: str) -> object:
    """Return a handle for `load_value`: `value` itself, or a `SpilledValue` above `max_bytes`."""
    if isinstance(value, np.ndarray) and value.base is not None:
        # A view would keep its whole base alive. The memory order decides how later sums round.
        value = value.copy(order="K")
    size = sizeof(value)
    if size <= max(max_bytes, _MIN_SPILLED_BYTES):
        return value
    spilled = SpilledValue(directory_name, size)
    with spilled.open_for_writing() as file:
        cloudpickle.dump(value, file)
    return spilled


def load_value(handle: object) -> object:
    return handle.load() if isinstance(handle, SpilledValue) else handle


def measure_value(handle: object) -> tuple[int, bool]:
    """Return the in-memory size of the value behind `handle`, and whether it is spilled."""
    return (handle.size, True) if isinstance(handle, SpilledValue) else (sizeof(handle), False)
