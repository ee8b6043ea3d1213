"""Draws docs/speed.svg from the tables in docs/performance.md that compare with llama.cpp. Needs matplotlib."""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parent.parent / "docs"
WIN, LOSS = "#2563eb", "#d97706"


def comparisons(page: str) -> dict[str, dict[str, float]]:
    """Heading -> row -> ratio. Of a range, its low end."""
    tables = re.findall(r"^### (.+)\n(?:(?!#).*\n)*?.*\| llama\.cpp \| Ratio \|\n.*\n((?:\|.*\n)+)", page, re.MULTILINE)
    cells = {heading: [row.strip("| ").split(" | ") for row in rows.splitlines()] for heading, rows in tables}
    return {heading: {row[0]: float(row[-1].split()[0]) for row in rows} for heading, rows in cells.items()}


def main() -> None:
    tables = comparisons((DOCS / "performance.md").read_text())
    heights = [len(rows) for rows in tables.values()]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "layerline", "font.size": 9})
    size = 8, 0.2 * sum(heights) + 0.4 * len(tables)
    figure, panels = pyplot.subplots(
        len(tables), sharex=True, height_ratios=heights, figsize=size, layout="constrained"
    )
    for panel, (heading, rows) in zip(panels, tables.items(), strict=True):
        colours = [WIN if ratio >= 1 else LOSS for ratio in rows.values()]
        panel.bar_label(panel.barh(list(rows), list(rows.values()), color=colours), fmt="%.2f", padding=3)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(heading, loc="left", fontweight="bold")
        panel.set_ylim(len(rows) - 0.5, -0.5)
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("Layerline's speed, as a multiple of llama.cpp's")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
