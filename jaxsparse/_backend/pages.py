"""Moves large arrays onto huge pages, where reading scattered rows causes fewer TLB misses."""

import collections
import ctypes
import functools
import pathlib
from collections.abc import Callable, Sequence

import jax

_HUGE_PAGE = 2 << 20
_SMALLEST = 4 * _HUGE_PAGE  # Smaller arrays fit in the TLB, so huge pages gain nothing.
_MADV_COLLAPSE = 25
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
        advise(address + skipped, (size - skipped) // _HUGE_PAGE * _HUGE_PAGE, _MADV_COLLAPSE)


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
            advise(page, _HUGE_PAGE, _MADV_COLLAPSE)


def on_huge_pages(x: jax.Array) -> jax.Array:
    """Moves `x` onto huge pages, unless it is traced or not in the CPU's memory, and returns it."""
    if not isinstance(x, jax.core.Tracer) and x.nbytes >= _SMALLEST:
        for shard in x.addressable_shards:
            if shard.device.platform == "cpu":
                part = shard.data.block_until_ready()
                prefer_huge_pages(part.unsafe_buffer_pointer(), part.nbytes)
    return x


@functools.cache
def _madvise() -> Callable[[int, int, int], int] | None:
    """Returns libc's `madvise` if Linux is set to give huge pages only on request, or else None."""
    try:
        if "[madvise]" not in _SETTING.read_text():
            return None
    except OSError:
        return None
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )
