"""The check of a GPU kernel at its first use: a sample to run, and what must come of it.

The expected values come from NumPy, so they rest on no compiler. Each framework has only to run the
kernel on the sample.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from kernels_pallas.elementwise import printer
from kernels_pallas.elementwise.body import Body, Step
from kernels_pallas.elementwise.evaluator import evaluate
from kernels_pallas.elementwise.indexing import WORD, Gaps, factor_places
from kernels_pallas.elementwise.operands import Operands, Results, Stored, dtypes_of, values_of
from kernels_pallas.formats.coded import GROUP, Format

LENGTH = 2**14 + 2**10 + 333
"""Enough for several programs of any kernel, each of several blocks, and then a ragged end."""

_FACTORS = 2**18

SEED, RATE, GRAD_FACTOR = (1, 2), 0.125, 0.25

# A GPU's root and division are up to 2 ulp off, which turns a few roundings the other way.
_MOST_DIFFERING_GROUPS = 16
_FLOAT32_SLACK = 1e-5
# One such turn moves a coded root by up to a sixteenth, and with it a mean and its group's scale.
_CODED_SLACK = 0.16


class Sample(NamedTuple):
    """Two flat leaves of one size. Their positions in the optimizer are 0 and 1."""

    body: Body
    leaves: list[Operands]
    origins: tuple[int, int]  # the index of each leaf's first element
    gaps: Gaps
    huge: bool
    counts: tuple[int, int] = (0, 7)  # the steps that each has taken

    @property
    def matrix(self) -> tuple[int, ...]:
        """The count, height and width of the matrices, if the rule reads factors. A row may begin
        anywhere in a block, but not inside a group of codes."""
        height, width = (70_001, 70_003) if self.huge else (101, 150)
        width += -width % GROUP * bool(self.leaves[0].scales)
        return (_FACTORS // width, height, width) if self.leaves[0].factors else ()

    @property
    def hyperparameters(self) -> list[float]:
        """The sample's hyperparameters. No two are equal, so that a kernel which mixes them up
        fails."""
        assert isinstance(self.body, Step)
        return [RATE, *(0.9**i for i in range(1, len(self.body.hyperparameters)))]

    def shared_inputs(self, leaf: int) -> list[np.ndarray]:
        """The body's scalars, and then the two words of the leaf's key."""
        if not isinstance(self.body, Step):
            return evaluate(printer.trace_key(), *SEED)
        inputs = *self.hyperparameters, GRAD_FACTOR, *SEED, self.counts[leaf], 0, leaf
        return evaluate(printer.trace_preparation(self.body), *inputs)


def _encoded(format: Format, values: Sequence[np.ndarray]) -> list[np.ndarray]:
    return evaluate(printer.trace_conversions(format)[1], *(x.reshape(-1, GROUP) for x in values))


def _slots(format: Format | None, values: Sequence[np.ndarray]) -> tuple[Any, ...]:
    if not format:
        return tuple(values)
    arrays = _encoded(format, values)
    return tuple(map(Stored, arrays[: len(values)], arrays[len(values) :]))


def _leaf(body: Body, dtypes: Operands, random: np.random.Generator) -> Operands:
    size = LENGTH - LENGTH % GROUP if dtypes.scales else LENGTH
    # Groups differ in magnitude, and so in their scales.
    magnitudes = np.repeat(2 ** random.uniform(-4, 1, size // GROUP + 1), GROUP)[:size]
    source, weight, *moments = random.normal(size=(2 + len(dtypes.moments), size)) * magnitudes
    if not isinstance(body, Step):
        return Operands(source.astype(dtypes.source))
    kept = [abs(x) if of.is_root else x for x, of in zip(moments, body.rule.buffers, strict=True)]
    (source,), (weight,) = (
        _slots(body.source_format, [source]),
        _slots(body.weight_format, [weight]),
    )
    # There are more factors than any index reaches.
    factors = tuple(random.uniform(0.5, 2, _FACTORS) for _ in dtypes.factors)
    arrays = Operands(source, weight, _slots(body.format, kept), factors).flat
    return dtypes.like(
        x.ravel().astype(dtype) for x, dtype in zip(arrays, dtypes.flat, strict=True)
    )


def sample(body: Body, dtypes: Operands, huge: bool = False, gap_count: int = 0) -> Sample:
    random = np.random.default_rng(0)
    leaves = [_leaf(body, dtypes, random) for _ in range(2)]
    # A huge array's second leaf passes 2³², and a rounding always starts at 0.
    origin = (WORD - 99 * GROUP if huge else 99 * GROUP) if isinstance(body, Step) else 0
    gaps = tuple((GROUP * 3**level, GROUP * 7**level) for level in range(gap_count, 0, -1))
    return Sample(body, leaves, (0, origin), gaps, huge)


def coded_gradient(format: Format, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Codes and scales for the kernels that sum squares, and the values that they stand for."""
    random, groups = np.random.default_rng(0), size // GROUP
    values = random.normal(size=(groups, GROUP)) * random.uniform(1, 2, (groups, 1))
    codes, scales = _encoded(format, [values])
    (decoded,) = evaluate(printer.trace_conversions(format)[0], codes, scales)
    return codes.ravel(), scales.ravel(), decoded.ravel().astype(float)


def _expected(sample: Sample, number: int) -> Results:
    leaf = sample.leaves[number]
    positions = np.arange(leaf.source.size)
    index = sample.origins[number] + positions + sum(positions // x * gap for x, gap in sample.gaps)
    words = [index % WORD, index // WORD][: 1 + sample.huge]
    if leaf.factors:
        places = factor_places(index, *sample.matrix[1:])
        leaf = leaf._replace(factors=tuple(map(operator.getitem, leaf.factors, places)))
    rows = leaf.source.size // GROUP if leaf.scales else 1
    arrays = (x.reshape(rows, -1) for x in (*words, *leaf.flat))
    element = printer.trace_element(sample.body, dtypes_of(leaf), sample.huge)
    return leaf.kept.like(map(np.ravel, evaluate(element, *sample.shared_inputs(number), *arrays)))


def _compare(name: str, got: Any, wanted: np.ndarray, reach: Any, span: int = 1) -> None:
    """Few values may differ at all, and none by more than `reach`."""
    distance = np.abs(np.asarray(got).astype(float).ravel() - wanted.astype(float))
    distance -= _FLOAT32_SLACK * (1 + np.abs(wanted.astype(float)))
    (differing,) = np.nonzero(~(distance <= 0))
    groups = len(np.unique(differing * span // GROUP))
    if groups > _MOST_DIFFERING_GROUPS or not np.all(distance <= reach):
        raise ArithmeticError(f"{len(differing)} of {wanted.size} {name} differ from the CPU's")


def _two_ulp(wanted: np.ndarray, old: np.ndarray) -> np.ndarray:
    # An update is the difference of two weights, and moves in their steps.
    largest = np.abs(wanted.astype(float)) + np.abs(old.astype(float))
    return 2 * float(jnp.finfo(wanted.dtype).eps) * largest


def check(sample: Sample, results: Sequence[Results]) -> None:
    """Raises unless `results` are what a right kernel makes of the sample."""
    for number, (leaf, got) in enumerate(zip(sample.leaves, results, strict=True)):
        wanted = _expected(sample, number)
        for new, right in zip(got.scales, wanted.scales, strict=True):
            _compare("scales", new, right, _CODED_SLACK * right.astype(float), GROUP)
        slots = zip(*((x.value, *x.moments) for x in (got, wanted, leaf.kept)), strict=True)
        for slot, (new, right, old) in enumerate(slots):
            reach = _CODED_SLACK * 127 if type(old) is Stored else _two_ulp(right, old)
            _compare("moments" if slot else "values", values_of(new), values_of(right), reach)
