"""Moving new state onto huge pages, where a scattered row costs a shorter page walk."""

import ctypes
import functools
import pathlib
from collections.abc import Callable

import jax

_HUGE_PAGE = 2 << 20
_SMALLEST = 4 * _HUGE_PAGE  # The processor remembers where the pages of less than this are.
_MADV_COLLAPSE = 25
_SETTING = pathlib.Path("/sys/kernel/mm/transparent_hugepage/enabled")


def prefer_huge_pages(address: int, size: int) -> None:
    """Changes no content. Linux 6.1 and later do it if they have such pages to spare."""
    if size >= _SMALLEST and (advise := _madvise()):
        skipped = -address % _HUGE_PAGE
        advise(address + skipped, (size - skipped) // _HUGE_PAGE * _HUGE_PAGE, _MADV_COLLAPSE)


def on_huge_pages(x: jax.Array) -> jax.Array:
    """`x` itself. One that is being traced, or is not in the CPU's memory, is left as it is."""
    if not isinstance(x, jax.core.Tracer) and x.nbytes >= _SMALLEST:
        for shard in x.addressable_shards:
            if shard.device.platform == "cpu":
                part = shard.data.block_until_ready()
                prefer_huge_pages(part.unsafe_buffer_pointer(), part.nbytes)
    return x


@functools.cache
def _madvise() -> Callable[[int, int, int], int] | None:
    """None unless the system leaves the choice to programs, which is Linux's `madvise` setting."""
    try:
        if "[madvise]" not in _SETTING.read_text():
            return None
    except OSError:
        return None
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )
