"""The published checkpoint's names and shapes, as files full of holes, pass through the loader without allocating."""

import re
import resource
import shutil
import tempfile
import unittest
from pathlib import Path

from benchmark.slice_config import PUBLISHED
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.model_executor.plan_command import plan_for
from sgl_engram.model_loader.loader import ModelLoader
from testkit.registry import register_cpu_ci
from testkit.skeletons import bf16, fp4, fp8
from testkit.tables import stored_bytes, write_sparse

register_cpu_ci(est_time=25, suite="base-a-test-cpu")

HIDDEN, VOCABULARY, CONTEXT = 5120, 129280, 4096
ROTARY_BYTES = 2 * CONTEXT * 64 * 4
DIVIDED = ("head.", ".attn.wq_b.", ".attn.wo_", ".attn_sink", "experts.")


def block(at, experts):
    tensors = bf16(f"{at}.attn_norm", HIDDEN) | bf16(f"{at}.ffn_norm", HIDDEN) | bf16(f"{at}.ffn.gate", experts, HIDDEN)
    tensors |= bf16(f"{at}.attn.q_norm", 1280) | bf16(f"{at}.attn.kv_norm", 512)
    floats = {"attn.attn_sink": [64], "ffn.gate.bias": [experts], "ffn.gate.bias_vl": [experts]}
    for side in ("attn", "ffn"):
        floats |= {f"hc_{side}_fn": [24, 20480], f"hc_{side}_base": [24], f"hc_{side}_scale": [3]}
    tensors |= {f"{at}.{name}": ("F32", shape) for name, shape in floats.items()}
    attention = {"wq_a": (1280, HIDDEN), "wq_b": (32768, 1280), "wkv": (512, HIDDEN), "wo_a": (8192, 4096)}
    for name, shape in (attention | {"wo_b": (HIDDEN, 8192)}).items():
        tensors |= fp8(f"{at}.attn.{name}", *shape)
    for name, shape in {"w1": (2304, HIDDEN), "w3": (2304, HIDDEN), "w2": (HIDDEN, 2304)}.items():
        tensors |= fp8(f"{at}.ffn.shared_experts.{name}", *shape)
        for expert in range(experts):
            tensors |= fp4(f"{at}.ffn.experts.{expert}.{name}", *shape)
    return tensors


def layer(index):
    tensors, at = block(f"layers.{index}", 384), f"layers.{index}.attn"
    if index in (2, 8, 14, 20):
        tensors |= bf16(f"{at}.compressor.wkv", 512, HIDDEN) | bf16(f"{at}.compressor.norm", 512)
        tensors |= bf16(f"{at}.indexer.wk", 128, 512) | bf16(f"{at}.indexer.k_norm", 128)
    if index in (2, 8, 14):
        tensors |= bf16(f"{at}.compressor.wgate", 512, HIDDEN)
    if index in (2, 8, 14, 20, 24, 28, 32, 36):
        tensors |= fp8(f"{at}.indexer.wq_b", 4096, 1280) | bf16(f"{at}.indexer.weights_proj", 32, HIDDEN)
    return tensors


def engram(index, rows):
    at = f"layers.{index}.engram"
    table = {f"{at}.embed.weight": ("F8_E4M3", [rows, 256]), f"{at}.embed.scale": ("F8_E8M0", [rows, 8])}
    return table | fp8(f"{at}.wkv", 25600, 6144) | {f"{at}.{side}_weight": ("BF16", [4, HIDDEN]) for side in "qk"}


def vision():
    tensors = bf16("vision.patch_embed.proj", 1024, 588, bias=True) | bf16("vision.norm", 1024)
    for at in (f"vision.blocks.{index}" for index in range(32)):
        tensors |= bf16(f"{at}.norm1", 1024) | bf16(f"{at}.norm2", 1024)
        tensors |= bf16(f"{at}.attn.wqkv", 3072, 1024, bias=True) | bf16(f"{at}.attn.wo", 1024, 1024, bias=True)
        tensors |= bf16(f"{at}.mlp.w1", 5632, 1024) | bf16(f"{at}.mlp.w2", 1024, 2816)
    tensors |= bf16("aligner.w1", HIDDEN, 9216, bias=True) | bf16("aligner.w2", HIDDEN, HIDDEN, bias=True)
    return tensors | {f"image_{mark}": ("BF16", [HIDDEN]) for mark in ("start", "newline", "end")}


def shards():
    first, middle, last = (block(f"mtp.{stage}", 128) for stage in range(3))
    first |= fp8("mtp.0.main_proj", HIDDEN, 15360) | bf16("mtp.0.main_norm", HIDDEN)
    last |= bf16("mtp.2.norm", HIDDEN) | bf16("mtp.2.confidence_head.proj", 1, 5376)
    last |= bf16("mtp.2.markov_head.embed", VOCABULARY, 256) | bf16("mtp.2.markov_head.head", VOCABULARY, 256)
    ends = bf16("embed", VOCABULARY, HIDDEN), bf16("head", VOCABULARY, HIDDEN) | bf16("norm", HIDDEN)
    tables = engram(1, 384_006_168), engram(14, 384_016_682)
    return [vision(), ends[0], *map(layer, range(40)), ends[1], first, middle, last, *tables]


class TestPublishedSkeleton(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder, cls.sizes = Path(cls.enterClassContext(tempfile.TemporaryDirectory())), {}
        shutil.copy(PUBLISHED, cls.folder / "config.json")
        for number, tensors in enumerate(shards(), 1):
            write_sparse(cls.folder / f"model-{number:05}-of-00048.safetensors", tensors)
            cls.sizes |= {name: stored_bytes(*stored) for name, stored in tensors.items()}

    def test_it_has_the_published_totals(self):
        self.assertEqual((len(self.sizes), sum(self.sizes.values())), (96_085, 510_286_023_000))

    def check(self, ranks, skipped, **flags):
        flags |= {"tp_size": ranks, "context_length": CONTEXT, "kernels": "portable", "load_format": "dummy"}
        args, peak = (
            ServerArgs(model_path=str(self.folder), **flags),
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        )
        parts = ModelLoader(ModelConfig.load(args), dummy=False, layout=args.layout(ranks - 1)).parts
        self.assertLess(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak, 1 << 20)  # KiB

        wanted = {name: size for name, size in self.sizes.items() if not name.startswith(skipped)}
        self.assertEqual({part.name for part in parts}, set(wanted))
        tables = sum(size for name, size in wanted.items() if ".engram.embed." in name)
        divided = [name for name in wanted if "_head." not in name and any(mark in name for mark in DIVIDED)]
        divided = sum(wanted[name] for name in divided if not name.startswith("vision."))
        weights = sum(wanted.values()) - tables - divided + divided // ranks
        if "mtp." not in skipped:  # the draft keeps its window projections a second time, for the backbone's features
            weights += sum(size for name, size in wanted.items() if re.match(r"mtp.*\.(wkv|kv_norm)\.", name))
        planned = plan_for(args, gpu_memory=2**40).device_bytes
        self.assertEqual((planned["weights"], planned["tables"]), (weights + ROTARY_BYTES, tables // ranks))
        read = sum(part.destination.nbytes for part in parts)
        self.assertAlmostEqual(read, weights + tables // ranks, delta=2 * 264)  # a table's rows may not divide evenly

    def test_one_rank_with_every_tensor(self):
        self.check(1, (), speculative_algorithm="dspark")

    def test_four_ranks_without_the_draft(self):
        self.check(4, ("mtp.",))

    def test_eight_ranks_for_text_only(self):
        self.check(8, ("mtp.", "vision.", "aligner.", "image_"), language_only=True)


if __name__ == "__main__":
    unittest.main()
