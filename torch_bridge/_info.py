"""Prints what `backend="auto"` picks for torch's tensors, and why. `jax_opt.info` runs this."""

import warnings

import torch

from kernels_pallas.elementwise.body import Step
from kernels_pallas.elementwise.operands import Operands
from kernels_pallas.rules.adam import Adam
from torch_bridge._routes import selection, trial
from torch_bridge._routes.route import Work

_BF16 = Operands(torch.bfloat16, torch.bfloat16, (torch.bfloat16,) * 2)


def _describe(device: torch.device, label: str) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):  # the reasons are printed below
            route = selection.route_for("auto", Work(Step(Adam("decoupled")), device, _BF16), [])
        print(f'\ntorch, {label}: backend="auto" picks {route.name}\n  {route.purpose}')
    except RuntimeError as error:
        print(f"\ntorch, {label}: no back end works\n  {error}")
    for (name, where), fault in trial.faults.items():
        if where == device:
            print(f"  not {name}: {fault}")


def _main() -> None:
    _describe(torch.device("cpu"), "CPU")
    cards = {torch.cuda.get_device_name(i): i for i in reversed(range(torch.cuda.device_count()))}
    for name, index in cards.items():
        _describe(torch.device("cuda", index), name)
    if not cards:
        print("\ntorch sees no GPU")


if __name__ == "__main__":
    _main()
