"""Draw speed.png from the table under "Against other solvers" in performance.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS_DIRECTORY = Path(__file__).parent
PEER_COLOURS = {"a vmapped JAX solver": "#2a6fb0", "hand-derived Numba": "#c8702a"}

page = (DOCS_DIRECTORY / "performance.md").read_text()
section = page.split("## Against other solvers\n")[1].split("\n## ")[0]
rows = re.findall(r"^\| (\w+) \| ([\d,]+) \| ([\d.]+)x \| (?:([\d.]+)x)?", section, re.M)
names = [f"{name}, {rate} fits/s" for name, rate, *_ in rows]
figure = Figure((8, 2.8), dpi=120, layout="constrained")
panels = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
for ax, (peer, colour), speedups in zip(panels, PEER_COLOURS.items(), list(zip(*rows))[2:]):
    bars = ax.barh(names, [float(speedup or 0) for speedup in speedups], 0.6, color=colour)
    labels = [f"{speedup}x" if speedup else "no such peer" for speedup in speedups]
    ax.bar_label(bars, labels, padding=3)
    ax.set_title(f"Against {peer}", loc="left", fontsize=11)
    ax.set(xticks=[], xmargin=0.2)
    ax.tick_params(length=0)
    ax.spines[["top", "right", "bottom"]].set_visible(False)
panels[0].invert_yaxis()
figure.savefig(DOCS_DIRECTORY / "speed.png")
