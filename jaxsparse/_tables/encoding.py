"""Encodes raw ids as pairs of 32-bit words.

Saved id maps hold these words, so the encoding must not change between releases.
"""

import hashlib

import numpy as np

from .._compat import is_traced

_SIGN, _SPAN = 2**63, 2**64


def encode_ids(ids: object) -> np.ndarray:
    """Turns raw ids into keys for an `IdMap`, which keep all 64 bits under jit even without x64.

    Call it on the host, before any JAX function has truncated the ids to 32 bits.

    Args:
        ids: An array or nested lists of integers, strings or bytes. An integer is taken as its 64
            bits, so -1 and 2^64 - 1 are the same id. A string is taken as the 8-byte BLAKE2b digest
            of its UTF-8, which is the same in every process and release.

    Returns:
        The keys, as `uint32[..., 2]` with the low word first. `keys.view(np.int64)[..., 0]` turns
        them back into signed integers.

    >>> jaxsparse.encode_ids([5, 2**32 + 5]).tolist()
    [[5, 0], [5, 1]]
    >>> jaxsparse.encode_ids([["to be", "or not"]]).shape
    (1, 2, 2)
    """
    if not isinstance(ids, list | tuple) and is_traced(ids):
        raise TypeError(
            "encode_ids was called under jit, which has already cut the ids to 32 bits. Call it "
            "before the step, and pass the step its result."
        )
    # Without `dtype=object`, NumPy converts some lists of integers to floats, and lists that mix
    # integers and strings to strings.
    array = np.asarray(ids, dtype=None if hasattr(ids, "dtype") else object)
    if array.dtype.kind not in "iu":
        array = _as_64_bits(array)
    words = np.array(array, "<u8", order="C", ndmin=1).view("<u4")
    return words.reshape(*array.shape, 2).astype(np.uint32, copy=False)


def _as_64_bits(ids: np.ndarray) -> np.ndarray:
    """Converts ids to uint64, refusing a negative and a positive id that would collide."""
    numbers = list(map(_as_integer, ids.flat))
    if twins := {x + _SPAN for x in numbers if x < 0}.intersection(numbers):
        raise ValueError(
            f"The ids {min(twins) - _SPAN} and {min(twins)} have the same 64 bits. Make all ids "
            "signed or all unsigned, or pass them as strings."
        )
    return np.array([x % _SPAN for x in numbers], np.uint64).reshape(ids.shape)


def _as_integer(raw: object) -> int:
    """Returns one id as an integer that fits in 64 bits, hashing it if it is a string or bytes."""
    if isinstance(raw, str):
        raw = raw.encode("utf-8", "surrogatepass")
    if isinstance(raw, bytes):
        return int.from_bytes(hashlib.blake2b(raw, digest_size=8).digest(), "little")
    if isinstance(raw, bool) or not isinstance(raw, int | np.integer):
        raise TypeError(f"Ids must be integers or strings, but one is {raw!r:.60}. {_advice(raw)}")
    if not -_SIGN <= int(raw) < _SPAN:
        raise ValueError(f"The id {raw} does not fit in 64 bits. Pass all such ids as strings.")
    return int(raw)


def _advice(raw: object) -> str:
    """Returns the fix to suggest for an id of an unsupported type."""
    if raw is None or (isinstance(raw, float | np.floating) and np.isnan(raw)):
        return "Put any id in place of a missing one, and mask it with assign(keys, where=...)."
    if isinstance(raw, float | np.floating):
        return "A float may already have lost digits, so read the ids as integers from the start."
    if isinstance(raw, list | tuple) or np.ndim(raw) > 0:  # type: ignore[arg-type]
        return "If the lists differ in length, pad them, and mask with assign(keys, where=...)."
    return "Convert it with int() or str()."
