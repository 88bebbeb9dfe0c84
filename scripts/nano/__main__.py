"""Trains v41-nano on a GPU, and writes it in the published format."""

import argparse
import logging
from pathlib import Path

import torch

from scripts.nano.checkpoint import first_value, write_untrained, write_weights
from scripts.nano.corpus import Corpus, build_tokenizer
from scripts.nano.student import Student
from scripts.nano.training import Trainer

STEPS = 1136
BATCH = 16


def make(folder: Path, seed: int, steps: int, batch: int, device: torch.device) -> None:
    write_untrained(folder, build_tokenizer(seed))
    batches = torch.from_numpy(Corpus(folder).rows(steps * batch, seed + 1)).unflatten(0, (steps, batch)).to(device)
    student = Student(folder, device)
    torch.manual_seed(seed)
    torch.backends.cuda.matmul.allow_tf32 = True
    weights = {name: first_value(name, value.shape).to(device) for name, value in sorted(student.weights.items())}
    with device:
        weights = Trainer(student, weights).train(batches)
    write_weights(folder, weights)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.nano", description=__doc__)
    parser.add_argument("folder", type=Path, help="an empty or missing folder")
    parser.add_argument("--seed", type=int, default=41)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--batch", type=int, default=BATCH, help="rows in a step")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="a CPU takes seconds for each step")
    args = parser.parse_args()
    if min(args.steps, args.batch) < 1 or args.seed < 0:
        parser.error("--steps and --batch must be positive, and --seed not negative")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU; --device cpu works, but takes hours")
    args.folder.mkdir(parents=True, exist_ok=True)
    if any(args.folder.iterdir()):
        parser.error(f"{args.folder} is not empty")
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    make(args.folder, args.seed, args.steps, args.batch, torch.device(args.device))


if __name__ == "__main__":
    main()
