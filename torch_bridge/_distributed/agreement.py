"""Lets all ranks take one route. Routes differ in the last bit, and replicas would drift apart.

A collective would hang if some ranks never step, so the ranks meet in the process group's store,
where waiting can end.
"""

import datetime
import warnings

import torch.distributed as dist

_PATIENCE = datetime.timedelta(seconds=60)
_SOUND = "sound"


def _decide(store: dist.Store, keys: list[str], route: str) -> str:
    try:
        store.wait(keys, _PATIENCE)
    except RuntimeError:
        warnings.warn(
            f"halfstep waited {_PATIENCE.seconds} s for all ranks to check backend={route!r}, and "
            "goes on without the others. If some ranks never step, name the back end to skip this.",
            RuntimeWarning,
            stacklevel=2,
        )
    reports = (store.get(key).decode() for key in keys if store.check([key]))
    return next((report for report in reports if report != _SOUND), _SOUND)


def shared_fault(route: str, fault: str | None) -> str | None:
    """Takes this rank's fault with the route, if it has one, and returns any rank's."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_backend() == "fake":
        return fault
    assert dist.group.WORLD is not None
    store = dist.PrefixStore(f"halfstep/{route}", dist.group.WORLD.get_group_store())
    rank, ranks = dist.get_rank(), range(dist.get_world_size())
    store.set(str(rank), f"on rank {rank}, {fault}" if fault else _SOUND)
    if not store.check(["decision"]):
        # The first decision stands, also for ranks that come too late for it.
        store.compare_set("decision", "", _decide(store, list(map(str, ranks)), route))
    if (decision := store.get("decision").decode()) != _SOUND:
        return decision
    if fault:
        raise RuntimeError(
            f"the other ranks are using backend={route!r}, which this one cannot: {fault}. "
            "Name one back end that works on all of them, such as backend='torch'."
        )
    return None
