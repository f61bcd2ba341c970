"""Runs a serial Numba kernel on the thread pool.

The parallel loop calls the kernel by its address. If it called it by name, Numba would optimise the whole kernel
again in each of the loop's three wrappers, which takes longer than compiling the kernel.
"""

from typing import Any

import numba
import numpy as np
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from .jit import acquire_thread_pool, compile_kernel

_addresses: dict[tuple[Any, ...], int] = {}


@intrinsic
def _call_address(_: Any, address: Any, index: Any, arguments: Any) -> Any:
    """Call the compiled function at `address` as `function(index, *arguments)`. It must return None."""
    argument_types = types.intp, *arguments

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> None:
        convention = context.call_conv
        function = builder.inttoptr(values[0], convention.get_function_type(types.none, argument_types).as_pointer())
        operands = [values[1], *cgutils.unpack_tuple(builder, values[2])]
        status, _ = convention.call_function(builder, function, types.none, argument_types, operands)
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)

    return types.void(types.intp, types.intp, arguments), generate_ir


@compile_kernel(parallel=True)
def _call_for_each_index(address: int, count: int, arguments: tuple[Any, ...]) -> None:
    for index in prange(count):
        _call_address(address, index, arguments)


def _get_address(kernel: Any, arguments: tuple[Any, ...]) -> int:
    """Return the address of `kernel`'s specialisation. The key determines the Numba types, and is faster to build."""
    key = kernel, *((x.dtype, x.ndim, x.flags.num) if isinstance(x, np.ndarray) else type(x) for x in arguments)
    if key not in _addresses:
        argument_types = types.intp, *map(numba.typeof, arguments)
        kernel.compile(argument_types)
        compiled = kernel.overloads[argument_types]
        _addresses[key] = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    return _addresses[key]


def run_parallel(kernel: Any, count: int, *arguments: Any) -> None:
    """Run `kernel(index, *arguments)` for each index below `count`. The caller must have acquired the thread pool.

    `arguments` are arrays and scalars, and `kernel` returns None.
    """
    _call_for_each_index(_get_address(kernel, arguments), count, arguments)


def run_bands(kernel: Any, row_count: int, *arguments: Any) -> None:
    """Run `kernel(band, edges, *arguments)` on each thread, for the rows from `edges[band]` to `edges[band + 1]`."""
    with acquire_thread_pool() as thread_count:
        band_count = min(thread_count, row_count)
        edges = np.arange(band_count + 1) * row_count // band_count
        if band_count > 1:
            run_parallel(kernel, band_count, edges, *arguments)
            return
    kernel(0, edges, *arguments)  # A forked process must not enter OpenMP.
