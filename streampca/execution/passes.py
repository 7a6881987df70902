"""The interface of a pass, and the building blocks of its states."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike

from streampca.basics import Array, BufferPool, get_length, intersect_ranges, shift_range
from streampca.blocks.block import Block


class Pass[State](ABC):
    """A reduction over the blocks of one read. Passes are immutable and can be pickled.

    A state is on the host, because it is merged, pickled and saved in checkpoints.
    """

    label: str
    idle_blas = "scipy"
    """The package whose BLAS the pass uses least."""

    if TYPE_CHECKING:  # at run time, a property would prevent a dataclass field of this name

        @property
        def preparation(self) -> object | None:
            """The object that prepares its panels, or None if it folds raw blocks."""
    else:
        preparation = None

    def should_read_range(self, axis: int, index_range: slice) -> bool:
        """Return True if the pass needs any of `index_range` along the streamed `axis`."""
        return True

    def prepare(self, block: Block, buffer_pool: BufferPool | None) -> Any:
        """Return the item that `fold` receives for `block`, or None to skip it.

        If the pass has a `preparation` and `buffer_pool` is None, the item may be cached: no pass
        modifies it, and its `nbytes` is its size.
        """
        return block

    def adapt_to_cache(self, preparation: object) -> Self | None:
        """Return a pass that can fold the items that `preparation` made, or None if none can.

        It prepares uncached blocks in the same way, so its result does not depend on the cache.
        """
        return None

    @abstractmethod
    def fold(self, items: Iterable[Any], buffer_pool: BufferPool) -> State:
        """Reduce `items` to a state. Each item is valid only until the next is requested."""

    @abstractmethod
    def merge(self, first: State, second: State) -> State:
        """Combine the states of disjoint blocks. `first` may be modified and returned."""


class BlockPass[State](Pass[State]):
    """A pass over raw blocks. It does not modify them, so it can share a read with another."""

    @abstractmethod
    def create_state(self) -> State: ...

    @abstractmethod
    def add_block(self, state: State, block: Block, buffer_pool: BufferPool) -> None:
        """Add `block` to `state` in place."""

    def fold(self, items: Iterable[Block], buffer_pool: BufferPool) -> State:
        state = self.create_state()
        for block in items:
            self.add_block(state, block, buffer_pool)
        return state


@dataclass(eq=False)
class CombinedState[Side, Main]:
    side: Side
    main: Main


@dataclass(frozen=True, eq=False)
class CombinedPass[Side, Main](Pass[CombinedState[Side, Main]]):
    """Two passes in one read. `main` receives each block last, since it may overwrite it."""

    side: BlockPass[Side]
    main: Pass[Main]

    def __post_init__(self) -> None:
        # The dataclass is frozen, so these attributes are set directly.
        vars(self).update(label=self.main.label, idle_blas=self.main.idle_blas)

    def should_read_range(self, axis: int, index_range: slice) -> bool:
        return any(each.should_read_range(axis, index_range) for each in (self.side, self.main))

    def fold(self, items: Iterable[Block], buffer_pool: BufferPool) -> CombinedState[Side, Main]:
        side_state = self.side.create_state()

        def generate_main_items() -> Iterator[object]:
            for block in items:
                self.side.add_block(side_state, block, buffer_pool)
                if (item := self.main.prepare(block, buffer_pool)) is not None:
                    yield item

        return CombinedState(side_state, self.main.fold(generate_main_items(), buffer_pool))

    def merge(
        self, first: CombinedState[Side, Main], second: CombinedState[Side, Main]
    ) -> CombinedState[Side, Main]:
        side_state = self.side.merge(first.side, second.side)
        return CombinedState(side_state, self.main.merge(first.main, second.main))


def add_optional(first: Array | None, second: Array | None) -> Array | None:
    """Return `first` + `second` in the memory of `first`. None stands for zero."""
    if first is None or second is None:
        return second if first is None else first
    first += second
    return first


@dataclass(eq=False)
class PiecewiseRows:
    """A matrix with a row for each index of one axis, stored as pieces by index range.

    Blocks cover disjoint ranges of the streamed axis and all of the resident axis, so this serves
    both: pieces with different ranges are kept apart, and those with equal ranges are summed.
    """

    pieces: dict[tuple[int, int], Array] = field(default_factory=dict)

    def add(self, index_range: slice, values: Array) -> None:
        """Add `values` to the rows in `index_range`. They may be retained and modified."""
        key = (index_range.start, index_range.stop)
        if key not in self.pieces:
            self.pieces[key] = values
        elif self.pieces[key].dtype == values.dtype == np.float32:
            self.pieces[key] = np.add(self.pieces[key], values, dtype=float)
        else:
            self.pieces[key] += values

    def get_rows(self, index_range: slice, width: int) -> Array:
        """Return the column-major piece for `index_range`, to be updated in place."""
        if (key := (index_range.start, index_range.stop)) not in self.pieces:
            self.pieces[key] = np.zeros((get_length(index_range), width), order="F")
        return self.pieces[key]

    def merge(self, other: PiecewiseRows) -> PiecewiseRows:
        for key, values in other.pieces.items():
            self.add(slice(*key), values)
        return self

    def assemble(
        self, shape: tuple[int, ...], dtype: DTypeLike = float, *, fortran: bool = False
    ) -> Array:
        """Move the pieces into one array of `shape`, with zeros where nothing was added."""
        out = np.zeros(shape, dtype, order="F" if fortran else "C")
        while self.pieces:
            (start, stop), values = self.pieces.popitem()
            out[start:stop] = values
        return out

    def assemble_range(self, index_range: slice, width: int, dtype: DTypeLike) -> Array:
        """Return a copy of the rows in `index_range`."""
        out = np.zeros((get_length(index_range), width), dtype)
        for (start, stop), values in self.pieces.items():
            common = intersect_ranges(index_range, slice(start, stop))
            if get_length(common):
                out[shift_range(common, -index_range.start)] = values[shift_range(common, -start)]
        return out


class RowsPass(BlockPass[PiecewiseRows]):
    """A pass whose state has a row for each sample."""

    def create_state(self) -> PiecewiseRows:
        return PiecewiseRows()

    def merge(self, first: PiecewiseRows, second: PiecewiseRows) -> PiecewiseRows:
        return first.merge(second)
