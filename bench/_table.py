"""A benchmark's result."""

import dataclasses
from typing import Any

Row = dict[str, Any]


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "" if value is None else str(value)


@dataclasses.dataclass
class Table:
    title: str
    rows: list[Row]
    curves: dict[str, dict[int, float]] = dataclasses.field(default_factory=dict)  # loss by step

    def markdown(self) -> str:
        columns = list(dict.fromkeys(column for row in self.rows for column in row))
        cells = [columns, *([_cell(row.get(column)) for column in columns] for row in self.rows)]
        widths = [max(len(line[i]) for line in cells) for i in range(len(columns))]
        cells.insert(1, ["-" * width for width in widths])
        lines = [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells]
        return "\n".join([f"### {self.title}", "", *lines, ""])
