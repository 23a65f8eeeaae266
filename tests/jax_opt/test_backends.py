"""How back ends are built and chosen, and what their compiled steps cost in memory."""

import concurrent.futures
import functools
import importlib.util
import os
import platform

import jax
import jax.numpy as jnp
import pytest

import jax_opt
from jax_opt._backends import pallas
from jax_opt._backends.backend import DeviceKind
from jax_opt._backends.cpu import backend as cpu
from jax_opt._backends.cpu import build
from jax_opt._backends.selection import select
from tests import h100
from tests.helpers import assert_same_bits, repeat, run_pytest, run_python

# Checks fp16 and bf16 Adam against the reference, and prints a digest of many results.
KERNEL_RUN = """
import hashlib, jax, numpy as np, jax_opt
from tests.helpers import normal, repeat
from tests.jax_opt.test_against_reference import check_steps
from tests.reference.rounding import every_value
leaves = [((300_007,), "float16"), ((1001,), "bfloat16")]
check_steps("adamw", "cpu", leaves, jax.jit)
params = [normal(0, *leaf) for leaf in leaves] + [every_value("float16")]
grads = [normal(1, p.shape, p.dtype) for p in params]
tx = jax_opt.sr_adamw(1e-3, backend="cpu", max_grad_norm=1.0, state_dtype="float16")
results = jax.tree.leaves(repeat(tx, grads, params, 3))
print(hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in results)).hexdigest())
"""
ROUND_TWICE = """
import sys, warnings, jax, jax_opt
warnings.simplefilter("always")
for size in (1, 2):
    x, key = jax.numpy.ones(size), jax.random.key(0)
    print(jax_opt.stochastic_round(x, "bfloat16", key, backend=sys.argv[1]))
"""
on_cpu = functools.partial(run_python, JAX_PLATFORMS="cpu")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are for x86")
@pytest.mark.slow
def test_the_cpu_kernel_gives_the_same_bits_on_any_x86_and_one_thread():
    one_core = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    digests = {
        on_cpu("-c", KERNEL_RUN).stdout,
        on_cpu("-c", KERNEL_RUN, HALFSTEP_CXXFLAGS="-mno-avx512f").stdout,
        on_cpu("-c", KERNEL_RUN, HALFSTEP_CXXFLAGS="-mno-sse3 -mno-f16c").stdout,
        on_cpu(
            "-c",
            (one_core if hasattr(os, "sched_setaffinity") else "") + KERNEL_RUN,
            HALFSTEP_CXXFLAGS="-mno-f16c -mno-avx512f",
        ).stdout,
    }
    assert len(digests) == 1


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
@pytest.mark.slow
def test_without_a_working_compiler_auto_warns_once_and_cpu_raises(tmp_path, compiler):
    automatic = on_cpu("-c", ROUND_TWICE, "auto", CXX=compiler, HALFSTEP_CACHE_DIR=tmp_path)
    assert automatic.stdout == "[1]\n[1 1]\n"
    assert automatic.stderr.count("RuntimeWarning: halfstep is using the slower") == 1
    named = on_cpu("-c", ROUND_TWICE, "cpu", check=False, CXX=compiler, HALFSTEP_CACHE_DIR=tmp_path)
    assert named.returncode != 0
    assert "set CXX" in named.stderr


@pytest.mark.slow
def test_ranks_that_start_together_share_one_cached_kernel(tmp_path):
    run = functools.partial(on_cpu, "-c", ROUND_TWICE, "cpu", HALFSTEP_CACHE_DIR=tmp_path)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for future in [pool.submit(run) for _ in range(2)]:
            future.result()
    assert [path.suffix for path in tmp_path.iterdir()] == [".so"] * 2  # the threads, and a body
    assert run(CXX="no-such-compiler").stdout == "[1]\n[1 1]\n"


@pytest.mark.slow
def test_an_unwritable_cache_is_no_obstacle(tmp_path):
    (tmp_path / "file").touch()
    result = on_cpu("-c", ROUND_TWICE, "cpu", HALFSTEP_CACHE_DIR=tmp_path / "file" / "cache")
    assert result.stdout == "[1]\n[1 1]\n"


# Builds a library that is quick to compile, and prints what it returns.
LOAD = """
from jax_opt._backends.cpu import backend as cpu
from jax_opt._backends.cpu import build
print(build.library('extern "C" __attribute__((visibility("default"))) int f() { return 7; }').f())
"""


@pytest.mark.parametrize("damage", ["cut", "zeroed", "writable"])
@pytest.mark.slow
def test_a_damaged_library_is_rebuilt(tmp_path, damage):
    on_cpu("-c", LOAD, HALFSTEP_CACHE_DIR=tmp_path)
    (path,) = tmp_path.iterdir()
    sound = path.read_bytes()
    if damage == "writable":
        path.chmod(0o666)
    else:
        path.write_bytes(
            sound[:6000] if damage == "cut" else sound[:4096] + bytes(4096) + sound[8192:]
        )
    assert on_cpu("-c", LOAD, HALFSTEP_CACHE_DIR=tmp_path).stdout == "7\n"
    assert (path.read_bytes(), path.stat().st_mode & 0o022) == (sound, 0)


@pytest.mark.parametrize("mode", [0o777, 0o775], ids=oct)
@pytest.mark.slow
def test_a_cache_that_others_can_write_is_not_loaded(tmp_path, mode):
    on_cpu("-c", LOAD, HALFSTEP_CACHE_DIR=tmp_path)
    tmp_path.chmod(mode)
    result = on_cpu("-c", LOAD, HALFSTEP_CACHE_DIR=tmp_path)
    assert result.stdout == "7\n"
    assert "other users can write" in result.stderr
    without_compiler = on_cpu("-c", LOAD, check=False, CXX="missing", HALFSTEP_CACHE_DIR=tmp_path)
    assert "CXX=missing was not found" in without_compiler.stderr


def test_a_rule_whose_kernel_fails_to_build_goes_to_xla(monkeypatch):
    def fail(source):
        raise build.BuildError("the compiler is gone")

    select("auto", DeviceKind("cpu", "cpu"))
    monkeypatch.setattr(build, "library", fail)
    monkeypatch.setattr(cpu, "kernel_id", cpu.kernel_id.__wrapped__)
    monkeypatch.setattr(cpu, "has_kernel", cpu.has_kernel.__wrapped__)
    with jax.default_device(jax.devices("cpu")[0]):
        params = jnp.ones(1234, "bfloat16")
        with pytest.warns(RuntimeWarning, match="slower backend='xla'.*compiler is gone"):
            assert (repeat(jax_opt.sr_sgd(0.5), params, params, 1)[0] == 0.5).all()
        with pytest.raises(RuntimeError, match="compiler is gone"):
            repeat(jax_opt.sr_sgd(0.5, backend="cpu"), params, params, 1)


def test_a_step_in_a_forked_child_is_refused_instead_of_hanging():
    program = """
import os, signal, jax.numpy as jnp, jax_opt
tx, params = jax_opt.sr_sgd(0.5), jnp.ones(3)
state = jax_opt.step(tx, params, tx.init(params), params)[1]
if not os.fork():
    signal.alarm(30)
    try:
        jax_opt.step(tx, params, state, params)
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    assert "'spawn'" in on_cpu("-c", program).stdout


def test_the_cache_is_keyed_by_cpu_features_and_jaxlib(monkeypatch):
    paths = set()
    for features, version in [([], "1"), (["avx2"], "1"), (["avx2"], "2")]:
        monkeypatch.setattr(build, "cpu_features", features.copy)
        monkeypatch.setattr("jaxlib.version.__version__", version)
        paths.add(build._cache_key(""))
    assert len(paths) == 3


@pytest.mark.slow
def test_info_says_what_auto_picks_and_why(tmp_path):
    assert 'backend="auto" picks cpu' in on_cpu("-m", "jax_opt.info").stdout
    report = on_cpu("-m", "jax_opt.info", CXX="missing", HALFSTEP_CACHE_DIR=tmp_path).stdout
    assert 'backend="auto" picks xla' in report
    assert "CXX=missing was not found" in report
    if importlib.util.find_spec("torch"):
        assert 'torch, CPU: backend="auto" picks torch' in report


def test_choices_for_other_devices():
    a100, tpu = DeviceKind("gpu", "NVIDIA A100-SXM4-80GB"), DeviceKind("tpu", "TPU v5")
    assert select("auto", a100).name == select("auto", tpu).name == "xla"
    newer = "mosaic" if jax.__version_info__ >= (0, 11, 2) else "triton"
    for model, compiler in [
        (a100.model, newer),
        ("NVIDIA L4", newer),
        ("AMD Instinct MI300X", "triton"),
    ]:
        assert select("pallas", DeviceKind("gpu", model)).backends[0].launcher.compiler == compiler
    with pytest.raises(ValueError, match="backend='cpu' cannot run on the NVIDIA A100"):
        select("cpu", a100)


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="auto needs Mosaic GPU")
def test_auto_falls_back_when_the_gpu_kernel_fails_to_build(monkeypatch):
    monkeypatch.setattr(pallas, "_local_devices", lambda _: jax.devices("cpu"))
    with pytest.warns(RuntimeWarning, match="failed its check"):
        assert select("auto", DeviceKind("gpu", "not an H100")).name == "xla"


def abstract_step(tx, shapes, dtype="bfloat16"):
    params = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]

    def step(params, state, grads):  # JAX pairs donated arguments with results by their order
        return jax_opt.step(tx, grads, state, params)

    return step, (params, jax.eval_shape(tx.init, params), params)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "options", [{"backend": "xla"}, {"max_grad_norm": 1.0, "skip_nonfinite": True}]
)
def test_a_donated_step_on_the_cpu_takes_8_bytes_a_parameter(dtype, options):
    step, args = abstract_step(jax_opt.sr_adamw(1e-3, **options), [(1024, 1001)] * 2, dtype)
    with jax.default_device(jax.devices("cpu")[0]):
        memory = jax.jit(step, donate_argnums=(0, 1)).lower(*args).compile().memory_analysis()
    count = 2 * 1024 * 1001
    assert memory.argument_size_in_bytes / count == pytest.approx(8, abs=1e-3)
    assert memory.alias_size_in_bytes / count == pytest.approx(6, abs=1e-3)
    assert memory.temp_size_in_bytes / count < 0.1


def test_many_leaves_take_several_calls_of_the_cpu_kernel_and_keep_their_own_noise():
    with jax.default_device(jax.devices("cpu")[0]):
        params = [jnp.ones(64, "bfloat16")] * 70
        ours, plain = (jax_opt.sr_sgd(1e-3, backend=name) for name in ("cpu", "xla"))
        program = str(jax.make_jaxpr(lambda x: jax_opt.step(ours, x, ours.init(x), x))(params))
        assert program.count("halfstep_run") == 3
        assert_same_bits(*(repeat(tx, params, params, 1) for tx in (ours, plain)))


@pytest.mark.parametrize("name", ["auto", "pallas", "xla"])
def test_a_donated_step_on_an_h100_copies_nothing(name):
    tx = jax_opt.sr_adamw(1e-3, backend=name, max_grad_norm=1.0, skip_nonfinite=True)
    step, args = abstract_step(tx, [(8192, 4096), (8191, 4099), (7,)])
    program = h100.compile_for_h100(step, *args, donate=(0, 1))
    assert program.largest_copy() < 4096
    assert program.temporary_bytes < 0.1 * 2**26
    uses_pallas = name == "pallas" or (name == "auto" and jax.__version_info__ >= (0, 11, 2))
    assert bool(program.kernels) == uses_pallas


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="Mosaic GPU needs jax 0.11.2")
@pytest.mark.slow
@pytest.mark.parametrize("card", h100.OLDER_CARDS)
def test_mosaic_compiles_for_ampere_and_ada(card, subtests):
    run_pytest(subtests, "-k", card, "tests/jax_opt/on_older_cards.py")


def test_update_and_rounding_reach_the_gpu_kernels():
    tx = jax_opt.sr_sgd(0.1, 0.9, backend="pallas")
    _, args = abstract_step(tx, [(64, 1024)])
    assert h100.compile_for_h100(tx.update, *args, donate=1).kernels
    rounding = functools.partial(jax_opt.stochastic_round, dtype="float16", backend="pallas")
    assert h100.compile_for_h100(
        lambda x, key: rounding(x, key=key), jnp.ones(4096), jax.random.PRNGKey(0)
    ).kernels


@pytest.mark.gpu
def test_auto_steps_arrays_on_the_cpu_of_a_gpu_machine():
    tx = jax_opt.sr_sgd(0.5)
    params = jax.device_put(jnp.ones(pallas.MIN_SIZE, "bfloat16"), jax.devices("cpu")[0])
    result = jax.jit(lambda p: jax_opt.step(tx, p, tx.init(p), p)[0])(params)
    assert result.devices() == params.devices()
    assert (result == 0.5).all()
