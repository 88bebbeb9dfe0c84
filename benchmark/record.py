"""The files of current figures, one for each kind of card, which each benchmark updates with its own."""

import argparse
import json
import re
from collections.abc import Mapping
from pathlib import Path

import torch

RESULTS = Path(__file__).with_name("results")


def card_name(device_name: str) -> str:
    """Without its maker and its memory: "NVIDIA H100 80GB HBM3" is h100, and "NVIDIA H100 PCIe" h100-pcie."""
    words = re.findall(r"[a-z0-9]+", device_name.lower())
    return "-".join(word for word in words if not re.fullmatch(r"nvidia|geforce|\d+gb|hbm\w*", word))


def this_card() -> str:
    return card_name(torch.cuda.get_device_name()) if torch.cuda.is_available() else "cpu"


def parser(description: str | None, name: str = "flash-slice", card: str | None = None) -> argparse.ArgumentParser:
    """`card` is for a benchmark that leaves this machine's GPU alone."""
    file = RESULTS / f"{name}-{card or this_card()}.json"
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    made.add_argument("--output", type=Path, default=file, help=f"the JSON file to update [{file.name}]")
    return made


def record(file: Path, figures: Mapping[str, object]) -> None:
    figures = {key: round(value, 3) if isinstance(value, float) else value for key, value in figures.items()}
    for key, value in figures.items():
        print(f"{key}: {value}", flush=True)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | figures, indent=2) + "\n")
