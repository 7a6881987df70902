"""Build a kernel in LLVM IR with llvmlite, and JIT-compile it to a ctypes function.

numba could do the same, but it takes far longer to import and compile, and needs a cache directory.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from llvmlite import binding, ir

from streampca.basics import Array, get_address
from streampca.jit.instruction_sets import InstructionSet

type Scalar = ir.Value | int
type Term = Scalar | tuple[Scalar, ...]
"""A term of an index expression. A tuple is the product of its items."""

INT64, INT32, INT16, INT8 = (ir.IntType(bits) for bits in (64, 32, 16, 8))
FLOAT, DOUBLE = ir.FloatType(), ir.DoubleType()
CACHE_LINE_BYTES = 64


def _to_int64(value: Scalar) -> ir.Value:
    return INT64(value) if isinstance(value, int) else value


class KernelBuilder(ir.IRBuilder):  # type: ignore[misc]
    """Builds a void function whose arguments, including addresses, are all 64-bit integers."""

    def __init__(self, argument_count: int) -> None:
        signature = ir.FunctionType(ir.VoidType(), [INT64] * argument_count)
        super().__init__(ir.Function(ir.Module(), signature, "kernel").append_basic_block())

    def sum_terms(self, *terms: Term) -> ir.Value:
        """Emit an index expression. For example, `sum_terms(base, (i, 8))` is base + 8i."""
        tuples = [term if isinstance(term, tuple) else (term,) for term in terms]
        products = [functools.reduce(self.mul, map(_to_int64, factors)) for factors in tuples]
        return functools.reduce(self.add, products)

    def min_int(self, first: ir.Value, second: ir.Value) -> ir.Value:
        return self.select(self.icmp_signed("<", first, second), first, second)

    def max_int(self, first: ir.Value, second: ir.Value) -> ir.Value:
        return self.select(self.icmp_signed(">", first, second), first, second)

    def max_float(self, first: ir.Value, second: ir.Value) -> ir.Value:
        return self.select(self.fcmp_ordered(">", first, second), first, second)

    def _get_pointer(self, value_type: ir.Type, *address: Term) -> ir.Value:
        """Keep the constant terms apart, so that they become displacements and not registers."""
        variables = [term for term in address if not isinstance(term, int)]
        constant = INT64(sum(term for term in address if isinstance(term, int)))
        base = self.inttoptr(self.sum_terms(*variables), INT8.as_pointer())
        return self.bitcast(self.gep(base, [constant]), value_type.as_pointer())

    def load_at(self, value_type: ir.Type, *address: Term) -> ir.Value:
        """Emit an unaligned load from `sum_terms(*address)`."""
        return self.load(self._get_pointer(value_type, *address), align=1)

    def store_at(self, value: ir.Value, *address: Term) -> None:
        self.store(value, self._get_pointer(value.type, *address), align=1)

    def declare(self, initial: ir.Value) -> ir.Value:
        """Return a pointer to a new mutable variable. The SROA pass promotes it to a register."""
        with self.goto_entry_block():
            pointer = self.alloca(initial.type)
        self.store(initial, pointer)
        return pointer

    @contextlib.contextmanager
    def loop(self) -> Iterator[Callable[[ir.Value], None]]:
        """Repeat the with statement's body, which gets a function that emits `if not x: break`."""
        start, end = self.append_basic_block(), self.append_basic_block()

        def continue_if(condition: ir.Value) -> None:
            self.cbranch(condition, rest := self.append_basic_block(), end)
            self.position_at_end(rest)

        self.branch(start)
        self.position_at_end(start)
        yield continue_if
        self.branch(start)
        self.position_at_end(end)

    @contextlib.contextmanager
    def for_range(self, start: Scalar, stop: Scalar, step: Scalar = 1) -> Iterator[ir.Value]:
        """Emit `for index in range(start, stop, step)` around the body of the with statement."""
        counter, stop = self.declare(self.sum_terms(start)), self.sum_terms(stop)
        with self.loop() as continue_if:
            continue_if(self.icmp_signed("<", index := self.load(counter), stop))
            yield index
            self.store(self.sum_terms(index, step), counter)

    def shuffle(self, first: ir.Value, second: ir.Value, lanes: Sequence[int]) -> ir.Value:
        """Select `lanes` of the concatenation of two vectors."""
        return self.shuffle_vector(first, second, ir.VectorType(INT32, len(lanes))(list(lanes)))

    def concatenate(self, vectors: Sequence[ir.Value]) -> ir.Value:
        """Concatenate `vectors`, whose number is a power of two."""
        if len(vectors) == 1:
            return vectors[0]
        half = len(vectors) // 2
        first, second = self.concatenate(vectors[:half]), self.concatenate(vectors[half:])
        return self.shuffle(first, second, range(2 * first.type.count))

    def broadcast(self, scalar: ir.Value, lane_count: int) -> ir.Value:
        vector = self.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, INT32(0))
        return self.shuffle(vector, vector, [0] * lane_count)

    def call_intrinsic(self, name: str, result_type: ir.Type, *arguments: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
        declaration = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.call(declaration, arguments)

    def prefetch(self, *address: Term, level: int = 2) -> None:
        """Prefetch a line into the cache of `level`. An invalid address does not fault."""
        pointer = self._get_pointer(INT8, *address)
        flags = INT32(0), INT32(4 - level), INT32(1)  # a read, its locality, of data
        self.call_intrinsic("llvm.prefetch.p0", ir.VoidType(), pointer, *flags)

    def multiply_add(self, first: ir.Value, second: ir.Value, addend: ir.Value) -> ir.Value:
        return self.fadd(self.fmul(first, second, flags=["contract"]), addend, flags=["contract"])


def _finalize_module(
    builder: KernelBuilder, instructions: InstructionSet | None
) -> tuple[binding.ModuleRef, binding.TargetMachine]:
    """End the function of `builder`, and return its optimized module and the target machine."""
    builder.ret_void()
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    if instructions is None:
        cpu, features = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    else:
        # Without fast-dpwssd, LLVM splits half of the VNNI instructions into two.
        cpu, features = "", ",".join(f"+{name}" for name in (*instructions.features, "fast-dpwssd"))
    machine = target.create_target_machine(cpu, features, opt=2, jit=True)
    module = binding.parse_assembly(str(builder.module))
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
    return module, machine


def emit_assembly(builder: KernelBuilder, instructions: InstructionSet) -> str:
    """Return the kernel's assembly text. An x86 host need not support `instructions`."""
    module, machine = _finalize_module(builder, instructions)
    return str(machine.emit_assembly(module))


class Kernel:
    """A compiled function, which releases the GIL while it runs. It takes an array as its address.

    Without `instructions`, it uses all that the host has.
    """

    def __init__(self, builder: KernelBuilder, instructions: InstructionSet | None) -> None:
        self._engine = binding.create_mcjit_compiler(*_finalize_module(builder, instructions))
        self._engine.finalize_object()  # the engine owns the machine code
        self.address: int = self._engine.get_function_address("kernel")
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(builder.function.args))
        self._function = signature(self.address)

    def __call__(self, *arguments: Array | int) -> None:
        self._function(
            *(get_address(value) if isinstance(value, np.ndarray) else value for value in arguments)
        )
