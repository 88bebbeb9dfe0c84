"""Whatever a header or an index holds, it gives the right tensors or one short `StartupError`."""

import json
import os
import random
import tempfile
import tracemalloc
import unittest
from pathlib import Path

import torch
from safetensors.torch import save

from sgl_engram.configs.errors import StartupError
from sgl_engram.layers.weights import Part
from sgl_engram.model_loader.checkpoint import Checkpoint
from sgl_engram.model_loader.headers import INDEX_FILE
from sgl_engram.model_loader.inventory import Inventory
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=4, suite="base-a-test-cpu")

SHARD = "shard.safetensors"
TENSORS = {name: torch.arange(12.0).view(3, 4) + 100 * index for index, name in enumerate("abc")}
SOUND = save(TENSORS, {"format": "pt"})
DATA = SOUND[8 + int.from_bytes(SOUND[:8], "little") :]
HEADER = json.loads(SOUND[8 : -len(DATA)])
INDEX = {"metadata": {"total_size": len(DATA)}, "weight_map": dict.fromkeys(TENSORS, SHARD)}
NAMES = ["", ".", "a", "\0", "\n\x1b[2J", "\ud800", "x" * 5000, "é" * 200, f"./{SHARD}", f"../{SHARD}", "F8_E4M3"]
VALUES = [
    *NAMES,
    None,
    True,
    -1,
    0,
    4,
    48,
    1.5,
    float("nan"),
    2**63,
    10**4000,
    [],
    {},
    [0] * 1000,
    [96, 48],
    [0, 2**61],
]


def shard(header):
    return len(header).to_bytes(8, "little") + header + DATA


def mutated_json(value, draw):
    """One key or value somewhere inside is dropped or replaced."""
    if not isinstance(value, dict | list) or draw.random() < 0.1:
        return draw.choice(VALUES)
    items = list(value.items() if isinstance(value, dict) else enumerate(value))
    at = draw.randrange(len(items))
    (key, inner), kind = items[at], draw.random()
    items[at : at + 1] = (
        [] if kind < 0.1 else [(draw.choice(NAMES), inner)] if kind < 0.2 else [(key, mutated_json(inner, draw))]
    )
    return dict(items) if isinstance(value, dict) else [inner for _, inner in items]


def mutated_bytes(data, draw):
    at = draw.randrange(len(data))
    new = draw.choice([b"", draw.randbytes(1), draw.randbytes(8), b"%d" % draw.randrange(10), b"[" * 5000, b"9" * 5000])
    return data[:at] + new + data[at + draw.choice([len(new), 1, len(data)]) :]


class TestHeaderFuzz(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (self.folder / SHARD).write_bytes(SOUND)
        (self.folder / INDEX_FILE).write_text(json.dumps(INDEX))

    def refusal(self):
        parts = [Part.share(name, "matrix", torch.empty(3, 4)) for name in TENSORS]
        try:
            checkpoint = Checkpoint(self.folder, False)
            checkpoint.check(Inventory.of(parts, ()))
            checkpoint.fill(parts)
        except StartupError as error:
            self.assertLess(len(str(error).encode()), 2000)
            self.assertTrue(str(error).replace("\n  ", "").isprintable(), ascii(error))
            self.assertIn(str(self.folder), str(error))
            return str(error)
        self.assertTrue(all(part.destination.equal(TENSORS[part.name]) for part in parts))
        return None

    def fuzz(self, file, damaged):
        draw, refused = random.Random(0), 0
        for _ in range(300):
            (self.folder / file).write_bytes(damaged(draw))
            refused += self.refusal() is not None
        self.assertGreater(refused, 100)

    def test_headers(self):
        self.fuzz(SHARD, lambda draw: shard(json.dumps(mutated_json(HEADER, draw)).encode()))
        self.fuzz(SHARD, lambda draw: shard(mutated_bytes(json.dumps(HEADER).encode(), draw)))
        self.fuzz(SHARD, lambda draw: draw.randbytes(draw.randrange(9)).ljust(8, b"\0") + SOUND[8:])

    def test_indexes(self):
        self.fuzz(INDEX_FILE, lambda draw: json.dumps(mutated_json(INDEX, draw)).encode())
        self.fuzz(INDEX_FILE, lambda draw: mutated_bytes(json.dumps(INDEX).encode(), draw))

    def test_huge_files_and_pipes_are_not_read(self):
        (self.folder / SHARD).write_bytes((2**32).to_bytes(8, "little"))
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        for file, cause in [(SHARD, "header too large"), (INDEX_FILE, "is larger than 32.00 MiB")]:
            os.truncate(self.folder / file, 2**33)
            self.assertRegex(self.refusal(), f"{file} .*{cause}")
        self.assertLess(tracemalloc.get_traced_memory()[1], 1 << 20)
        for file in (INDEX_FILE, SHARD):
            (self.folder / INDEX_FILE).unlink()
            os.mkfifo(self.folder / (file if file == INDEX_FILE else "pipe.safetensors"))
            self.assertIn("is not a file", self.refusal())


if __name__ == "__main__":
    unittest.main()
