"""A pytest plugin for `bench.gpu`. It names the tests before they run and as they end, so that
those cut off can be told."""

from typing import Any

import pytest


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--gpu-of", help="run nothing unless this framework sees a GPU")
    parser.addoption("--part", default="1/1", help="2/3 runs every third test, from the second")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: Any, items: list[Any]) -> None:
    from bench._timing import why_not_on_gpu  # it imports jax, which the tests set up first

    if (framework := config.getoption("gpu_of")) and (reason := why_not_on_gpu([framework])):
        pytest.exit(reason, pytest.ExitCode.INTERRUPTED)
    number, parts = map(int, config.getoption("part").split("/"))
    items[:] = items[number - 1 :: parts]


def pytest_report_collectionfinish(items: list[Any]) -> list[str]:
    return [f"chosen: {item.nodeid}" for item in items]


def pytest_runtest_logfinish(nodeid: str) -> None:
    print(f"\nended: {nodeid}", flush=True)
