import concurrent.futures
import functools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_opt

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
QUICK_COMPILE = {"JAX_DISABLE_MOST_OPTIMIZATIONS": 1}  # for runs that judge neither bits nor time


def normal(seed, shape, dtype="float32", scale=1.0):
    values = np.random.default_rng(seed).standard_normal(shape) * scale
    return jnp.asarray(np.asarray(values).astype(jnp.dtype(dtype)))


def bits(x):
    x = np.asarray(x)
    return x.view(f"uint{8 * x.itemsize}")


def assert_same_bits(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert x.dtype == y.dtype
        np.testing.assert_array_equal(bits(x), bits(y))


def assert_takes_the_saved_step(before, got, expected):
    """Trees of weights. Last bits may differ between releases, but far less than the step moves."""
    before, got, expected = (
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)], dtype=float)
        for tree in (before, got, expected)
    )
    np.testing.assert_allclose(got, expected, rtol=2**-7, atol=5e-3)
    assert np.abs(got - expected).sum() < 0.25 * np.abs(before - expected).sum()


def update_then_apply(tx, grads, state, params, **extra):
    updates, state = tx.update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state


def repeat(tx, grads, params, steps, state=None, take_step=jax_opt.step, **extra):
    """Takes `steps` steps on constant gradients, under scan."""

    def body(carry, _):
        return take_step(tx, grads, carry[1], carry[0], **extra), None

    state = tx.init(params) if state is None else state
    return jax.lax.scan(body, (params, state), length=steps)[0]


def python_blocks(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run_ranks(module, count, *args, **env):
    """Runs `python -m module RANK COUNT *args` in `count` processes, and returns how each ended."""
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        run = functools.partial(run_python, "-m", module, check=False, JAX_PLATFORMS="cpu", **env)
        return list(pool.map(lambda rank: run(rank, count, *args), range(count)))


def assert_ended_with(code, results):
    assert {result.returncode for result in results} == {code}, "\n".join(
        r.stderr[-2500:] for r in results
    )


def _pytest_cases(*args, **env):
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        options = "-q", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={report}"
        result = run_python("-m", "pytest", *options, *args, check=False, **env)
        assert result.returncode in (0, 1), result.stdout[-3000:] + result.stderr[-5000:]
        cases = list(ElementTree.parse(report).iter("testcase"))
    assert cases
    return cases


def _report(subtests, cases, **labels):
    for case in cases:
        for outcome in case:
            with subtests.test(case.get("name"), **labels):
                assert outcome.tag not in ("failure", "error"), outcome.text
                pytest.skip(f"{case.get('name')}: {outcome.get('message')}")


def run_pytest(subtests, *args, **env):
    """Runs tests in a fresh interpreter, and reports each one's failure or skip as a subtest."""
    _report(subtests, _pytest_cases(*args, **env))


def run_pytest_on_ranks(subtests, count, folder, *args):
    """The same in `count` processes, which stop at a failure since it puts them out of step."""

    def run(rank):
        place = {"TEST_RANK": rank, "TEST_RANKS": count, "TEST_FOLDER": folder}
        return _pytest_cases("-x", *args, JAX_PLATFORMS="cpu", **place)

    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        for rank, cases in enumerate(pool.map(run, range(count))):
            _report(subtests, cases, rank=f"{rank} of {count}")


def run_python(*args, cwd=ROOT, check=True, **env):
    """Runs a fresh interpreter on the checkout, with extra environment variables."""
    result = subprocess.run(
        [sys.executable, *map(str, args)],
        env={**os.environ, "PYTHONPATH": str(ROOT), **{k: str(v) for k, v in env.items()}},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-5000:]
    return result
