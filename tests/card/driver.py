"""Makes Triton launch its kernels on the stand-in."""

import contextlib
import ctypes
import functools
import importlib.util
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch

from tests.card import ptx
from torch_bridge._routes.triton import route

# Beside a real driver, a second libcuda could not be loaded.
IS_AVAILABLE = bool(importlib.util.find_spec("triton")) and not shutil.which("nvidia-smi")

_LAUNCH_FAILED = 719
_kernels = {}


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
    )


@ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.POINTER(_LaunchConfig),
    ctypes.c_void_p,
    ctypes.POINTER(ctypes.POINTER(ctypes.c_uint64)),
)
def _launch(config, function, arguments):
    try:
        kernel, (grid, block) = _kernels[function], (config[0].grid, config[0].block)
        assert grid[1:] == block[1:] == [1, 1]
        values = {name: arguments[i][0] for i, name in enumerate(kernel.parameters)}
        ptx.run(kernel, values, grid[0], block[0], config[0].shared_bytes)
    except BaseException as error:  # ctypes would only print it
        message = (ctypes.c_char * 1024).in_dll(_libcuda(), "last_error")
        message.value = repr(error).encode()[:1023]
        return _LAUNCH_FAILED
    return 0


def _read_kernel(module, function, name, files, digest):
    _kernels[function] = ptx.parse(Path(files[f"{name}.ptx"]).read_text())


@functools.cache
def _libcuda():
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    torch.cuda.is_available()  # torch looks for a driver once, and must not find this one
    _libcuda.folder = tempfile.TemporaryDirectory()  # Triton links its launchers against it
    path, source = Path(_libcuda.folder.name, "libcuda.so.1"), Path(__file__).with_name("libcuda.c")
    options = "-shared", "-fPIC", f"-Wl,-soname,{path.name}"
    subprocess.run(["cc", *options, "-o", path, source], check=True)
    library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    ctypes.c_void_p.in_dll(library, "launcher").value = ctypes.cast(_launch, ctypes.c_void_p).value

    triton.knobs.nvidia.libcuda_path = str(path.parent)
    triton.knobs.runtime.kernel_load_end_hook.add(_read_kernel)
    driver = CudaDriver()
    driver.get_current_device = driver.get_current_stream = lambda *_: 0
    driver.get_device_capability = lambda *_: (9, 0)
    triton.runtime.driver.set_active(driver)
    return library


def _exact_root(x, out=None):
    return x.double().sqrt().to(x.dtype)


@contextlib.contextmanager
def plugged_in():
    """Lets `backend="triton"` take CPU tensors."""
    _libcuda()
    with (
        mock.patch.object(route, "_takes_cpu_tensors", return_value=True),
        # torch's root, which gives the clip factor, is exact on a GPU and not on every CPU.
        mock.patch.object(torch, "sqrt", side_effect=_exact_root),
    ):
        yield
