"""The ways to say how hard a model should think, in a request or in a flag."""

import re

EFFORT_NAMES = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def parse_effort(value: str | float) -> str | int:
    """One of the names, or 1 to 100. Raises ValueError for anything else."""
    text = str(value).strip().lower()
    if text in EFFORT_NAMES:
        return text
    if re.fullmatch(r"[1-9][0-9]?|100", text):
        return int(text)
    if re.fullmatch(r"0|0?\.[0-9]+", text) and float(text) <= 0.99:
        return max(round(float(text) * 100), 1)
    raise ValueError(f"choose from {', '.join(EFFORT_NAMES)}, an integer from 1 to 100 or a fraction from 0 to 0.99")
