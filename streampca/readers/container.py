"""A file's named arrays and groups, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import numpy as np

from streampca.basics import Array, DType
from streampca.readers.arrays.base import Reader
from streampca.readers.catalog import format_shape
from streampca.readers.filesystems.base import Location
from streampca.readers.labels import Coordinate
from streampca.readers.labels.batches import split_batches


@dataclass(frozen=True)
class Node:
    """An array or, with no shape, a group."""

    attrs: Mapping[str, Any] = field(default_factory=dict)
    shape: tuple[int, ...] | None = None
    dtype: DType | None = None
    _: KW_ONLY
    dims: tuple[str, ...] | None = None
    layout: str = ""
    """A description of the chunks and the compression."""

    @property
    def is_numeric(self) -> bool:
        return self.dtype is not None and self.dtype.kind in "fiub"


def decode_attribute(value: Any) -> Any:
    """Return an attribute's `value` with bytes decoded and a one-element array unwrapped."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.reshape(-1)[0]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def describe_layout(chunks: tuple[int, ...] | None, codec_names: list[str]) -> str:
    storage = f"chunks {format_shape(chunks)}" if chunks else "contiguous"
    return ", ".join([storage, *codec_names])


class Container(ABC):
    """It reads its metadata once and keeps no file open, so it can be pickled."""

    is_netcdf = False

    def __init__(self, location: Location) -> None:
        self.location = location
        self.nodes = {"": Node()}
        """Its groups and arrays by path, with no leading slash. The root has an empty one."""
        self.broken_links: dict[str, str] = {}

    def format_source_name(self, name: str) -> str:
        return f"{self.location.name}:/{name}" if name else self.location.name

    @abstractmethod
    def open_reader(self, name: str) -> Reader: ...

    def read_values(self, name: str) -> Array:
        """Return all of the small array `name`, such as a shape or a mask."""
        return self.open_reader(name).read_all()

    def read_batches(self, name: str) -> Iterator[Array]:
        """Yield the stored values of `name`, of any dtype, in flat batches."""
        return split_batches(self.read_values(name))

    def create_coordinate(self, name: str, *dims: str) -> Coordinate:
        """Return the stored values of `name` as lazy labels along `dims`."""
        return Coordinate.from_batches(dims, partial(self.read_batches, name))
