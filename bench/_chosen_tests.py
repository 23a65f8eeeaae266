"""A pytest plugin that names the tests before they run, so that those cut off can be told."""

from typing import Any


def pytest_report_collectionfinish(config: Any, items: list[Any]) -> list[str]:
    return [f"chosen: {config.cwd_relative_nodeid(item.nodeid)}" for item in items]
