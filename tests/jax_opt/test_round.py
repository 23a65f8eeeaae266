import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_opt import stochastic_round
from tests.helpers import assert_same_bits, bits, normal
from tests.reference.rounding import (
    assert_rounded_from,
    every_value,
    finite_values,
    neighbours,
    wide,
)

FORMATS = [jnp.dtype(name) for name in ("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")]
KEY = jax.random.key(0)
formats = pytest.mark.parametrize("dtype", FORMATS, ids=str)


@formats
def test_every_representable_value_stays(backend, dtype):
    values = np.resize(every_value(dtype), 2**16)
    got = np.asarray(stochastic_round(values.astype(np.float32), dtype, KEY, backend=backend))
    is_nan = np.isnan(wide(values))
    np.testing.assert_array_equal(bits(got)[~is_nan], bits(values)[~is_nan])
    assert np.isnan(wide(got)[is_nan]).all()


@formats
def test_every_gap_is_rounded_by_nearness(backend, dtype):
    table = finite_values(dtype)
    low, gap = np.resize(table[:-1], 2**16), np.resize(np.diff(table), 2**16)
    x = (low + gap * np.random.default_rng(0).random(2**16)).astype(np.float32)
    got = np.asarray(stochastic_round(x, dtype, KEY, backend=backend))
    assert_rounded_from(got, wide(x), 0)
    subnormal = np.abs(x) < float(jnp.finfo(dtype).smallest_normal)
    assert_rounded_from(got[subnormal], wide(x[subnormal]), 0)


@formats
def test_the_check_of_bias_rejects_rounding_to_nearest(dtype):
    x = normal(0, 2000)
    with pytest.raises(AssertionError, match="biased"):
        assert_rounded_from(x.astype(dtype), wide(x), 0)


@formats
@pytest.mark.parametrize("fraction", [0.001, 0.25, 0.999])
def test_probability_is_the_fraction_of_the_gap(dtype, fraction):
    info = jnp.finfo(dtype)
    for low, gap in [(1, float(info.eps)), (0, float(info.smallest_subnormal))]:
        x = np.full(2**20, -(low + fraction * gap), np.float32)
        assert_rounded_from(stochastic_round(x, dtype, KEY), wide(x), 0)


@formats
def test_special_values(backend, dtype):
    words = [0x7FFFFFFF, 0x7F800001, 0xFF800001, 0x7F800000, 0xFF800000, 0, 1 << 31, 0x7F7FFFFF]
    x = np.tile(np.array([*words, 0xFF7FFFFF], np.uint32).view(np.float32), (256, 1))
    got = wide(stochastic_round(x, dtype, KEY, backend=backend))
    inf, largest = np.nan if dtype == jnp.float8_e4m3fn else np.inf, finite_values(dtype)[-1]
    expected = [np.nan, np.nan, np.nan, inf, -inf, 0.0, -0.0, largest, -largest]
    np.testing.assert_array_equal(got, np.tile(expected, (256, 1)))
    assert (np.signbit(got[:, 5:7]) == [False, True]).all()


@formats
def test_back_ends_agree_bit_for_bit(backend, dtype):
    x = np.random.default_rng(0).integers(2**32, size=(41, 103), dtype=np.uint32).view(np.float32)
    x[np.isnan(x)] = 0  # XLA rewrites the payloads of NaNs that it only moves
    expected = stochastic_round(x, dtype, KEY, backend="xla")
    assert_same_bits(stochastic_round(x, dtype, KEY, backend=backend), expected)


@formats
def test_float64_in_and_out(x64, dtype):
    tiny = float(jnp.finfo(dtype).smallest_subnormal)
    x = np.tile([1e300, -1e300, 2.3 * tiny, -0.4 * tiny, 1 + 1e-12, np.pi], 2000)
    narrow = stochastic_round(x, dtype, KEY)
    assert_rounded_from(narrow, x, 0)
    assert_same_bits(stochastic_round(x, dtype, KEY, out_dtype="float64"), wide(narrow))


@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [("bfloat16", "float32"), ("float16", "float32"), ("float8_e4m3fn", "bfloat16")],
)
def test_out_dtype_holds_the_same_values(backend, dtype, out_dtype):
    x = normal(0, 2000)
    got = jax.jit(lambda x: stochastic_round(x, dtype, KEY, out_dtype=out_dtype, backend=backend))(
        x
    )
    assert_same_bits(got, np.asarray(stochastic_round(x, dtype, KEY)).astype(jnp.dtype(out_dtype)))


@given(st.floats(width=32, allow_nan=False, allow_infinity=False), st.sampled_from(FORMATS))
def test_neighbours_agree_with_gfloat(x, dtype):
    gfloat = pytest.importorskip("gfloat")
    from gfloat import formats

    infos = ["bfloat16", "binary16", "ocp_e4m3", "ocp_e5m2"]
    info = getattr(formats, f"format_info_{infos[FORMATS.index(dtype)]}")
    modes = gfloat.RoundMode.TowardNegative, gfloat.RoundMode.TowardPositive
    pair = tuple(gfloat.round_float(info, x, mode, sat=True) for mode in modes)
    assert pair == neighbours(x, dtype)
    assert np.isin(wide(stochastic_round(np.full(64, x, np.float32), dtype, KEY)), pair).all()


def coin_flips(key):
    halfway = jnp.full(2**18, 1 + 2**-8, jnp.float32)
    return np.where(wide(stochastic_round(halfway, "bfloat16", key)) > 1, 1.0, -1.0)


def test_noise_is_uncorrelated_at_every_lag_within_and_between_keys():
    spectra = [np.fft.rfft(coin_flips(jax.random.key(seed))) for seed in range(4)]
    for i, first in enumerate(spectra):
        for second in spectra[i:]:
            z_scores = np.fft.irfft(first * second.conj()) / 2**9
            assert np.abs(z_scores[1 if second is first else 0 :]).max() < 6


def test_bits_do_not_depend_on_key_style_or_global_flags():
    x = normal(0, 500)
    expected = stochastic_round(x, "bfloat16", jax.random.key(7))
    assert_same_bits(stochastic_round(x, "bfloat16", jax.random.PRNGKey(7)), expected)
    with jax.enable_x64(True), jax.threefry_partitionable(False):
        assert_same_bits(stochastic_round(x, "bfloat16", jax.random.key(7)), expected)


def test_vmap_and_grad(backend):
    x, keys = normal(0, (2, 1100)), jax.random.split(KEY)

    def rounded(x, key):
        return stochastic_round(x, "bfloat16", key, out_dtype="float32", backend=backend)

    assert_same_bits(jax.vmap(rounded)(x, keys), jnp.stack(list(map(rounded, x, keys))))
    chex.assert_trees_all_equal(
        jax.grad(lambda x: 3 * rounded(x, KEY).sum())(x[0]), jnp.full(1100, 3.0)
    )


@pytest.mark.parametrize("shape", [(), (0, 4), (1,)])
def test_small_shapes(backend, shape):
    got = stochastic_round(jnp.full(shape, 1.5, "float16"), "float8_e5m2", KEY, backend=backend)
    assert_same_bits(got, jnp.full(shape, 1.5, "float8_e5m2"))
