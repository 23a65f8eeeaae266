import re
import shutil
import sys
import types

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jax_opt.demo import _text
from tests.helpers import QUICK_COMPILE, ROOT, run_python

TEXT = "Déjà vu, all over again.\n" * 500


@pytest.mark.slow
def test_the_demo_runs_from_an_installed_wheel(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    run_python(
        "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, source
    )
    shutil.rmtree(source)
    assert {path.suffix for path in site.glob("jax_opt/_backends/cpu/*")} >= {".cc", ".h"}
    assert (site / "jax_opt" / "py.typed").exists()

    command = "-m", "jax_opt.demo", "--steps", 20
    output = run_python(*command, cwd=tmp_path, PYTHONPATH=site, **QUICK_COMPILE).stdout
    rows = re.findall(r"^(\w+(?: [\w-]+)?) +([\d.]+) +\S+% +([\d.]+)", output, re.MULTILINE)
    memory = [float(size) for _, _, size in rows]
    assert len(rows) == 5
    assert memory[:3] == [16, 8, 8]
    assert 6 < memory[3] < 7  # int8 state, on a model whose small leaves keep 16 bits
    assert all(float(loss) < np.log(256) for _, loss, _ in rows)
    assert (tmp_path / "halfstep-demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"", "is empty"),
        (b"To be.", "too short"),
    ],
    ids=["missing", "empty", "short"],
)
def test_unusable_text(tmp_path, monkeypatch, capsys, content, message):
    from jax_opt.demo.__main__ import _main

    path = tmp_path / "input.txt"
    if content is not None:
        path.write_bytes(content)
    monkeypatch.setattr(sys, "argv", ["demo", "--text", str(path)])
    with pytest.raises(SystemExit, match="2"):
        _main()
    assert re.search(f"--text: (?=.*input.txt).*{message}.*Give a", capsys.readouterr().err)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_the_corpus_is_the_files_bytes_even_if_cut_inside_a_character(tmp_path, encoding):
    expected = (TEXT + "é").encode(encoding)[-15_000:-1]
    (tmp_path / "input.txt").write_bytes(expected)
    corpus = _text.load(tmp_path / "input.txt")
    assert corpus.validation.tobytes() == expected[9000:10_000]
    assert corpus.train.tobytes() == expected[:9000] + expected[10_000:]


def test_no_compilation_is_timed_even_with_one_step(monkeypatch):
    from jax_opt.demo import _train

    events = []

    def clock():
        events.append("clock")
        return 0.0

    def loss(params, batch):
        events.append("traced")
        return params.sum()

    monkeypatch.setattr(_train, "time", types.SimpleNamespace(perf_counter=clock))
    monkeypatch.setattr(_train, "language_loss", loss)
    monkeypatch.setattr(_train, "initial_weights", lambda _: np.ones(3))
    recipe = _train.Recipe("sgd", "float32", lambda _: optax.sgd(0.1), 0.1, "")
    _train.train(recipe, _text.load(None), steps=1, seed=0)
    assert events[:3] == ["traced", "clock", "clock"]


def test_the_run_without_halfstep_rounds_to_nearest(monkeypatch):
    from jax_opt.demo import _train

    monkeypatch.setattr(_train, "initial_weights", lambda _: jnp.ones(4096))
    monkeypatch.setattr(_train, "language_loss", lambda params, _: params.astype("float32").mean())

    def last_mean(backend):
        recipe = _train.Recipe("run", "bfloat16", optax.adam, 1e-3, backend)
        return _train.train(recipe, _text.load(None), 20, 0).loss

    assert last_mean("cpu") < last_mean("optax") == 1
