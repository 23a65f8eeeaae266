"""A pytest plugin that names the tests before they run and as they end, so that those cut off can
be told."""

from typing import Any


def pytest_report_collectionfinish(items: list[Any]) -> list[str]:
    return [f"chosen: {item.nodeid}" for item in items]


def pytest_runtest_logfinish(nodeid: str) -> None:
    print(f"\nended: {nodeid}", flush=True)
