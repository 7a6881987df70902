"""BLAS calls that accumulate in place with the GIL released, and the limit on BLAS threads.

NumPy's products cannot accumulate, and SciPy's wrappers of BLAS and LAPACK hold the GIL.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator

import numpy as np
import threadpoolctl
from dask.system import CPU_COUNT
from scipy.linalg import cython_blas, cython_lapack

from streampca.backends.summation import MAX_SEQUENTIAL_TERMS, multiply_matrices
from streampca.basics import Array, get_address, split_range

_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_MAX_NUMPY_SCATTER_SIZE = 448  # up to here NumPy's BLAS is faster, even with the separate addition
_MIN_BLAS_UPDATE_SIZE = 1 << 12  # a smaller update takes less time than a ctypes call
_BAND_VALUE_COUNT = 1 << 20
MIN_BAND_ROWS = 1024
_IS_UPPER = ~np.tri(128, dtype=bool)


@functools.cache
def _load_routine(name: str) -> Callable[..., object]:
    capsule = (cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__)[name]
    return ctypes.CFUNCTYPE(None)(_get_capsule_pointer(capsule, _get_capsule_name(capsule)))


@functools.lru_cache(1024, typed=True)
def _create_reference(value: float, is_double: bool) -> object:
    float_type = ctypes.c_double if is_double else ctypes.c_float
    return ctypes.byref(float_type(value) if isinstance(value, float) else ctypes.c_int(value))


def _call_routine(name: str, out: Array, *arguments: Array | bytes | float) -> None:
    """Call the routine `name` for the dtype of `out`, with every argument by reference."""
    prefix, converted = {"f": "s", "d": "d"}[out.dtype.char], list[object]()
    for value in arguments:
        if isinstance(value, np.ndarray):
            converted.append(ctypes.c_void_p(get_address(value)))
        elif isinstance(value, bytes):
            converted.append(value)
        else:
            converted.append(_create_reference(value, prefix == "d"))
    _load_routine(prefix + name)(*converted)


def _get_leading_dimension(matrix: Array) -> int:
    """Return the column stride in items if BLAS accepts `matrix` as column-major, else 0."""
    (row_count, column_count), (row_stride, column_stride) = matrix.shape, matrix.strides
    if row_count > 1 and row_stride != matrix.itemsize:
        return 0
    if column_count == 1:
        return max(1, int(row_count))
    dimension, remainder = divmod(int(column_stride), matrix.itemsize)
    return dimension if row_count <= dimension < 1 << 31 and remainder == 0 else 0


def _describe_operand(matrix: Array, out: Array) -> tuple[bytes, tuple[Array, int]]:
    """Return the transpose flag, array and leading dimension of `matrix`, in the dtype of `out`."""
    matrix = matrix.astype(out.dtype, copy=False)
    if leading_dimension := _get_leading_dimension(matrix):
        return b"N", (matrix, leading_dimension)
    if not _get_leading_dimension(matrix.T):
        matrix = np.ascontiguousarray(matrix)
    return b"T", (matrix, _get_leading_dimension(matrix.T))


def multiply_thin(left: Array, right: Array) -> Array:
    """Return `left @ right` for a thin `right`, column-major, which is up to a third faster."""
    return multiply_matrices(right.T.astype(left.dtype, copy=False), left.T).T


def add_thin_product(out: Array, left: Array, right: Array) -> None:
    """Add `left @ right` to `out` in bands of rows, without a temporary of the size of `out`."""
    right = right.astype(left.dtype, copy=False)
    if len(right) <= MAX_SEQUENTIAL_TERMS and out.dtype == left.dtype and out.flags.forc:
        add_product(out, left, right)  # with few terms, a separate addition would double the time
        return
    for band in split_range(len(out), max(MIN_BAND_ROWS, _BAND_VALUE_COUNT // out.shape[1])):
        out[band] += multiply_thin(left[band], right)


def add_product(out: Array, left: Array, right: Array, factor: float = 1.0) -> None:
    """Add `factor * left @ right` to `out` with one call to gemm."""
    if not left.size or not right.size:
        return
    if not _get_leading_dimension(out):
        out, left, right = out.T, right.T, left.T
    transpose_a, a = _describe_operand(left, out)
    transpose_b, b = _describe_operand(right, out)
    sizes, c = (*out.shape, left.shape[1]), (out, _get_leading_dimension(out))
    _call_routine("gemm", out, transpose_a, transpose_b, *sizes, factor, *a, *b, 1.0, *c)


def add_scatter(out: Array, rows: Array) -> None:
    """Add `rows.T @ rows` to the lower triangle of the column-major `out`."""
    if len(out) <= min(_MAX_NUMPY_SCATTER_SIZE, len(rows)):
        rows = rows.astype(out.dtype, copy=False)
        out += (np.dot(rows.T, rows) if rows.flags.forc else rows.T @ rows).T
    elif rows.size:
        transpose_flag, a = _describe_operand(rows.T, out)
        c = out, _get_leading_dimension(out)
        _call_routine("syrk", out, b"L", transpose_flag, len(out), len(rows), 1.0, *a, 1.0, *c)


def subtract_outer(out: Array, left: Array, right: Array) -> None:
    """Subtract the outer product of `left` and `right` from `out`."""
    if not _get_leading_dimension(out):
        out, left, right = out.T, right, left
    x, y = np.ascontiguousarray(left, out.dtype), np.ascontiguousarray(right, out.dtype)
    if out.size < _MIN_BLAS_UPDATE_SIZE:
        out -= x[:, None] * y
    else:
        _call_routine("ger", out, *out.shape, -1.0, x, 1, y, 1, out, _get_leading_dimension(out))


def compute_lowest_eigenpairs(matrix: Array, count: int) -> tuple[Array, Array]:
    """Return the `count` lowest eigenpairs, by syevr. It overwrites the lower triangle."""
    matrix, size = np.asfortranarray(matrix), len(matrix)
    values, vectors = np.empty(size, matrix.dtype), np.empty((size, count), matrix.dtype, "F")
    work, integer_work = np.empty(40 * size, matrix.dtype), np.empty(10 * size, np.intc)
    pair_count, status, supports = (np.zeros(length, np.intc) for length in (1, 1, 2 * size))
    inputs = b"V", b"I", b"L", size, matrix, size, 0.0, 0.0, 1, int(count), 0.0
    outputs = pair_count, values, vectors, size, supports
    workspace = work, len(work), integer_work, len(integer_work)
    _call_routine("syevr", matrix, *inputs, *outputs, *workspace, status)
    if status[0] or pair_count[0] != count:
        raise np.linalg.LinAlgError(f"syevr found {pair_count[0]} of {count}, info={status[0]}.")
    return values[:count], vectors


def mirror_lower_triangle(matrix: Array) -> Array:
    """Copy the lower triangle onto the upper one, in place and in tiles that fit the CPU cache."""
    for band in split_range(len(matrix), len(_IS_UPPER)):
        tile = matrix[band, band]
        np.copyto(tile, tile.T, where=_IS_UPPER[: len(tile), : len(tile)])
        for columns in split_range(band.start, 1024):
            matrix[columns, band] = matrix[band, columns].T
    return matrix


@functools.cache
def _list_libraries() -> list[threadpoolctl.LibController]:
    return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)


_lock = threading.Lock()
_requested_thread_counts: dict[object, list[int]] = {}
_original_thread_counts: list[int] = []


def _apply_latest_request() -> None:
    counts = (
        next(reversed(_requested_thread_counts.values()))
        if _requested_thread_counts
        else _original_thread_counts
    )
    for library, count in zip(_list_libraries(), counts, strict=True):
        if library.get_num_threads() != count:
            library.set_num_threads(count)


@contextlib.contextmanager
def limit_blas_threads(count: int, *, idle_package: str = "scipy") -> Iterator[None]:
    """Set the process's BLAS thread `count`. Contexts may overlap; the last to exit restores it.

    NumPy and SciPy may each bundle a BLAS, and the idle threads of one spin on the cores that the
    other needs. So the BLAS of the package named `idle_package` gets one thread.
    """
    token, count = object(), min(count, CPU_COUNT)
    with _lock:
        if not _requested_thread_counts:
            _original_thread_counts[:] = [
                library.get_num_threads() for library in _list_libraries()
            ]
        _requested_thread_counts[token] = [
            1 if f"{idle_package}.libs" in library.filepath else count
            for library in _list_libraries()
        ]
        _apply_latest_request()
    try:
        yield
    finally:
        with _lock:
            del _requested_thread_counts[token]
            _apply_latest_request()
