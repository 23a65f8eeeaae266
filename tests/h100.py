"""Compiles for an H100, or an older card, that need not be there, and reads the result."""

import contextlib
import dataclasses
import functools
import importlib.util
import math
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental import topologies
from jax.experimental.compilation_cache import compilation_cache

from tests.helpers import DATA


def _ptxas():
    nvidia = importlib.util.find_spec("nvidia")
    folders = nvidia.submodule_search_locations if nvidia else []
    wheels = [path for folder in folders for path in Path(folder).glob("*/bin/ptxas")]
    return wheels[0] if wheels else shutil.which("ptxas")


OLDER_CARDS = {
    "sm_80": "NVIDIA A100-SXM4-80GB",
    "sm_86": "NVIDIA RTX A6000",
    "sm_89": "NVIDIA GeForce RTX 4090",
}


@functools.cache
def devices(count=1, card=None):
    if not (importlib.util.find_spec("jax_cuda13_plugin") and _ptxas()):
        reason = "needs jax-cuda13-plugin and ptxas, which `make test` installs on Linux"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    config = (DATA / "h100.txtpb").read_text()
    if card:  # the other figures do not reach a kernel that uses no shared memory
        config = config.replace(
            "major: 9 feature_extension: ACCELERATED_FEATURES",
            f"major: {card[-2]} minor: {card[-1]}",
        )
        config = config.replace("NVIDIA H100 80GB HBM3", OLDER_CARDS.get(card, "Tesla T4"))
    return topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=f"1x1x{count}"
    ).devices


@dataclasses.dataclass
class Program:
    hlo: str
    temporary_bytes: int
    aliased_bytes: int
    kernels: list[str]  # the PTX of each halfstep kernel

    def largest_copy(self):
        """In elements."""
        shapes = re.findall(r"= \w+\[([\d,]*)\]\S* copy\(", self.hlo)
        return max((math.prod(int(n) for n in s.split(",") if n) for s in shapes), default=0)


@contextlib.contextmanager
def _without_the_cache():
    """A program that is found in the cache is not compiled, and dumps no PTX."""
    was_enabled = jax.config.jax_enable_compilation_cache
    try:
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)
        compilation_cache.reset_cache()


def compile_for_h100(function, *args, donate=(), mesh=None):
    """`args` are trees of arrays or shapes; those without a sharding are replicated."""
    mesh = mesh or jax.sharding.Mesh(np.array(devices()), ("x",))

    def describe(x):
        sharding = getattr(x, "sharding", None)
        if not isinstance(sharding, jax.NamedSharding):
            sharding = jax.NamedSharding(mesh, jax.P())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    with tempfile.TemporaryDirectory() as dump:
        mosaic_dump = {"MOSAIC_GPU_DUMP_TO": dump, "MOSAIC_GPU_DUMP_PTX": "1"}
        with mock.patch.dict(os.environ, mosaic_dump), _without_the_cache():
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                traced = jax.jit(function, donate_argnums=donate).trace(
                    *jax.tree.map(describe, args)
                )
                lowered = traced.lower(lowering_platforms=("cuda",))
            compiled = lowered.compile({"xla_dump_to": dump, "xla_dump_emitter_re": "ptx"})
        ptx = [path.read_text() for path in Path(dump).glob("*.ptx")]
    memory = compiled.memory_analysis()
    kernels = [text for text in ptx if re.search(r"\.entry \w*halfstep", text)]
    return Program(
        compiled.as_text(), memory.temp_size_in_bytes, memory.alias_size_in_bytes, kernels
    )


def compile_for(card, function, *args, donate=()):
    """For one of `OLDER_CARDS`. With no card to ask, Mosaic would assume an H100."""
    from jax.experimental.mosaic.gpu import core, utils

    owner = utils if hasattr(utils, "_infer_arch") else core  # it moved in jax 0.12
    mesh = jax.sharding.Mesh(np.array(devices(card=card)), ("x",))
    with mock.patch.object(owner, "_infer_arch", return_value=(8, int(card[-1]))):
        return compile_for_h100(function, *args, donate=donate, mesh=mesh)


def spilled_bytes(ptx):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [_ptxas(), "-arch", re.search(r"\.target (\w+)", ptx)[1], "-v", "kernel.ptx"]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    spills = re.findall(r"(\d+) bytes spill", report.stderr)
    assert spills, report.stderr
    return sum(map(int, spills))


def load_widths(ptx):
    """The width in bits of each load that may be from global memory."""
    loads = re.findall(r"\bld(?!\.(?:param|shared|const))\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    return [int(count or 1) * int(width) for count, width in loads]
