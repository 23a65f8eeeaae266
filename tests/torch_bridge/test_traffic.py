"""A GPU's work in a step on Llama-1B, counted on the meta device, must not grow unseen.

Each limit is about 3% above the count that docs/benchmarks.md gives.
"""

import pytest

pytest.importorskip("triton")

from bench import traffic
from bench.matrix_memory import LLAMAS


def test_the_counter_agrees_with_a_count_by_hand():
    sizes = (64, 64, 64, 1, 64, True)  # eight matrices of 64 by 64, and three vectors
    matrices, elements = 8, 8 * 64**2 + 3 * 64
    assert traffic.count("torch AdamW, fused", sizes)[0].bytes == pytest.approx(14 * elements, 1e-3)
    assert traffic.count("SRAdamW", sizes)[0].bytes == pytest.approx(14 * elements, 1e-2)
    for name in ("torch Muon", "SRMuon"):
        assert traffic.count(name, sizes)[0].flop == matrices * 15 * 2 * 64**3


@pytest.mark.parametrize(
    ("name", "whole_step", "directions", "teraflop"),
    [
        ("SRAdamW", (2, 17.4), (0, 0), 0),
        ("SRAdamW, int8", (4, 12.6), (0, 0), 0),
        ("SRAdamW, int8, factored", (10, 13), (0, 0), 0),
        ("SRMuon", (1100, 74), (950, 51), 48.3),
        ("SRMuon, int8", (1220, 84.5), (1030, 66.5), 48.3),
        ("PSGDKron", (850, 62.5), (660, 39.5), 8.8),
        ("PSGDKron, with a fit", (3980, 153), (3730, 126), 28.1),
    ],
)
def test_launches_and_gigabytes(name, whole_step, directions, teraflop):
    counted = traffic.count(name)
    for counts, (launches, gigabytes) in zip(counted, (whole_step, directions), strict=True):
        assert 0.8 * launches <= counts.launches <= launches
        assert 0.8 * gigabytes <= counts.bytes / 1e9 <= gigabytes
    assert counted[0].flop / 1e12 <= teraflop


def test_a_factored_step_has_as_many_launches_at_any_depth():
    width, keys, hidden, _, tokens, tied = LLAMAS["Llama-8B"]
    shallow, deep = (
        traffic.count("SRAdamW, int8, factored", (width, keys, hidden, layers, tokens, tied))[0]
        for layers in (1, 80)
    )
    assert shallow.launches == deep.launches <= 12


@pytest.mark.parametrize(("tokens", "width", "classes"), traffic.LOSSES)
def test_the_fused_loss(tokens, width, classes):
    counts = traffic.count_loss(tokens, width, classes)
    assert counts.launches <= 200
    assert 10 < counts.bytes / (tokens * classes) <= 20
    assert counts.flop == 4 * 2 * tokens * width * classes
