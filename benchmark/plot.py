"""Draw the recorded step times against their floors, for the performance page.

python benchmark/plot.py
"""

import json
from pathlib import Path

from benchmark.record import RESULTS

PLOT = Path(__file__).parents[1] / "docs" / "performance.svg"

# Key -> its label, and the sum of the fastest third-party kernels in ms. benchmark/README.md says how that is found.
STEPS = {
    "decode_1_4k_ms": ("Decode, batch 1, 4k", 9.0),
    "decode_8_4k_ms": ("Decode, batch 8, 4k", 15.9),
    "decode_64_4k_ms": ("Decode, batch 64, 4k", 22.8),
    "decode_64_64k_ms": ("Decode, batch 64, 64k", 25.2),
    "prefill_8k_all_ms": ("Prefill 8k, every row", 387),
}
LEFT, TOP, PITCH, BAR, PER_FLOOR = 165, 44, 46, 17, 220


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def _bar(y: float, ms: float, floor: float, colour: str, name: str) -> str:
    width = ms / floor * PER_FLOOR
    rectangle = f'<rect x="{LEFT}" y="{y:.0f}" width="{width:.0f}" height="{BAR}" fill="{colour}"/>'
    return rectangle + _text(LEFT + width + 6, y + BAR - 4, f"{name} {ms:.3g} ms")


def main() -> None:
    results, height = json.loads((RESULTS / "flash-slice-h100.json").read_text()), TOP + PITCH * len(STEPS)
    shapes = ['<rect width="100%" height="100%" fill="white"/>']
    for index, (key, (label, peers)) in enumerate(STEPS.items()):
        y, floor = TOP + PITCH * index, results["floors"][key]
        shapes.append(_text(LEFT - 8, y + BAR + 4, label, "end"))
        shapes += [_bar(y, results[key], floor, "#1f6feb", "ours"), _bar(y + BAR, peers, floor, "#c4c9d0", "peer sum")]
    x = LEFT + PER_FLOOR
    shapes.append(f'<path d="M{x} {TOP - 12}V{height - 4}" stroke="black" stroke-dasharray="4"/>')
    shapes.append(_text(x, TOP - 18, "the hardware's floor", "middle"))
    frame = f'xmlns="http://www.w3.org/2000/svg" width="780" height="{height}" font-family="sans-serif" font-size="13"'
    PLOT.write_text("\n".join([f"<svg {frame}>", *shapes, "</svg>\n"]))


if __name__ == "__main__":
    main()
