"""Compiling CPU kernels with numba, and running them on several threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numba
import torch
from llvmlite import ir
from numba.extending import intrinsic

Kernel = Callable[..., Any]
T = TypeVar("T")


def kernel(function: Kernel, **options: object) -> Kernel:
    # Threads and nogil, not numba's parallel mode: its OpenMP layer does not survive a fork.
    options |= {"nogil": True, "error_model": "numpy"}
    try:
        compiled: Kernel = numba.njit(cache=True, **options)(function)
    except RuntimeError:
        # Neither the install nor the user's cache folder is writable.
        compiled = numba.njit(**options)(function)
    return compiled


def summing_kernel(function: Kernel) -> Kernel:
    """A kernel whose sums may be reordered, which lets them vectorize."""
    return kernel(function, fastmath={"reassoc", "contract"})


def inlined(function: Kernel) -> Kernel:
    """A function that is inlined into kernels."""
    return kernel(function, forceinline=True)


def summing_part(function: Kernel) -> Kernel:
    """An `inlined` function whose sums may be reordered."""
    return kernel(function, forceinline=True, fastmath={"reassoc", "contract"})


def _float_of(context: Any, bits: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.FloatType())

    return numba.float32(numba.uint32), lower


def _bits_of(context: Any, value: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.IntType(32))

    return numba.uint32(numba.float32), lower


def _wide_vectors(context: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # llvmlite's own `add` knows only attributes without a value.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')
        return context.get_dummy_value()

    return numba.none(), lower


wide_vectors: Kernel = intrinsic(_wide_vectors)
"""Call this in a compute-bound kernel. LLVM otherwise uses half of AVX-512's width."""
float_of: Kernel = intrinsic(_float_of)
bits_of: Kernel = intrinsic(_bits_of)


def in_slices(count: int, step: int, run: Callable[[slice], None]) -> None:
    """Call `run` on consecutive slices of `range(count)`, on as many threads as torch uses."""
    slices = [slice(start, start + step) for start in range(0, count, step)]
    list(in_order(run, slices, min(len(slices), torch.get_num_threads())))


def in_order(run: Callable[..., T], items: Iterable[Any], threads: int) -> Iterator[T]:
    """`map` on several threads, which takes an item only when a thread will soon be free."""
    if threads <= 1:
        yield from map(run, items)
        return
    pending: deque[Future[T]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(run, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
