"""Charts of source weights and of learning curves."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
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


def draw_curves(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Each strategy's mean over the rows of a round, with their range as a band."""
    figure = Figure((9, 3.4), layout="constrained")
    titles = {
        "dice": "Dice (higher is better)",
        "vi_segments": "VI of segments (lower is better)",
    }
    for axes, metric in zip(figure.subplots(1, 2), titles, strict=True):
        for strategy in dict.fromkeys(row["strategy"] for row in rows):
            rounds = defaultdict(list)
            for row in (row for row in rows if row["strategy"] == strategy):
                rounds[row["round"]].append((100 * row["share"], row[metric]))
            groups = [np.array(points).T for points in rounds.values()]
            x, y = np.array([group.mean(1) for group in groups]).T
            axes.plot(x, y, "o-", label=strategy, markersize=4)
            axes.fill_between(
                x, [g[1].min() for g in groups], [g[1].max() for g in groups], alpha=0.2
            )
        axes.set(title=titles[metric], xlabel="Labelled share of the volume, %")
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=130)
