"""Draws the first row of ratios in docs/performance.md: python benchmarks/chart.py"""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
WORKLOADS = ("single", "batch16", "prefill", "agent", "json8")
LEFT, UNIT, TOP, STEP = 80, 95, 50, 30

table = (DOCS / "performance.md").read_text().split("\n### ")[1]
_, model, *cells = next(line for line in table.splitlines() if "×" in line).split("|")
rows = [
    (name, re.findall(r"[\d.]+", cell)[0]) for name, cell in zip(WORKLOADS, cells, strict=False)
]
bottom = TOP + STEP * len(rows)
shapes = [f'<text x="{LEFT}" y="24">{model.strip()}: times as fast as llama.cpp.</text>']
for index, (name, ratio) in enumerate(rows):
    y, width = TOP + index * STEP, float(ratio) * UNIT
    shapes += [
        f'<text x="{LEFT - 8}" y="{y + 15}" text-anchor="end">{name}</text>',
        f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="20" fill="#2f6f9f"/>',
        f'<text x="{LEFT + 6}" y="{y + 15}" fill="#fff">{ratio}×</text>',
    ]
shapes += [
    f'<path d="M{LEFT + UNIT} {TOP - 8}V{bottom}" stroke="#111" stroke-dasharray="3"/>',
    f'<text x="{LEFT + UNIT}" y="{bottom + 16}" text-anchor="middle">llama.cpp</text>',
]
(DOCS / "speed.svg").write_text(
    f'<svg xmlns="http://www.w3.org/2000/svg" width="560" height="{bottom + 30}" '
    'font-family="sans-serif" font-size="14">\n<rect width="100%" height="100%" fill="#fff"/>\n'
    + "\n".join(shapes)
    + "\n</svg>\n"
)
