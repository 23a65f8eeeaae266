"""Gives each optimizer of a comparison its own best settings."""

from collections.abc import Callable, Iterator

GRIDS = {
    "rate": tuple(0.007 * 2 ** (i / 2) for i in range(-16, 13)),
    "momentum": (0.0, 0.4, 0.6, 0.8, 0.9, 0.95, 0.975, 0.99),
    "decay": (0.0, 0.03, 0.1, 0.25, 0.6, 1.5, 4.0),
    # The embeddings' rate, as a multiple of the others'.
    "embeddings": (0.15, 0.4, 1.0, 2.5, 6.0, 15.0, 40.0, 100.0),
}


def tune(loss_at: Callable[..., float], **start: float) -> dict[str, float]:
    """Walks the grids of the settings in `start`, one setting at a time, until every neighbour is
    worse. `loss_at` takes them by name, and should remember its results."""
    best = {name: min(GRIDS[name], key=lambda x: abs(x - value)) for name, value in start.items()}

    def neighbours() -> Iterator[dict[str, float]]:
        for name in reversed(best):
            grid, at = GRIDS[name], GRIDS[name].index(best[name])
            yield from (best | {name: grid[i]} for i in (at + 1, at - 1) if 0 <= i < len(grid))

    while better := next((x for x in neighbours() if loss_at(**x) < loss_at(**best)), None):
        best = better
    return best
