"""chart.py PAGE CHART: draws the first table of docs/performance.md as an SVG of bars.

The page is the only place that has the figures, so the chart cannot disagree with it.
"""

import re
import sys
from pathlib import Path

from matplotlib import pyplot

GOAL = 2  # kiln should be at least twice as fast as its peer.
AHEAD, BEHIND = "#2a7ab0", "#b8c2cc"

table = re.findall(r"(?m)(?:^\|.*\n)+", Path(sys.argv[1]).read_text())[0]
head, _, *lines = [[cell.strip() for cell in line.split("|")] for line in table.splitlines()]
rows = [dict(zip(head, cells, strict=True)) for cells in lines]
labels = [row["The wait"].replace("`", "") for row in rows]
peers = [re.sub(r",? [\d.]+ m?s$", "", row["Beside"].replace("`", "")) for row in rows]
ratios = [float(row["Faster"].removesuffix("×")) for row in rows]

pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kiln", "font.size": 9})
figure, axes = pyplot.subplots(figsize=(9, 0.3 * len(rows) + 0.9), layout="constrained")
bars = axes.barh(
    labels,
    [ratio - 1 for ratio in ratios],
    left=1,
    color=[AHEAD if ratio >= GOAL else BEHIND for ratio in ratios],
)
notes = [f"{ratio:g}× {peer}" for ratio, peer in zip(ratios, peers, strict=True)]
axes.bar_label(bars, notes, padding=4)
axes.set_xscale("log")
axes.set_xlim(min(1, *ratios), 3 * max(ratios))
axes.set_xticks([1, 2, 5, 10, 20], ["1×", "2×", "5×", "10×", "20×"])
axes.set_xlabel("How many times faster kiln is than its peer (logarithmic)")
axes.minorticks_off()
axes.invert_yaxis()
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(sys.argv[2], metadata={"Date": None, "Creator": None})
