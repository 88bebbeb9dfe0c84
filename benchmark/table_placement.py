"""Compare the Engram tables' placements on flash-slice, and hold the memory plan against the measured peak.

python -m benchmark.table_placement FOLDER [--output FILE]

FOLDER is on the disk to be measured, and gets 16 GiB of random tables unless it has them. The other weights are made
once, and each placement's tables are put into that one model in turn.
"""

import dataclasses
import json
import logging
import mmap
import os
import resource
import statistics
import time
import types
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmark import steps
from benchmark.record import parser, record
from benchmark.slice_config import write_config
from sgl_engram.batch.schedule_batch import ScheduleBatch
from sgl_engram.configs.deepseek_v41 import DeepseekV41Config
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.configs.table_placement import Placement
from sgl_engram.layers.engram.tables.placement import load_table
from sgl_engram.layers.engram.tables.readers import Table
from sgl_engram.layers.weights import Part, Weights
from sgl_engram.model_executor.startup import start_runner
from sgl_engram.model_loader.checkpoint import Checkpoint
from sgl_engram.model_loader.random_weights import RandomWeights
from sgl_engram.models.deepseek_v41.model import DeepseekV41
from sgl_kernel_ext.formats import Q8

PLACEMENTS: tuple[Placement, ...] = ("file", "gpu", "shared", "per_rank")
GIB = 2**30
CONTEXT, CHUNK, LONGEST = 4096, 8192, 65536
DECODE_STEPS = {1: 40, 64: 15}  # by batch size
PREFILL_ROUNDS = 4
SAMPLE_BYTES, PIECE_BYTES, READERS = GIB, 32 << 20, 8  # of the cold reads


def write_tables(folder: Path, family: DeepseekV41Config) -> None:
    """A file for each table, holding nothing else."""

    def write(layer: int, rows: int) -> None:
        name, width, file = f"layers.{layer}.engram.embed", family.engram_head_dim, folder / f"{layer}.safetensors"
        if file.exists():
            return
        codes, scales = (torch.empty(1 << 17, size, dtype=torch.uint8) for size in (width, width // Q8.block))
        parts = [Part.share(name, "table codes", codes), Part.share(name, "table scales", scales)]
        RandomWeights(codes.device).fill(parts)
        ends = [0, rows * width, rows * Q8.record_bytes(width)]
        entries = {
            f"{name}.weight": {"dtype": "F8_E4M3", "shape": [rows, width], "data_offsets": ends[:2]},
            f"{name}.scale": {"dtype": "F8_E8M0", "shape": [rows, scales.shape[1]], "data_offsets": ends[1:]},
        }
        header = json.dumps(entries).encode().ljust(1024)
        with file.with_suffix(".partial").open("wb") as stream:
            stream.write(len(header).to_bytes(8, "little") + header)
            for block in (codes, scales):
                stream.writelines(block[: rows - first].numpy().data for first in range(0, rows, len(block)))
            stream.flush()
            os.fsync(stream.fileno())
        file.with_suffix(".partial").rename(file)

    with ThreadPoolExecutor() as threads:
        list(threads.map(write, family.engram_layer_ids, family.engram_num_embeddings))


def fill_page_cache(folder: Path) -> None:
    def read(file: Path) -> None:
        piece = bytearray(PIECE_BYTES)
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(piece):
                pass

    with ThreadPoolExecutor() as threads:
        list(threads.map(read, folder.glob("*.safetensors")))


def gib_read() -> float:
    """From the disk, by this process so far."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512 / GIB


class Bench:
    def __init__(self, folder: Path) -> None:
        args = ServerArgs(
            model_path=str(write_config(folder)),
            load_format="dummy",
            language_only=True,
            max_running_requests=64,
            max_total_tokens=64 * (LONGEST + 512),
        )
        self.config = ModelConfig.load(args)
        assert isinstance(self.config.family, DeepseekV41Config)
        self.family = self.config.family
        self._free_before = torch.cuda.mem_get_info()[0]
        with ThreadPoolExecutor(1) as background:  # nothing is timed until both are done
            written = background.submit(write_tables, folder, self.family)
            self.runner, self.plan = start_runner(args, self.config)
            self.memory_gib = self._memory()
            written.result()
        # The real one would keep the model's own tables on the GPU, where others need the room.
        self.runner.updater = types.SimpleNamespace(check_files=lambda: None)  # type: ignore[assignment]
        self.checkpoint = Checkpoint(folder, pinned=True)

    def _memory(self) -> dict[str, float]:
        """After the hungriest steps. The allocator gives nothing back, so an unshared GPU then shows the peak."""
        runner, vocab_size = self.runner, self.config.vocab_size
        steps.fill_caches(runner.pools)
        torch.cuda.empty_cache()
        whole = next(steps.prefills(runner, vocab_size, LONGEST, "off")).spans[0]
        late = ScheduleBatch(prefills=[dataclasses.replace(whole, start=LONGEST - CHUNK)])
        steps.launch(runner, next(steps.prefills(runner, vocab_size, CHUNK, "exact")))
        steps.launch(runner, late)
        steps.launch(runner, next(steps.decodes(runner, vocab_size, 64, CONTEXT)))
        torch.cuda.synchronize()
        peak = self._free_before - torch.cuda.mem_get_info()[0]
        figures = {"planned": sum(self.plan.device_bytes.values()), "peak": peak, "torch": torch.cuda.memory_reserved()}
        return {name: count / GIB for name, count in figures.items()}

    def load(self, placement: Placement) -> list[Table]:
        """Only `file` is shown the files, since `per_rank` would empty the page cache for all that follows."""
        runner, family, source = self.runner, self.family, self.checkpoint
        files = source if placement == "file" else None
        weights = Weights(source, runner.ops, runner.pools.device, torch.bfloat16, runner.parallel, placement, files)
        return [
            load_table(weights / "layers" / layer / "engram", "embed", rows, family.engram_head_dim)
            for layer, rows in zip(family.engram_layer_ids, family.engram_num_embeddings, strict=True)
        ]

    def use(self, tables: list[Table], graphs: bool) -> None:
        runner = self.runner
        assert isinstance(runner.model, DeepseekV41)
        runner.model.engram_tables = dict(zip(self.family.engram_layer_ids, tables, strict=True))
        for layer in runner.model._layers:
            if layer.engram:
                vars(layer.engram).pop("table", None)  # frees the model's own
        runner.decode_graphs = None
        if graphs:
            runner.capture_graphs(list(DECODE_STEPS), [])

    def decode_ms(self, size: int) -> float:
        batches = steps.decodes(self.runner, self.config.vocab_size, size, CONTEXT)
        return steps.median_ms(self.runner, batches, DECODE_STEPS[size])

    def prefill_ms(self) -> float:
        """Of one prompt of fresh tokens, on an idle GPU."""
        batch = next(steps.prefills(self.runner, self.config.vocab_size, CHUNK, "exact"))
        torch.cuda.synchronize()
        start = time.perf_counter()
        steps.launch(self.runner, batch)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3

    def compare(self, placed: dict[str, list[Table]]) -> Iterator[tuple[str, dict[str, float]]]:
        """Prefills take turns, since the GPU's clock sinks as it warms. The first rounds map the file's pages."""
        prefills: dict[str, list[float]] = {name: [] for name in placed}
        for name in ["file"] * PREFILL_ROUNDS + [*placed] * PREFILL_ROUNDS:
            self.use(placed[name], graphs=False)
            prefills[name].append(self.prefill_ms())
        yield "prefill_8k_ms", {name: statistics.median(times[-PREFILL_ROUNDS:]) for name, times in prefills.items()}
        yield (
            "file_first_prefills_8k_ms",
            {str(index): ms for index, ms in enumerate(prefills["file"][:PREFILL_ROUNDS])},
        )
        decodes = {}
        for name, tables in placed.items():
            self.use(tables, graphs=True)
            decodes[name] = {size: self.decode_ms(size) for size in DECODE_STEPS}
        for size in DECODE_STEPS:
            yield f"decode_{size}_ms", {name: times[size] for name, times in decodes.items()}

    def cold(self) -> Iterator[tuple[str, dict[str, float]]]:
        """With an empty page cache. The kernel keeps mapped pages, so no table may be left in the files."""
        self.use(self.load("file"), graphs=True)
        self.checkpoint.drop_cache()
        yield "cold_read_gb_per_s", {"disk": self._disk_rate(), "loader": self._loader_rate()}
        self.checkpoint.drop_cache()
        before = gib_read()
        yield "file_cold_decode_ms", {str(size): self.decode_ms(size) for size in DECODE_STEPS}
        yield "file_cold_prefill_ms", {str(CHUNK): self.prefill_ms()}
        yield "file_cold_read_gib", {"disk": gib_read() - before}

    def _disk_rate(self) -> float:
        """Past the page cache, from the last table's file."""
        file = self.config.path / f"{self.family.engram_layer_ids[-1]}.safetensors"
        descriptor, start = os.open(file, os.O_RDONLY | os.O_DIRECT), time.perf_counter()
        with ThreadPoolExecutor(READERS) as threads:
            offsets = range(0, SAMPLE_BYTES, PIECE_BYTES)
            count = sum(threads.map(lambda at: os.preadv(descriptor, [mmap.mmap(-1, PIECE_BYTES)], at), offsets))
        os.close(descriptor)
        return count / (time.perf_counter() - start) / 1e9

    def _loader_rate(self) -> float:
        """To the GPU, from the first table's file."""
        family = self.family
        name, width = f"layers.{family.engram_layer_ids[0]}.engram.embed.weight", family.engram_head_dim
        codes = torch.empty(SAMPLE_BYTES // width, width, dtype=torch.uint8, device=self.runner.pools.device)
        start = time.perf_counter()
        self.checkpoint.fill([Part(name, "table codes", codes, (family.engram_num_embeddings[0], width), (0, 0))])
        return SAMPLE_BYTES / (time.perf_counter() - start) / 1e9


def measure(bench: Bench) -> Iterator[tuple[str, dict[str, float]]]:
    yield "memory_gib", bench.memory_gib
    placed: dict[str, list[Table]] = {}
    seconds: dict[str, float] = {}
    fill_page_cache(bench.config.path)
    for placement in PLACEMENTS:
        start = time.perf_counter()
        placed[placement] = bench.load(placement)
        seconds[placement] = time.perf_counter() - start
        bench.use(placed[placement], graphs=False)  # the first frees the GPU memory of the model's own tables
    yield "warm_load_s", seconds
    fill_page_cache(bench.config.path)  # again, since some machines let go of it early
    before = gib_read()
    yield from bench.compare(placed)
    yield "file_warm_read_gib", {"disk": gib_read() - before}
    placed.clear()
    yield from bench.cold()


def main() -> None:
    command = parser(__doc__, "table-placement")
    command.add_argument("folder", type=Path)
    options = command.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    record(options.output, {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__})
    for key, figures in measure(Bench(options.folder)):
        record(options.output, {key: {name: round(value, 3) for name, value in figures.items()}})


if __name__ == "__main__":
    main()
