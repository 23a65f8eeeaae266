"""Carries an optax optimizer's state over to its counterpart here."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_opt._accumulate import AccumulationState
from jax_opt._adam import SRAdamState
from jax_opt._core import moments
from jax_opt._core.conversion import in_form_of, without_feedback
from jax_opt._core.feedback import ErrorFeedbackState, places_of, states_in
from jax_opt._core.leaves import Leaves, flatten_state, owners
from jax_opt._core.pending import is_optimizer_state, widen
from jax_opt._lion import SRLionState
from jax_opt._muon.optimizer import SRMuonState
from jax_opt._sgd import SRSGDState
from jax_opt._wrapper import StochasticRoundingState
from kernels_pallas.formats.coded import is_coded

_COUNTERPARTS: dict[type, Any] = {
    SRAdamState: optax.ScaleByAdamState,
    SRLionState: optax.ScaleByLionState,
    SRSGDState: optax.TraceState,
    SRMuonState: (optax.contrib.MuonState, optax.ScaleByAdamState),
}
_CURE = (
    "Restore the checkpoint with the old optimizer's own state as the target, and give tx the "
    "same links and masks. Where halfstep has no counterpart, use with_stochastic_rounding."
)


def _misfit(path: str, fault: str) -> ValueError:
    return ValueError(f"{path} {fault}. {_CURE}")


def _fields(node: Any) -> tuple[str, ...]:
    return getattr(node, "_fields", ())


def _is_injected(node: Any) -> bool:
    return isinstance(node, optax.InjectStatefulHyperparamsState)


def _has_moments(node: Any) -> bool:
    """Whether it is the state of one of halfstep's optimizers, and of no wrapper around another."""
    return bool(places_of(node)) or (is_optimizer_state(node) and not hasattr(node, "inner_state"))


def _form_of_state(tx: optax.GradientTransformation, params: Any) -> Any:
    """`tx.init(params)`, with shapes in place of all but the scalars."""

    def scalars() -> Any:
        return jax.tree.map(lambda x: None if np.ndim(x) else x, tx.init(params))

    shapes = jax.eval_shape(lambda: tx.init(params))
    return jax.tree.map(lambda shape, x: shape if x is None else x, shapes, jax.jit(scalars)())


def _parts(state: Any, kept_whole: Any) -> list[Any]:
    """The nodes that hold something, as far down as they must be taken apart."""
    return jax.tree.leaves(
        state, is_leaf=lambda x: isinstance(x, kept_whole) or _fields(x) == ("count",)
    )


def _first_count(state: Any) -> Any:
    nodes = jax.tree.leaves(state, is_leaf=lambda x: "count" in _fields(x))
    return next((node.count for node in nodes if _fields(node)), None)


def _with_none_for_the_other_branch(wanted: Any, theirs: Any) -> Any:
    return jax.tree.map(
        lambda x, y: None if x is None and not jax.tree.leaves(y) else y,
        wanted,
        theirs,
        is_leaf=lambda x: x is None or is_coded(x),
    )


def _from_counterpart(path: str, wanted: Any, theirs: Any) -> Any:
    """`theirs` in the form of `wanted`, but for the dtypes."""
    counterpart = _COUNTERPARTS.get(type(wanted), ())
    # Schedules keep only a count, which is the optimizer's own here.
    held = [x for x in _parts(theirs, counterpart) if _fields(x) != ("count",)]
    needed = 2 if isinstance(wanted, SRMuonState) else bool(jax.tree.leaves(wanted[2:]))
    if [isinstance(x, counterpart) for x in held] != [True] * needed:
        raise _misfit(path, f"is not the state of optax's counterpart of {type(wanted).__name__}")
    count = _first_count(theirs)
    # Plain momentum has no count. All that matters then is that the first step is past.
    counts = jnp.int32(bool(needed) if count is None else count), jnp.int32(0)
    if isinstance(wanted, SRMuonState):
        adam, muon = sorted(held, key=lambda x: isinstance(x, optax.contrib.MuonState))
        buffers = muon.mu, adam.mu, jax.tree.map(lambda x: jnp.sqrt(widen(x)), adam.nu)
        return SRMuonState(*counts, *map(_with_none_for_the_other_branch, wanted[2:], buffers))
    if isinstance(wanted, SRAdamState):
        roots = jax.tree.map(lambda x: jnp.sqrt(widen(x)), held[0].nu)
        return SRAdamState(*counts, held[0].mu, roots, None if wanted[-1] is None else roots)
    if isinstance(wanted, SRLionState):
        return SRLionState(*counts, held[0].mu)
    return SRSGDState(*counts, held[0].trace if needed else wanted.momentum)


def _from_multi_steps(path: str, theirs: Any) -> AccumulationState:
    if not isinstance(theirs, optax.MultiStepsState):
        raise _misfit(path, "is not the state of optax.MultiSteps")
    count, mini_step = map(jnp.asarray, (theirs.gradient_step, theirs.mini_step))
    return AccumulationState(count, mini_step, theirs.acc_grads, theirs.inner_opt_state)


def _one_level(node: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)


def _adopt(path: str, wanted: Any, theirs: Any) -> Any:
    if isinstance(wanted, jax.ShapeDtypeStruct | jax.Array):
        if not jax.tree_util.all_leaves([theirs]) or np.shape(theirs) != wanted.shape:
            found = getattr(theirs, "shape", type(theirs).__name__)
            raise _misfit(path, f"is {found}, where an array of shape {wanted.shape} is needed")
        return jnp.array(theirs, wanted.dtype)
    if not (jax.tree.leaves(wanted) or jax.tree.leaves(theirs)):
        return wanted
    if _has_moments(wanted) and [places_of(wanted)] != list(map(places_of, states_in(theirs))):
        theirs = jax.tree.map(without_feedback, theirs, is_leaf=lambda x: bool(places_of(x)))
        if places_of(wanted):
            inner_state = _adopt(path, wanted.inner_state, theirs)
            return ErrorFeedbackState(inner_state, *optax.tree.zeros_like(wanted[1:]))
    if is_optimizer_state(wanted) and type(theirs) is not type(wanted):
        ours = [x for x in _parts(theirs, type(wanted)) if is_optimizer_state(x)]
        if len(ours) == len(_parts(theirs, type(wanted))) == 1:  # taken out of a chain
            theirs = ours[0]
        elif isinstance(wanted, AccumulationState):
            theirs = _from_multi_steps(path, theirs)
        elif isinstance(wanted, StochasticRoundingState):
            count = jnp.int32(0 if (count := _first_count(theirs)) is None else count)
            theirs = StochasticRoundingState(count, jnp.int32(0), theirs)
        else:
            theirs = _from_counterpart(path, wanted, theirs)
    if is_optimizer_state(wanted) and type(theirs) is type(wanted):
        theirs = in_form_of(wanted, theirs)  # a misfit is refused below
    if _is_injected(wanted) and _is_injected(theirs):
        # Each side has arguments that the other lacks. One that is zero has no effect.
        kept = {k: x for k, x in theirs.hyperparams.items() if k in wanted.hyperparams or x}
        theirs = theirs._replace(hyperparams={**wanted.hyperparams, **kept})
    (children, form), (their_children, their_form) = _one_level(wanted), _one_level(theirs)
    holders = [child for _, child in children if jax.tree.leaves(child)]
    if (
        type(wanted) is tuple
        and len(holders) == 1
        and type(holders[0]) in (*_COUNTERPARTS, ErrorFeedbackState)
    ):
        # The only link that has state takes all of theirs, however that is nested.
        return tuple(_adopt(path, x, theirs) if x is holders[0] else x for x in wanted)
    if form != their_form:
        raise _misfit(path, f"is {their_form}, where tx has {form}")
    return form.unflatten(
        _adopt(path + jax.tree_util.keystr(key), child, their_child)
        for (key, child), (_, their_child) in zip(children, their_children, strict=True)
    )


def adopt_state(tx: optax.GradientTransformation, state: Any, params: Any) -> Any:
    """`tx`'s state, from its optax counterpart's or from its own in another form.

    It may differ in `state_dtype`, `factored`, `error_feedback` or the `dtype` of `accumulate`.
    The moments and the count of steps carry over, so a schedule goes on where it was. It works
    through `chain`, `partition`, `masked` and `inject_hyperparams`. `state` is left as it is.

    Args:
      tx: holds `sr_adam`, `sr_adamw`, `sr_sgd`, `sr_lion` or `sr_muon` where the old optimizer held
        optax's own, or is `with_stochastic_rounding` of the old one.
      state: the old state, with its own node types and not as plain dicts.
      params: the weights that `tx` will train, already cast. Moments are placed as these are.

    Example:
      >>> import jax.numpy as jnp, jax_opt, optax
      >>> params = {"w": jnp.ones(8)}
      >>> _, state = optax.adamw(1e-3).update(params, optax.adamw(1e-3).init(params), params)
      >>> params = optax.tree.cast(params, jnp.bfloat16)
      >>> jax_opt.adopt_state(jax_opt.sr_adamw(1e-3), state, params).count
      Array(1, dtype=int32)
    """
    # Python floats that had no state, as in a filtered Equinox model, get none.
    leaves = Leaves(params)
    had_state = set(owners(leaves.paths, state).values())
    is_setting = [type(leaves.nodes[i]) is float for i in leaves.positions]
    kept = (
        None if is_setting[row] and row not in had_state else x
        for row, x in enumerate(leaves.arrays)
    )
    leaves = Leaves(params := leaves.unflatten(kept, frozen=params))
    adopted = _adopt("state", _form_of_state(tx, params), state)
    flat, treedef = flatten_state(adopted)
    for i, row in leaves.mirrors(adopted).items():
        if is_coded(flat[i]):
            moments.check_groups_are_whole(leaves.name(row), leaves.arrays[row])
        if (sharding := getattr(leaves.arrays[row], "sharding", None)) is not None:
            flat[i] = jax.device_put(flat[i], moments.sharding_of(flat[i], sharding))
    return jax.tree.unflatten(treedef, flat)
