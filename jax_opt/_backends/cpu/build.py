"""Compiles C++ on first use, and keeps the libraries in a cache that it does not take on trust."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import stat
import subprocess
import tempfile
import warnings
from pathlib import Path

import jax
import jaxlib.version

from jax_opt._backends.backend import Broken

FOLDER = Path(__file__).parent
_FLAGS = [
    "-std=c++17",
    "-O2",
    "-shared",
    "-fPIC",
    "-pthread",
    "-fvisibility=hidden",
    "-w",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
]
_X86_FEATURES = {
    "sse4_1": "-msse4.1",
    "avx2": "-mavx2",
    "f16c": "-mf16c",
    **{f"avx512{part}": f"-mavx512{part}" for part in ("f", "bw", "dq", "vl")},
}


class BuildError(Broken):
    def __init__(self, reason: str) -> None:
        super().__init__(f"the CPU kernel is unavailable: {reason}")


@functools.cache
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


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


def _cache_key(source: str) -> str:
    facts = [jaxlib.version.__version__, platform.machine(), *platform.libc_ver(), *_flags()]
    headers = b"".join(map(Path.read_bytes, sorted(FOLDER.glob("*.h"))))
    return _digest(headers + " ".join([source, *facts]).encode())


def _cache_folder() -> Path:
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("HALFSTEP_CACHE_DIR") or Path(cache_home, "halfstep")).absolute()


def _others_can_write(path: Path) -> bool:
    status = path.stat()
    is_open = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return os.name == "posix" and bool(is_open or status.st_uid not in (0, os.getuid()))


@functools.cache
def _warn_of_open_cache(folder: Path) -> None:
    warnings.warn(
        f"halfstep does not load its CPU kernel from {folder}, because other users can write "
        "there and could plant code. It builds the kernel in each process instead. Take their "
        "right to write away (chmod go-w), or set HALFSTEP_CACHE_DIR to a folder of your own.",
        RuntimeWarning,
        stacklevel=2,
    )


def _compile(source: str, folder: Path) -> Path:
    named = os.environ.get("CXX")
    for candidate in [named] if named else ["c++", "g++", "clang++"]:
        compiler = shlex.split(candidate)
        if shutil.which(compiler[0]):
            break
    else:
        missing = f"the compiler CXX={named}" if named else "a C++ compiler"
        raise BuildError(f"{missing} was not found; install g++ or clang++, or set CXX to one")
    target = folder / "kernel.so"
    includes = "-I", str(FOLDER), "-I", jax.ffi.include_dir()
    command = [*compiler, *_flags(), *includes, "-x", "c++", "-", "-o", str(target)]
    result = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise BuildError(
            f"{compiler[0]} failed; set CXX to a g++ or clang++ with C++17. "
            f"It said: {result.stderr.strip()[-1000:]}"
        )
    target.chmod(0o755)
    # Loading a damaged library kills the process, so its name ends in a digest of its bytes.
    return target.rename(folder / f"{_cache_key(source)}-{_digest(target.read_bytes())}.so")


def _is_sound(path: Path) -> bool:
    return not _others_can_write(path) and path.stem.endswith(_digest(path.read_bytes()))


def _load_through_cache(source: str) -> ctypes.CDLL | None:
    folder = _cache_folder()
    folder.mkdir(mode=0o755, parents=True, exist_ok=True)
    if _others_can_write(folder):
        _warn_of_open_cache(folder)
        return None
    path = next(filter(_is_sound, folder.glob(f"{_cache_key(source)}-*.so")), None)
    if path is None:
        # Ranks that start together each build apart, and the rename is atomic.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = _compile(source, Path(scratch))
            path = built.replace(folder / built.name)
    return ctypes.CDLL(str(path))


def _load(source: str) -> ctypes.CDLL:
    try:
        if library := _load_through_cache(source):
            return library
    except OSError:
        pass  # a read-only or no-exec cache: build for this process alone
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return ctypes.CDLL(str(_compile(source, Path(scratch))))
    except OSError as error:
        raise BuildError(
            f"it could not be built and loaded ({error}); set HALFSTEP_CACHE_DIR to a folder "
            "that can be written and may hold programs"
        ) from error


@functools.cache
def _outcome(source: str) -> ctypes.CDLL | BuildError:
    try:
        return _load(source)
    except BuildError as error:
        return error


def library(source: str) -> ctypes.CDLL:
    """The library of this source. A failure is remembered and raised again."""
    if isinstance(outcome := _outcome(source), BuildError):
        raise outcome.with_traceback(None)
    return outcome
