"""The int16 products against float32 BLAS, for each instruction set that the host has.

A workload's name is `solver:NxD`. The data is in memory, so reading does not hide the products.
"""

import math
import os

import numpy as np

import streampca
from benchmarks.harness import Settings, print_header, print_row, run_in_subprocess, time_call
from benchmarks.synthetic import generate_factor_blocks
from streampca.jit.instruction_sets import (
    AVX2,
    InstructionSet,
    detect_instruction_sets,
)
from streampca.tuning import override_tuning

_WORKLOADS = (
    "covariance:3000000x64",
    "covariance:500000x400",
    "gram:1200x150000",
    "randomized:60000x3000",
    "randomized:14000x13000",
    "randomized:8000x12000",
)
_COMPONENT_COUNT = 20


def measure_precision_seconds(
    solver: str, shape: tuple[int, int], instructions: InstructionSet, repeat: int
) -> tuple[float, float, str]:
    """Return the best seconds with and without int16 products, and the first fit's precision."""
    x = np.concatenate(list(generate_factor_blocks(*shape)), dtype="f4")
    seconds: dict[float, list[float]] = {0: [], math.inf: []}
    for min_flops in [math.inf, 0] * (repeat + 1):  # the first round compiles
        with override_tuning(min_integer_flops=min_flops, forced_instructions=instructions):
            elapsed, model = time_call(streampca.fit, x, _COMPONENT_COUNT, solver=solver)
        seconds[min_flops].append(elapsed)
    return min(seconds[0]), min(seconds[math.inf]), model.history.precision


def run_suite(settings: Settings) -> None:
    print_header("solver", "N×D", "instructions", "precision", "seconds", "float32", "speedup")
    for name in settings.names or _WORKLOADS:
        solver, size = name.split(":")
        shape = settings.scale_shape(*map(int, size.split("x")))
        for instructions in detect_instruction_sets():
            if instructions is AVX2:  # BLAS gets the same registers
                os.environ["OPENBLAS_CORETYPE"] = "Haswell"
            seconds, float32_seconds, precision = run_in_subprocess(
                measure_precision_seconds, solver, shape, instructions, settings.repeat
            )
            os.environ.pop("OPENBLAS_CORETYPE", None)
            cells = seconds, float32_seconds, f"{float32_seconds / seconds:.1f}×"
            print_row(solver, f"{shape[0]:,}×{shape[1]:,}", instructions.name, precision, *cells)
