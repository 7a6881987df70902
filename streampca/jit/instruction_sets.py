"""The x86 SIMD instruction sets of the int16 kernels, and their detection on the host."""

import functools
from dataclasses import dataclass

import numpy as np

from streampca.basics import ceil_div
from streampca.tuning import is_avx512_disabled

MAX_SEGMENT_LENGTH = 512
"""The maximum number of products in one int32 sum."""


@dataclass(frozen=True, kw_only=True)
class InstructionSet:
    name: str
    lane_count: int
    """The number of 32-bit lanes in a register."""
    strip_count: int
    """The strips that a microkernel multiplies at once. With two, it needs fewer loads."""
    features: tuple[str, ...]
    """The required CPU features, by LLVM's names."""
    speed: float
    """The throughput of its products, relative to float64 BLAS with the same registers."""

    @property
    def tile_width(self) -> int:
        """The number of columns in a tile: two registers."""
        return 2 * self.lane_count

    def get_group_sizes(self, strip_count: int) -> list[int]:
        """Split a tile's columns into groups whose sums with `strip_count` strips fit registers."""
        max_size = 3 * self.lane_count // 4 // strip_count  # 3/4 of 2 × lane_count registers
        return [
            len(group)
            for group in np.array_split(range(self.tile_width), ceil_div(self.tile_width, max_size))
        ]


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
AVX2 = InstructionSet(name="AVX2", lane_count=8, strip_count=1, features=_AVX2, speed=3.3)
AVX512 = InstructionSet(name="AVX-512", lane_count=16, strip_count=2, features=_AVX512, speed=2.4)
VNNI = InstructionSet(
    name="VNNI", lane_count=16, strip_count=2, features=(*_AVX512, "avx512vnni"), speed=3.8
)
INSTRUCTION_SETS = (VNNI, AVX512, AVX2)
"""In order of decreasing speed."""


@functools.cache
def detect_instruction_sets() -> tuple[InstructionSet, ...]:
    """Return the instruction sets that the host supports, fastest first."""
    from llvmlite import binding

    host_features = binding.get_host_cpu_features()
    return tuple(each for each in INSTRUCTION_SETS if all(map(host_features.get, each.features)))


def list_usable_instruction_sets() -> tuple[InstructionSet, ...]:
    """Return the instruction sets that a fit may use. It loads LLVM, so small jobs avoid it."""
    supported = detect_instruction_sets()
    return tuple(each for each in supported if each is AVX2) if is_avx512_disabled() else supported
