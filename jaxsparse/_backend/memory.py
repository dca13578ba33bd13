"""Makes glibc keep the memory that a step frees, so that the next step finds it already mapped.

XLA allocates a step's temporaries as one block, and frees it when the step ends. glibc gives a block of
over 32 MB a mapping of its own and unmaps it when it is freed, so every step takes a page fault for
each 4 KB. Three settings prevent that: no such mappings, no trimming of the heap, and one arena for
all threads. The last is needed because any other arena is made of 64 MB heaps, and maps a larger
block whatever the settings say.

The heap takes some steps to settle. XLA asks for an aligned block, for which glibc looks for a slightly
larger hole. The scraps that it cuts off can stay in a thread's cache, where they keep the freed block
from merging with its neighbours, and so from being large enough. `mallopt` cannot turn that cache off.
"""

import ctypes
import math
import platform
import warnings

# The parameters of `mallopt`, from <malloc.h>.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_SETTINGS = {_M_ARENA_MAX: 1, _M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}
_LARGEST_MMAP_THRESHOLD = 32 << 20

_kept = False


def keep_memory() -> bool:
    """Tells glibc to keep freed memory, which speeds up CPU steps with over 32 MB of temporaries.

    Otherwise glibc returns such a step's temporaries to the system, and the next step faults them in
    again. `check_step` gives a hint where that happens. Call this function right after your imports,
    before JAX makes its first array and before other threads start. It warns if it is called later.

    The setting lasts, and applies to the whole process: resident memory stays at its peak, and all
    threads share one allocator lock. glibc may fail to reuse the freed memory in the first steps, so
    leave room for about a dozen times the temporaries. Starting Python with
    `GLIBC_TUNABLES=glibc.malloc.tcache_count=0` reduces that growth. With another C library, as on
    macOS, the call does nothing.

    Returns:
        Whether freed memory of any size is kept from here on.

    >>> def main():
    ...     jaxsparse.keep_memory()
    ...     table = jnp.zeros((1_000_000, 128))
    """
    global _kept
    if not _is_glibc():
        return False
    libc = ctypes.CDLL(None)
    if not all(libc.mallopt(parameter, value) for parameter, value in _SETTINGS.items()):
        return False
    _kept = _count_arenas(libc) == 1
    if not _kept:
        warnings.warn(
            "keep_memory was called too late: other threads have already allocated memory, so "
            "temporaries of over 64 MB may still be faulted in at every step. Call it right after "
            "your imports, before JAX makes its first array.",
            stacklevel=2,
        )
    return _kept


def largest_kept_block() -> float:
    """Returns the size in bytes above which freed memory is known to go back to the system."""
    return _LARGEST_MMAP_THRESHOLD if _is_glibc() and not _kept else math.inf


def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def _count_arenas(libc: ctypes.CDLL) -> int:
    """Returns how many arenas glibc has made, which it reveals only in the XML of `malloc_info`."""
    text, size = ctypes.c_char_p(), ctypes.c_size_t()
    libc.open_memstream.restype = ctypes.c_void_p
    stream = ctypes.c_void_p(libc.open_memstream(ctypes.byref(text), ctypes.byref(size)))
    if not stream:
        raise MemoryError("There is no memory in which to list glibc's arenas.")
    libc.malloc_info(0, stream)
    libc.fclose(stream)
    count = ctypes.string_at(text, size.value).count(b"<heap nr=")
    libc.free(text)
    return count
