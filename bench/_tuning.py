"""Gives each optimizer of a comparison its own best settings."""

from collections.abc import Callable

_MOMENTA = (0.0, 0.4, 0.6, 0.8, 0.9, 0.95, 0.975, 0.99)


def tune(
    loss_at: Callable[[float, float], float],
    rate: float,
    momentum: float,
    tunes_momentum: bool = True,
) -> tuple[float, float]:
    """Walks a grid of rates a factor of √2 apart, and of momenta, until every neighbour is worse.
    So the best rate is never at an edge."""

    def values(point: tuple[int, int]) -> tuple[float, float]:
        return rate * 2 ** (point[0] / 2), _MOMENTA[point[1]]

    moves = [(0, 0), (-1, 0), (1, 0), *[(0, -1), (0, 1)] * tunes_momentum]
    here, best = None, (0, _MOMENTA.index(momentum))
    while best != here:
        here = best
        near = [(here[0] + i, here[1] + j) for i, j in moves if 0 <= here[1] + j < len(_MOMENTA)]
        best = min(near, key=lambda point: loss_at(*values(point)))
    return values(best)
