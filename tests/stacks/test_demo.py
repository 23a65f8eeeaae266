"""`python -m torch_bridge.demo`, with a small Llama that reads English a character at a time."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers

from tests.helpers import ROOT
from tests.torch_bridge.conftest import auto_takes_triton, stand_in  # noqa: F401
from torch_bridge._routes.triton import launching
from torch_bridge.demo import __main__ as demo
from torch_bridge.demo import _inputs, _measure, finetune

TEXT = ROOT / "LICENSE"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    letters = tokenizers.models.BPE({chr(i): i for i in range(128)}, [])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(letters)
    ).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=128, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(autouse=True)
def _settings_are_restored(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    verbosity = transformers.logging.get_verbosity()
    yield
    transformers.logging.set_verbosity(verbosity)


def test_it_ends_with_a_table_and_a_plot(model, tmp_path, capsys):
    plot = tmp_path / "plot.png"
    demo.main(["--model", model, "--text", str(TEXT), "--steps", "12", "--plot", str(plot)])
    output, progress = capsys.readouterr()
    rows = re.findall(r"^(.+?) +(\d\.\d+) +\S+% +([\d,]+) +([\d.]+) +(\S+)$", output, re.MULTILINE)
    names, losses, _, peaks, routes = zip(*rows, strict=True)
    assert (names, routes) == (tuple(finetune.RECIPES), ("torch.optim",) * 2 + ("cpu",) * 4)
    start = float(re.search(r"started at ([\d.]+\d)", output)[1])
    masters, plain, *ours, quantized = (start - float(loss) for loss in losses)
    assert plain < 0.5 * masters
    assert ours == pytest.approx([masters] * 3, rel=0.25)
    assert quantized > 0.5 * masters
    assert (
        float(peaks[0]) > float(peaks[2]) > float(peaks[3]) > float(peaks[4]) > float(peaks[5]) > 3
    )
    assert "12/12" in progress
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", [x for x in finetune.RECIPES if x.startswith("halfstep")])
def test_the_triton_route_ends_at_the_loss_of_the_cpus(model, name, request, monkeypatch):
    corpus = _inputs.corpus_for(model, _inputs.read_text(TEXT), 4, "cpu")
    request.getfixturevalue("stand_in")
    expected = _measure.measure(name, model, corpus, 4)
    request.getfixturevalue("auto_takes_triton")
    started, start = [], launching.start
    monkeypatch.setattr(launching, "start", lambda *x: started.append(x[0]) or start(*x))
    got = _measure.measure(name, model, corpus, 4)
    assert (expected.route, got.route) == ("cpu", "triton")
    assert len(started) >= 4 * 2  # the norm and the step
    assert got.curve == expected.curve
    assert got.loss < got.curve[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_text_is_read_as_it_was_saved(encoding, tmp_path):
    text = "\n".join(["Le café est déjà prêt, et la fenêtre est fermée à côté de la forêt."] * 30)
    (tmp_path / "text").write_text(text, encoding, newline="\r\n")
    assert _inputs.read_text(tmp_path / "text") == text


def test_the_default_text_is_long_enough_for_a_gpus_rows(model):
    assert _inputs.corpus_for(model, _inputs.read_text(None), 60, "cuda").train.shape[1] == 1024


@pytest.mark.parametrize(
    ("option", "value", "cure"),
    [
        ("--text", "missing.txt", "No such file.*Give --text"),
        ("--text", ".", "Is a directory.*Give --text"),
        ("--text", "short.txt", "has 5 tokens.*at least 320"),
        ("--text", "weights.bin", "not plain text"),
        ("--model", "./missing", "Give --model"),
        ("--model", "only-config", "Give --model"),
        ("--model", "no-tokenizer", "Give --model"),
        ("--model", "cut-short", "Give --model"),
        ("--steps", "0", "at least 1"),
        ("--plot", "missing/plot.png", "Give --plot"),
    ],
)
def test_bad_input_gets_one_line_with_the_cure(model, tmp_path, monkeypatch, option, value, cure):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("short")
    (tmp_path / "weights.bin").write_bytes(torch.linspace(-1, 1, 9999).numpy().tobytes())
    transformers.AutoConfig.from_pretrained(model).save_pretrained("only-config")
    shutil.copytree(model, "no-tokenizer", ignore=shutil.ignore_patterns("token*"))
    os.truncate(f"{shutil.copytree(model, 'cut-short')}/model.safetensors", 99)
    with pytest.raises(SystemExit, match=cure) as stopped:
        demo.main(["--model", model, option, value])
    assert "\n" not in str(stopped.value)


@pytest.mark.parametrize("package", ["torch", "transformers"])
def test_so_does_a_missing_extra(package, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules[{package!r}] = None")
    command = sys.executable, "-m", "torch_bridge.demo"
    hidden = {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=hidden)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, "[demo-torch]" in line) == (1, True)
