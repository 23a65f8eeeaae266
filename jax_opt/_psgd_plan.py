"""What PSGD would take for some parameters, before anything is allocated."""

from typing import Any

import optax

from jax_opt._core.leaves import Leaves
from jax_opt._psgd._optimizer import PlanningInit
from jax_opt._state_shardings import temporary_bytes


def psgd_plan(tx: optax.GradientTransformation, params: Any) -> str:
    """Lists the factors that `tx` would give each leaf, their bytes, and a step's temporaries.

    It compiles a donated step for the device at hand to learn those, and allocates nothing.

    Args:
      tx: a PSGD optimizer.
      params: the parameters, or their `jax.ShapeDtypeStruct`s.

    Example:
      >>> import jax.numpy as jnp, jax_opt
      >>> print(jax_opt.psgd_plan(jax_opt.psgd_kron(3e-3), {"w": jnp.ones((1000, 64))}))
      ... # doctest: +ELLIPSIS
      params['w'] (1000, 64): diagonal 1000, dense 64; 20,384 bytes
      total: 20,384 bytes
      temporaries: ... bytes on each device
    """
    if not isinstance(tx.init, PlanningInit):
        raise TypeError(
            "tx must be what psgd_kron, scale_by_psgd_kron or psgd_pro returned, unwrapped"
        )
    leaves = Leaves(params)
    plans = tx.init.make_plans(leaves)
    lines = [
        f"{leaves.name(row)} {leaves.arrays[row].shape}: {plan}" for row, plan in enumerate(plans)
    ]
    lines.append(f"total: {sum(plan.factor_bytes() for plan in plans):,} bytes")
    temporaries = temporary_bytes(tx, leaves.unflatten(leaves.arrays))
    return "\n".join([*lines, f"temporaries: {temporaries:,} bytes on each device"])
