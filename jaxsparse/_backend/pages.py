"""Moves large arrays onto huge pages, where reading scattered rows causes fewer TLB misses."""

import collections
import ctypes
import functools
import pathlib
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from .._types import Tree

_HUGE_PAGE = 2 << 20
_SMALLEST = 4 * _HUGE_PAGE  # Smaller arrays fit in the TLB, so huge pages gain nothing.
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25
_SETTING = pathlib.Path("/sys/kernel/mm/transparent_hugepage/enabled")


def prefer_huge_pages(address: int, size: int) -> None:
    """Asks the system to back a range of memory with huge pages, without changing its content.

    Linux 6.1 and later comply if they have huge pages to spare. Other systems ignore the request.

    Args:
        address: The start of the range.
        size: The length of the range, in bytes.
    """
    if size >= _SMALLEST and (advise := _madvise()):
        skipped = -address % _HUGE_PAGE
        advise(address + skipped, (size - skipped) // _HUGE_PAGE * _HUGE_PAGE)


def share_huge_pages(spans: Sequence[tuple[int, int]]) -> None:
    """Asks for huge pages under several arrays, of which each may be smaller than one such page.

    An allocator places arrays that are made in turn side by side, so many small tables can share
    pages. A page is requested only if the arrays fill at least half of it, which bounds the memory
    that the request can make resident.

    Args:
        spans: The address and the size in bytes of each array.
    """
    advise = _madvise()
    if advise is None or sum(size for _, size in spans) < _SMALLEST:
        return
    filled = collections.Counter[int]()
    for address, size in spans:
        for page in range(address - address % _HUGE_PAGE, address + size, _HUGE_PAGE):
            filled[page] += min(page + _HUGE_PAGE, address + size) - max(page, address)
    for page, size in filled.items():
        if 2 * size >= _HUGE_PAGE:
            advise(page, _HUGE_PAGE)


def on_huge_pages(x: jax.Array) -> jax.Array:
    """Moves `x` onto huge pages, unless it is traced or not in the CPU's memory, and returns it."""
    if _is_in_main_memory(x) and x.nbytes >= _SMALLEST:
        for span in _spans(x):
            prefer_huge_pages(*span)
    return x


def move_to_huge_pages(params: Tree) -> None:
    """Moves a tree's arrays onto huge pages, except those that are traced or not in the CPU's memory."""
    arrays = list(filter(_is_in_main_memory, jax.tree.leaves(params)))
    if sum(x.nbytes for x in arrays) >= _SMALLEST:
        share_huge_pages([span for x in arrays for span in _spans(x)])


def _is_in_main_memory(x: object) -> bool:
    return (
        isinstance(x, jax.Array)
        and not isinstance(x, jax.core.Tracer)
        and jnp.issubdtype(x.dtype, jnp.number)
        and not x.is_deleted()
        and all(shard.device.platform == "cpu" for shard in x.addressable_shards)
    )


def _spans(x: jax.Array) -> list[tuple[int, int]]:
    parts = [shard.data.block_until_ready() for shard in x.addressable_shards]
    return [(part.unsafe_buffer_pointer(), part.nbytes) for part in parts]


@functools.cache
def _madvise() -> Callable[[int, int], None] | None:
    """Returns a function that requests huge pages, if Linux is set to give them only on request."""
    try:
        if "[madvise]" not in _SETTING.read_text():
            return None
    except OSError:
        return None
    madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )

    def request(address: int, size: int) -> None:
        madvise(address, size, _MADV_COLLAPSE)
        # After a fork, the first write to a huge page splits it. This lets the system join it again
        # in the background. Joining it here would double the memory while the child holds the old page.
        madvise(address, size, _MADV_HUGEPAGE)

    return request
