"""One layer's direction: Newton-Schulz iterations on its momentum."""

import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_opt._core import guard
from jax_opt._matrix import products
from jax_opt._matrix.layers import Layering, is_axes
from jax_opt._matrix.method import Block, Context, Layer, Method, norm
from kernels_pallas.formats.buffer import Buffer
from kernels_pallas.rules.powers import one_minus_power

PRECONDITIONINGS = ("frobenius", "spectral", "aol", "schatten")

Coefficients = tuple[tuple[float, float, float], ...]


def coefficients_for(names: tuple[str, str], given: Any, steps: Any) -> Coefficients:
    """A triple for each iteration. As in optax, a list of them sets their number itself."""
    if (
        isinstance(steps, bool)
        or not isinstance(steps, numbers.Integral)
        or not 0 <= int(steps) < 100
    ):
        raise ValueError(
            f"{names[1]} must be a plain whole number below 100, got {steps!r}. With "
            f"optax.inject_hyperparams, pass static_args=({names[1]!r},)."
        )
    try:
        table = np.array(given, float)
    except (TypeError, ValueError):
        table = np.zeros(())
    if table.shape[-1:] != (3,) or table.ndim > 2 or (table.ndim == 2 and len(table) > int(steps)):
        raise ValueError(
            f"{names[0]} must be 3 numbers, or at most {steps} such triples; got {given!r}"
        )
    return tuple(map(tuple, np.tile(table, (int(steps) if table.ndim == 1 else 1, 1)).tolist()))


@dataclasses.dataclass(frozen=True)
class Matrices:
    """A leaf as matrices, and what their directions are multiplied by."""

    layering: Layering
    scale: float
    dtype: np.dtype
    output_axis: int = 0  # of a layer
    parts: tuple[
        "Matrices", ...
    ] = ()  # if a layer is several matrices, side by side along that axis

    @property
    def kind(self) -> Any:
        return (
            self.layering.axes,
            self.scale,
            self.dtype,
            self.parts and (self.output_axis, self.parts),
        )

    def buffers(self) -> tuple[Buffer, ...]:
        return ()


def plan_matrices(
    shape: tuple[int, ...],
    dtype: np.dtype,
    inputs: tuple[int, ...],
    outputs: tuple[int, ...],
    fixes_rms: bool,
    split: tuple[int, ...] = (),
    by_expert: bool = False,
) -> Matrices:
    """Axes that are neither inputs nor outputs count layers. `split` has the outputs of each
    part."""
    fan_in, fan_out = (math.prod(shape[axis] for axis in axes) for axes in (inputs, outputs))
    if 0 in shape:
        return Matrices(Layering(shape, ()), 1.0, dtype)
    scale = math.sqrt(max(fan_in, fan_out) if fixes_rms else max(1, fan_out / fan_in))
    # Transposing a matrix only transposes its direction, so the order that moves less is taken.
    first, second = (
        sorted((inputs, outputs)) if len(shape) == 2 or fan_in != fan_out else (inputs, outputs)
    )
    used = sorted(first + second)
    layer_axes = tuple(axis for axis in range(len(shape)) if axis not in used)
    axes = tuple(math.prod(shape[axis] for axis in each) for each in (first, second))
    layering = Layering(shape, axes, layer_axes, tuple(map(used.index, first + second)), by_expert)
    parts = tuple(plan_matrices((n, fan_in), dtype, (1,), (0,), fixes_rms) for n in split)
    return Matrices(layering, scale, dtype, int(second == outputs), parts)


def split_sizes(name: str, outputs: int, split: Any) -> tuple[int, ...]:
    """The outputs of each part, by the argument `split`. Empty if there is only one."""
    if split is None:
        return ()
    is_count = type(split) is int and split > 0
    sizes = (outputs // split,) * split if is_count else split
    if not (is_axes(sizes) and sum(sizes) == outputs and min(sizes, default=0) > 0):
        raise ValueError(
            f"split is {split!r} for {name}, which has {outputs} outputs; give a number of parts "
            f"that divides {outputs}, or sizes that add up to it, in a group for such parameters"
        )
    return sizes if len(sizes) > 1 else ()


def _first_scale(preconditioning: str, gram: jax.Array, eps: jax.Array) -> jax.Array:
    """A factor for each row that brings the largest singular value nearer to 1, from below."""
    if preconditioning == "aol":
        bound = jnp.abs(gram).sum(axis=1, keepdims=True)
    else:
        bound = norm(gram) if preconditioning == "schatten" else jnp.linalg.eigvalsh(gram)[-1]
    return lax.rsqrt(jnp.maximum(bound, eps))


@dataclasses.dataclass(frozen=True)
class Muon(Method):
    """The method reads the hyperparameters "momentum", "eps" and "scale"."""

    coefficients: Coefficients
    nesterov: bool
    corrects_bias: bool  # as optax does, and torch does not
    preconditioning: str = "frobenius"
    adaptive: bool = False

    name = "Muon"
    leaves_some_to_adamw = True

    @property
    def reads_gradient(self) -> bool:
        return self.nesterov

    def _shares(self, context: Context, dtype: np.dtype) -> tuple[Any, Any]:
        """The weights of the momentum and of the gradient in the matrix that is orthogonalised."""
        beta, steps = (
            guard.opaque(context.hyper["momentum"], dtype),
            context.count.astype(dtype) + 1,
        )
        now, following = (
            one_minus_power(beta, t, jnp.multiply) if self.corrects_bias else 1
            for t in (steps, steps + 1)
        )
        of_gradient = (1 - beta) / now * jnp.asarray(context.grad_factor, dtype)
        return (beta / following, of_gradient) if self.nesterov else (1 / now, 0)

    def _iterate(
        self,
        x: jax.Array,
        gram_of: Callable[[jax.Array], jax.Array],
        times: products.Product,
        eps: jax.Array,
    ) -> jax.Array:
        identity = jnp.eye(len(x), dtype=x.dtype)

        def turn(x: jax.Array, coefficients: jax.Array) -> tuple[jax.Array, None]:
            (a, b, c), gram = coefficients, gram_of(x)
            # Adding a·I to the small square spares a pass over X for a·X.
            return times(a * identity + b * gram + c * times(gram, gram), x), None

        if self.preconditioning != "frobenius":
            x = x * _first_scale(self.preconditioning, gram_of(x), eps)
        return lax.scan(turn, x, jnp.array(self.coefficients, x.dtype).reshape(-1, 3))[0]

    def takes_blocks(self, plan: Matrices) -> bool:
        return not plan.parts

    def direction(
        self, context: Context, plan: Matrices, layer: Layer, own: Any, key: jax.Array
    ) -> tuple[Any, Callable[[Block], jax.Array]]:
        if not plan.parts:
            return own, self._of_matrix(context, plan, layer)
        return own, functools.partial(self._of_parts, context, plan, layer.is_narrow)

    def _of_parts(
        self, context: Context, plan: Matrices, is_narrow: bool, whole: Block
    ) -> jax.Array:
        """Neighbouring parts of one size are worked on together."""

        def of_part(part: Matrices, momentum: Any, grad: Any) -> jax.Array:
            block = Block(momentum, grad)
            return self._of_matrix(context, part, Layer(lambda _: block, is_narrow))(block)

        arrays = jax.tree.map(lambda x: x.swapaxes(0, plan.output_axis), whole[:2])
        found, start = [], 0
        for part, alike in itertools.groupby(plan.parts):
            height, width = part.layering.shape
            rows = slice(start, start := start + height * len(list(alike)))
            stacked = [x if x is None else x[rows].reshape(-1, height, width) for x in arrays]
            found.append(jax.vmap(functools.partial(of_part, part))(*stacked).reshape(-1, width))
        return jnp.concatenate(found).swapaxes(0, plan.output_axis)

    def _of_matrix(
        self, context: Context, plan: Matrices, layer: Layer
    ) -> Callable[[Block], jax.Array]:
        is_tall, shares = (
            plan.layering.axes[0] > plan.layering.axes[1],
            self._shares(context, plan.dtype),
        )
        eps, scale = guard.opaque((context.hyper["eps"], context.hyper["scale"]), plan.dtype)

        def as_wide(block: Block) -> jax.Array:
            """The matrix to orthogonalise, transposed if it has more rows than columns."""
            x = shares[0] * block.momentum
            x = x + shares[1] * block.grad.astype(x.dtype) if self.nesterov else x
            return x.T if is_tall else x

        # No eps is added to this, so the direction does not depend on the gradients' scale.
        size = layer.total(lambda block: norm(as_wide(block)), jnp.hypot)
        size = jnp.maximum(size, jnp.finfo(plan.dtype).tiny)
        times = products.for_momentum(layer.is_narrow)
        if layer.blocks == 1:
            x = as_wide(layer.read(0)) / size
            result = self._iterate(x, lambda y: times(y, y.T), times, eps)
            overlap = jnp.sum(x * result)

            def orthogonal(block: Block) -> jax.Array:
                return result
        else:
            # Every iterate is a square matrix times the first, so only that square is iterated.
            # It grows several hundredfold, and the errors of its Gram matrix with it.
            def first_gram(block: Block) -> jax.Array:
                return products.in_float32(x := as_wide(block) / size, x.T)

            def gram_of_square(q: jax.Array) -> jax.Array:
                return products.in_float32(products.in_float32(q, gram), q.T)

            gram = layer.total(first_gram, jnp.add)
            square = self._iterate(
                jnp.eye(len(gram), dtype=plan.dtype), gram_of_square, products.in_float32, eps
            )
            overlap = jnp.sum(square * gram)

            def orthogonal(block: Block) -> jax.Array:
                return products.in_float32(square, as_wide(block) / size)

        factor = scale * plan.scale * (overlap * size if self.adaptive else 1)
        return lambda block: factor * (orthogonal(block).T if is_tall else orthogonal(block))
