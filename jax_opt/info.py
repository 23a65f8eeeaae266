"""`python -m jax_opt.info`: versions, devices, and what `backend="auto"` picks and why."""

import collections
import importlib.metadata
import importlib.util
import os
import platform
import subprocess
import sys
import warnings

import jax

from jax_opt._backends.backend import DeviceKind
from jax_opt._backends.cpu import build
from jax_opt._backends.selection import select

__all__: list[str] = []


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("halfstep", "jax", "jaxlib", "optax", "numpy", "torch", "triton"):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            versions[package] = "not installed"
    return versions


def _main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves room for torch
    for package, version in _versions().items():
        print(f"{package:<10}{version}")
    features = ", ".join(build.cpu_features()) or "baseline"
    print(f"{'CPU':<10}{platform.machine()}; features used: {features}")
    targets = collections.Counter(DeviceKind(d.platform, d.device_kind) for d in jax.devices())
    for target, count in targets.items():
        with warnings.catch_warnings(action="ignore"):  # the reason is printed below
            selection = select("auto", target)
        print(f'\n{count} x {target.model}: backend="auto" picks {selection.name}')
        print(f"  {selection.reason}")
    if importlib.util.find_spec("torch"):  # in a process of its own: this package never imports it
        sys.stdout.flush()
        sys.exit(subprocess.run([sys.executable, "-m", "torch_bridge._info"]).returncode)


if __name__ == "__main__":
    _main()
