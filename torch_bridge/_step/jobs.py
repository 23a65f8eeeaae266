"""What an optimizer hands down for each parameter that it has checked. A job holds no tensor."""

from typing import Any, NamedTuple

import torch

from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.operands import Operands, Stored
from kernels_pallas.rules.factored import KEYS
from torch_bridge._distributed import dtensor
from torch_bridge._routes.launch import Request
from torch_bridge._routes.packing import in_slot
from torch_bridge._state.layout import WEIGHT_ERROR, State, names_of
from torch_bridge._state.settings import Settings


class Job(NamedTuple):
    request: Any = None  # for the pass of its rule, if it has one
    moments: tuple[str, ...] = ()  # the keys of that rule's operands in the parameter's state
    # The others are for a matrix that a method steps.
    plan: Any = None
    own: tuple[str, ...] = ()  # the keys of the method's own buffers, if this rank keeps them
    error: tuple[str, ...] = ()  # the key of its error's byte, if it has one
    error_at: int = 0  # where a plan has that among a step's tensors
    owner: int | None = None  # the rank that must gather it, if any

    @property
    def keys(self) -> tuple[str, ...]:
        """Those of all its tensors in the state."""
        return self.moments + self.own + self.error


def rule_job(
    settings: Settings,
    group: int,
    position: int,
    param: torch.Tensor,
    grad: torch.Tensor,
    state: State,
) -> Job:
    rule, format = settings.rule_for(param), settings.format_for(param)
    names, factors = names_of(rule.buffers, format), KEYS if rule.reads_factors else ()
    arrays, count = [dtensor.local(state[key]) for key in names], len(rule.buffers)
    moments = tuple(map(Stored, arrays[:count], arrays[count:]) if format else arrays)
    feedback = settings.feedback_for(param)
    error = (WEIGHT_ERROR,) if feedback == "int8" else ()
    if settings.method:  # whose rule moves no weight
        feedback = None
    elif error:
        moments += (dtensor.local(state[WEIGHT_ERROR]),)
        names, error = [*names[:count], *error, *names[count:]], ()
    source, source_format = in_slot(dtensor.local(grad))
    weight, weight_format = in_slot(dtensor.local(param))
    operands = Operands(source, weight, moments, tuple(map(state.get, factors)))
    formats: Any = {
        "format": format,
        "source_format": source_format,
        "weight_format": weight_format,
    }
    body = Step(rule, error_feedback=feedback, **formats)
    request = Request.of(body, operands, position, dtensor.locate(param), settings.backend)
    sizes = matrices.sizes() if (matrices := settings.matrices(param)) else ()
    member = request.member._replace(group=group, matrix=sizes)
    request = request._replace(member=member, offloads=settings.offload)
    return Job(request, (*names, *factors), error=error)
