"""The check of a GPU kernel at its first use: a sample to run, and how near it must come.

Each framework runs the kernel on the sample, and then the back end that would take its place.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.operands import Operands, Results, Stored, values_of
from kernels_pallas.formats.coded import GROUP

LENGTH = 2**14 + 2**10 + 333
"""Enough for several programs of any kernel, each of several blocks, and then a ragged end."""

FACTORS = 2**18  # more than any index of the sample reaches

# A GPU's root and division are up to 2 ulp off, which turns a few roundings the other way.
_MOST_DIFFERING_GROUPS = 16
_MOST_DIFFERING_BYTES = 0.1  # as a share; they are 256 times finer than the weights
_FLOAT32_SLACK = 1e-5
# One such turn moves a coded root by up to a sixteenth, and with it a mean and its group's scale.
_CODED_SLACK = 0.16


def numbers(count: int) -> list[float]:
    """No two are equal, so that a kernel which mixes up its hyperparameters fails."""
    return [0.9**i for i in range(1, count + 1)]


def sample(body: Step, dtypes: Operands, seed: int, length: int = LENGTH) -> Operands:
    """One parameter's flat arrays. Groups differ in magnitude, and so in their scales."""
    random, size = np.random.default_rng(seed), length - length % GROUP * bool(dtypes.scales)
    magnitudes = 2 ** random.uniform(-4, 1, size // GROUP + 1)

    def draw(dtype: np.dtype, span: int) -> np.ndarray:
        if span != 1:  # scales or factors
            return magnitudes[:-1] if span else random.uniform(0.5, 2, FACTORS)
        if dtype.kind in "iu":
            return random.integers(-127 * (dtype.kind == "i"), 128, size)
        return random.normal(size=size) * np.repeat(magnitudes, GROUP)[:size]

    leaf = dtypes.like(map(np.ndarray.astype, map(draw, dtypes.flat, dtypes.spans), dtypes.flat))
    for moment, buffer in zip(leaf.moments, body.rule.buffers, strict=False):
        if buffer.is_root:
            np.abs(values_of(moment), out=values_of(moment))
    return leaf


def _compare(name: str, got: Any, wanted: Any, reach: Any, span: int = 1) -> None:
    """Few values may differ at all, and none by more than `reach`."""
    distance = np.abs(got - wanted) - _FLOAT32_SLACK * (1 + np.abs(wanted))
    (differing,) = np.nonzero(~(distance <= 0))
    groups = len(np.unique(differing * span // GROUP))
    if groups > _MOST_DIFFERING_GROUPS or not np.all(distance <= reach):
        raise ArithmeticError(f"{len(differing)} of {wanted.size} {name} differ from the expected")


def check(body: Step, leaf: Operands, got: Results, wanted: Results) -> None:
    """Raises unless a kernel's results for this sample are near those of another back end."""
    dtypes = wanted.map(lambda x: x.dtype)
    got, wanted, old = (
        x.map(lambda y: np.asarray(y).astype(float)) for x in (got, wanted, leaf.kept)
    )
    for new, right in zip(got.scales, wanted.scales, strict=True):
        _compare("scales", new, right, _CODED_SLACK * right, GROUP)
    slots = zip(*((x.value, *x.moments) for x in (got, wanted, old, dtypes)), strict=True)
    for slot, (new, right, before, dtype) in enumerate(slots):
        reach: Any = _CODED_SLACK * 127
        if slot > len(body.rule.buffers):  # the error's byte
            if np.mean(new != right) > _MOST_DIFFERING_BYTES:
                raise ArithmeticError("the weights' errors differ from the expected")
            continue
        if slot == 1 and body.error_feedback == "momentum":
            reach = np.inf  # a weight that is rounded the other way puts another error there
        elif type(dtype) is not Stored:
            # An update is the difference of two weights, and has their ulp.
            reach = 2 * float(jnp.finfo(dtype).eps) * (np.abs(right) + np.abs(before))
        _compare("moments" if slot else "values", values_of(new), values_of(right), reach)
