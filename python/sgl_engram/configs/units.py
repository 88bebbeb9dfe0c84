"""Amounts of memory, as people read and write them."""

import re
from collections.abc import Mapping

_UNITS = {"mb": 10**6, "gb": 10**9, "tb": 10**12, "mib": 2**20, "gib": 2**30, "tib": 2**40}


def show_bytes(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**27 else f"{count / 2**20:.2f} MiB"


def show_uses(uses: Mapping[str, int]) -> str:
    return ", ".join(f"{use} {show_bytes(count)}" for use, count in uses.items() if count)


def parse_bytes(text: str) -> int:
    amount = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) *([mgt]i?b)", text.strip().lower())
    if amount is None:
        raise ValueError(f"{text!r} is not an amount of memory such as 141GB or 79.6GiB")
    return int(float(amount[1]) * _UNITS[amount[2]])
