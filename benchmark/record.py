"""The file of current figures, which each benchmark updates with its own."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path

RESULTS = Path(__file__).with_name("results") / "flash-slice-h100.json"


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    made.add_argument("--output", type=Path, default=RESULTS, help="the JSON file to update")
    return made


def record(file: Path, figures: Mapping[str, object]) -> None:
    figures = {key: round(value, 3) if isinstance(value, float) else value for key, value in figures.items()}
    for key, value in figures.items():
        print(f"{key}: {value}", flush=True)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | figures, indent=2) + "\n")
