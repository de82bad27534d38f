"""Charts of source weights and of learning curves."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def draw_weights(path: Path, table: Mapping[str, Mapping[str, Any]]) -> None:
    titles = {"distance": "Distance (MMD²)", "weight": "Weight", "leep": "LEEP"}
    columns = [column for column in titles if column in next(iter(table.values()))]
    figure = Figure((3 * len(columns) + 1, 1 + 0.4 * len(table)), layout="constrained")
    for axes, column in zip(figure.subplots(1, len(columns), sharey=True), columns, strict=True):
        bars = axes.barh(
            range(len(table)), [row[column] for row in table.values()], color="#3b7dbf"
        )
        axes.bar_label(bars, fmt="%.3f", padding=3)
        axes.set_yticks(range(len(table)), list(table), parse_math=False)
        axes.set(title=titles[column], xticks=[], ylim=(len(table) - 0.4, -0.6))
        axes.margins(x=0.25)
        axes.spines[:].set_visible(False)
    figure.savefig(path)
