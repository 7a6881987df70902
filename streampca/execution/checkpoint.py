"""Save the complete or partial results of passes, so that an interrupted job can resume.

Solvers are deterministic, so a job resumes by replay: each pass is looked up by a checksum of its
operands, and reads only the index ranges that its saved record does not cover.
"""

import dataclasses
import io
import pickle
import sys
import time
import zlib
from collections.abc import Buffer
from typing import IO, Any

import numpy as np

from streampca.blocks.subset import Subset
from streampca.tuning import get_tuning
from streampca.writers.workspace import Workspace

_SAMPLED_VALUE_COUNT = 1 << 14
_WRITE_SECONDS_PER_BYTE = 1.5e-9
_CRC_BYTES = 4  # a file holds a CRC-32, and then the pickle that it covers
_NUMPY_CONSTRUCTORS = {"_reconstruct", "_frombuffer", "scalar", "ndarray", "dtype"}
_CODE_HOOKS = ("__post_init__", "__setstate__", "__call__", "__del__", "__getattr__", "__setitem__")


def compute_checksum(value: object, crc: int = 0) -> int:
    """Return the CRC-32 of a pass's operand, continuing from `crc`.

    A large numeric array is sampled, since a change to an operand affects all of its values.
    """
    if isinstance(value, np.ndarray):
        step = 1 if value.dtype == bool else max(1, value.size // _SAMPLED_VALUE_COUNT)
        is_tall = value.ndim < 2 or len(value) > value.shape[1]
        sample = np.ascontiguousarray(value[::step] if is_tall else value[:, ::step])
        return zlib.crc32(sample.data, compute_checksum(value.shape, crc))
    if isinstance(value, Subset):
        return compute_checksum(value.mask, crc)
    if isinstance(value, tuple) and any(map(dataclasses.is_dataclass, value)):
        for item in value:
            crc = compute_checksum(item, crc)
        return crc
    if dataclasses.is_dataclass(value):
        crc = compute_checksum(type(value).__name__, crc)
        for field in dataclasses.fields(value):
            if field.init and field.compare:
                crc = compute_checksum(getattr(value, field.name), crc)
        return crc
    return zlib.crc32(repr(value).encode(), crc)


def _is_plain_dataclass(candidate: object) -> bool:
    """Return True for a dataclass of this package whose instances are built by storing fields."""
    return (
        isinstance(candidate, type)
        and candidate.__module__.startswith("streampca.")
        and "__dataclass_fields__"
        in vars(candidate)  # an undecorated subclass has its own __init__
        and not any(hook in vars(base) for base in candidate.__mro__ for hook in _CODE_HOOKS)
    )


class _RestrictedUnpickler(pickle.Unpickler):
    """Builds only NumPy arrays and plain dataclasses, and imports no module."""

    def find_class(self, module: str, name: str) -> object:
        candidate = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        is_numpy = module.partition(".")[0] == "numpy" and name in _NUMPY_CONSTRUCTORS
        if candidate is not None and (is_numpy or _is_plain_dataclass(candidate)):
            return candidate
        raise pickle.UnpicklingError(f"A checkpoint may not refer to {module}.{name}.")


class _CrcWriter(io.RawIOBase):
    """Writes to `file`, and accumulates the `crc` of the data."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.crc = file, 0

    def write(self, data: Buffer) -> int:
        data = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        self.crc = zlib.crc32(data, self.crc)
        return self.file.write(data)


class Checkpoint:
    """The checkpoint interface. This base class saves nothing."""

    def clear(self) -> None:
        """Delete the records of this job."""

    def get_or_store[T](self, name: str, value: T) -> T:
        """Return the value that the job's first run stored as `name`, or else store `value`."""
        return value

    def create_key(self, *operands: object) -> str:
        """Return the key of the pass with these `operands`."""
        return ""

    def restore(self, key: str) -> Any:
        """Return the record saved under `key`, or None if it is absent or corrupt."""
        return None

    def save_if_due(self, key: str, record: object, size: int, *, force: bool = False) -> None:
        """Save `record`, of about `size` bytes, if `force` is set or the time budget allows."""


class DirectoryCheckpoint(Checkpoint):
    """Saves records in a `workspace` that the caller has locked, under the prefix `job_id`."""

    def __init__(self, workspace: Workspace, job_id: str) -> None:
        self._workspace, self._job_id = workspace, job_id
        self._start_time = self._last_save_time = time.monotonic()
        self._total_save_seconds = 0.0
        self._stored_values: dict[str, Any] = self.restore(f"{job_id}-notes") or {}

    def clear(self) -> None:
        for path in self._workspace.directory.iterdir():
            if path.name.startswith(f"{self._job_id}-") and path.suffix == ".pass":
                path.unlink()

    def get_or_store[T](self, name: str, value: T) -> T:
        if name not in self._stored_values:
            self._stored_values[name] = value
            self._save(f"{self._job_id}-notes", self._stored_values)
        stored_value: T = self._stored_values[name]
        return stored_value

    def create_key(self, *operands: object) -> str:
        checksums = (f"{compute_checksum(operand):08x}" for operand in operands)
        return "-".join([self._job_id, *checksums])

    def restore(self, key: str) -> Any:
        try:
            with self._workspace.open_for_reading(f"{key}.pass") as file:
                expected_crc, crc = file.read(_CRC_BYTES), 0
                while data := file.read(1 << 20):
                    crc = zlib.crc32(data, crc)
                if crc.to_bytes(_CRC_BYTES) != expected_crc:
                    return None
                file.seek(_CRC_BYTES)
                return _RestrictedUnpickler(file).load()
        except OSError, pickle.UnpicklingError, EOFError:
            return None

    def save_if_due(self, key: str, record: object, size: int, *, force: bool = False) -> None:
        now, tuning = time.monotonic(), get_tuning()
        time_budget = tuning.checkpoint_time_fraction * (now - self._start_time)
        is_in_budget = self._total_save_seconds + size * _WRITE_SECONDS_PER_BYTE < time_budget
        if force or is_in_budget or now - self._last_save_time > tuning.max_unsaved_seconds:
            self._save(key, record)
            self._last_save_time = time.monotonic()
            self._total_save_seconds += self._last_save_time - now

    def _save(self, key: str, record: object) -> None:
        with self._workspace.open_for_writing(f"{key}.pass") as file:
            file.seek(_CRC_BYTES)
            pickle.dump(record, writer := _CrcWriter(file), protocol=5)
            file.seek(0)
            file.write(writer.crc.to_bytes(_CRC_BYTES))
