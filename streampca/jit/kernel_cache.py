"""Compile each generated kernel once in a process."""

import functools
import threading
from collections.abc import Callable

from streampca.jit.instruction_sets import InstructionSet
from streampca.jit.ir_builder import Kernel, KernelBuilder
from streampca.tuning import get_tuning

_compile_lock = threading.Lock()  # without it, concurrent tasks would each compile the same kernel


@functools.cache
def _compile_once(
    instructions: InstructionSet | None, generate: Callable[..., KernelBuilder], *options: object
) -> Kernel:
    return Kernel(generate(*options), instructions)


def get_compiled_kernel(
    instructions: InstructionSet | None, generate: Callable[..., KernelBuilder], *options: object
) -> Kernel:
    with _compile_lock:
        return _compile_once(instructions, generate, *options)


def get_host_kernel(generate: Callable[..., KernelBuilder], *options: object) -> Kernel:
    """Return the compiled `generate(*options)`, which uses no intrinsic of one processor."""
    return get_compiled_kernel(get_tuning().forced_instructions, generate, *options)
