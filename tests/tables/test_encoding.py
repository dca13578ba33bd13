import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsparse import encode_ids


def numbers(keys):
    assert keys.dtype == np.uint32
    return [low + (high << 32) for low, high in keys.reshape(-1, 2).tolist()]


@pytest.mark.parametrize("dtype", ["i1", "u1", ">i2", "i4", "u4", "i8", ">u8", object])
def test_an_integer_has_one_key_whatever_its_type(dtype):
    info = np.iinfo("i8" if dtype is object else dtype)
    ids = [info.min, 0, 5, info.max]
    assert numbers(encode_ids(np.array(ids, dtype))) == [x % 2**64 for x in ids]


def test_lists_lose_no_digit_and_may_mix_kinds():
    assert numbers(encode_ids([-2, 2**63 + 1, np.int8(3)])) == [2**64 - 2, 2**63 + 1, 3]
    assert numbers(encode_ids([7, "7"])) == [7, *numbers(encode_ids("7"))]


def test_a_string_has_one_key_however_it_is_held():
    words = ["", "né", "日本語"]
    expected = numbers(encode_ids([word.encode() for word in words]))
    assert len(set(expected)) == 3
    assert expected[0] == int.from_bytes(bytes.fromhex("e4a6a0577479b2b4"), "little")  # b2sum -l 64
    for dtype in None, object, np.dtypes.StringDType():
        assert numbers(encode_ids(np.array(words, dtype))) == expected
    assert numbers(encode_ids("\udc80")) != numbers(encode_ids("\udc81"))


@pytest.mark.parametrize(
    "ids",
    [3, "a", [], [[], []], np.zeros((0, 4)), np.arange(6).reshape(2, 3).T, jnp.arange(3), range(2)],
)
def test_keys_have_the_shape_of_the_ids(ids):
    assert encode_ids(ids).shape == (*np.shape(ids), 2)
    if np.asarray(ids).dtype.kind == "i":
        assert numbers(encode_ids(ids)) == np.ravel(ids).tolist()


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        ([1, 2.0], TypeError, "lost digits"),
        (np.ones(2, np.float32), TypeError, "lost digits"),
        (["a", None], TypeError, "one is None.*where="),
        (np.array([np.nan]), TypeError, "missing"),
        ([True], TypeError, "one is True"),
        ([2**64], ValueError, "does not fit in 64 bits"),
        ([-(2**63) - 1], ValueError, "does not fit in 64 bits"),
        ([-1, 2**64 - 1], ValueError, "same 64 bits"),
        ([["a"], ["b", "c"]], TypeError, "pad them"),
    ],
)
def test_what_is_no_id_is_refused(ids, error, message):
    with pytest.raises(error, match=message):
        encode_ids(ids)


def test_traced_ids_are_refused():
    with pytest.raises(TypeError, match="under jit"):
        jax.jit(encode_ids)(np.array([2**32 + 5]))
