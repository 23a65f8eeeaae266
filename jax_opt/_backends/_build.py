"""Compiles the CPU kernel on first use, against the installed jaxlib, and caches it."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax
import jaxlib.version

_SOURCE = Path(__file__).with_name("cpu_kernel") / "entry_points.cc"
_FLAGS = [
    *("-std=c++17", "-O2", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-w"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
]
_X86_FEATURES = {"sse4_1": "-msse4.1", "avx2": "-mavx2", "f16c": "-mf16c"}


class BuildError(RuntimeError):
    """The CPU kernel cannot be had. The message says why and what to do."""


def cpu_features() -> list[str]:
    """The features of this CPU that the kernel can use. Arm's NEON needs no flag."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return []
    try:
        if platform.system() == "Darwin":
            query = ["sysctl", "-n", "machdep.cpu.features", "machdep.cpu.leaf7_features"]
            listing = subprocess.run(query, capture_output=True, text=True).stdout
        else:
            listing = Path("/proc/cpuinfo").read_text()
    except OSError:
        return []
    present = set(listing.lower().replace(".", "_").split())
    return [feature for feature in _X86_FEATURES if feature in present]


def _flags() -> list[str]:
    features = [_X86_FEATURES[feature] for feature in cpu_features()]
    return [*_FLAGS, *features, *shlex.split(os.environ.get("HALFSTEP_CXXFLAGS", ""))]


def _cached_path() -> Path:
    facts = [jaxlib.version.__version__, platform.machine(), *platform.libc_ver(), *_flags()]
    source = b"".join(map(Path.read_bytes, [_SOURCE, *sorted(_SOURCE.parent.glob("*.h"))]))
    digest = hashlib.sha256(source + " ".join(facts).encode()).hexdigest()
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.environ.get("HALFSTEP_CACHE_DIR") or Path(cache_home, "halfstep")
    return Path(folder, f"kernel-{digest[:20]}.so").absolute()


def _compile(target: Path) -> None:
    named = os.environ.get("CXX")
    for candidate in [named] if named else ["c++", "g++", "clang++"]:
        compiler = shlex.split(candidate)
        if shutil.which(compiler[0]):
            break
    else:
        missing = f"the compiler CXX={named}" if named else "a C++ compiler"
        raise BuildError(f"{missing} was not found; install g++ or clang++, or set CXX to one")
    command = [*compiler, *_flags(), "-I", jax.ffi.include_dir(), str(_SOURCE), "-o", str(target)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise BuildError(
            f"{compiler[0]} failed; set CXX to a g++ or clang++ with C++17. "
            f"It said: {result.stderr.strip()[-1000:]}"
        )


def _load_or_build() -> ctypes.CDLL:
    path = _cached_path()
    try:
        return ctypes.CDLL(str(path))
    except OSError:
        pass  # not built yet, or damaged
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Ranks that start together each build apart, and the rename is atomic.
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            _compile(Path(scratch, path.name))
            os.replace(Path(scratch, path.name), path)
        return ctypes.CDLL(str(path))
    except OSError:
        pass  # a read-only or no-exec cache: build for this process alone
    try:
        with tempfile.TemporaryDirectory() as scratch:
            _compile(Path(scratch, path.name))
            return ctypes.CDLL(str(Path(scratch, path.name)))
    except OSError as error:
        raise BuildError(
            f"it could not be built and loaded ({error}); set HALFSTEP_CACHE_DIR to a folder "
            "that can be written and may hold programs"
        ) from error


@functools.cache
def _outcome() -> ctypes.CDLL | str:
    try:
        library = _load_or_build()
    except BuildError as error:
        return str(error)
    for name in ("halfstep_run", "halfstep_sum_squares"):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    return library


def library() -> ctypes.CDLL:
    """The kernel, registered with XLA. A failure is remembered and raised again."""
    outcome = _outcome()
    if isinstance(outcome, str):
        raise BuildError(f"the CPU kernel is unavailable: {outcome}")
    return outcome
