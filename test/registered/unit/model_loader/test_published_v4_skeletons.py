"""The four published DeepSeek-V4 releases, as files full of holes, pass through the loader and `plan`."""

import functools
import re
import tempfile
import unittest
from dataclasses import replace

from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.ranks import RankLayout
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.model_executor.plan_command import plan_for, report
from sgl_engram.model_loader.loader import ModelLoader
from testkit import skeletons
from testkit.registry import nightly_on_cpu, register_cpu_ci
from testkit.skeletons import bf16, fp4
from testkit.tables import stored_bytes, write_sparse
from testkit.tiny_v4 import FLASH, PRO, write_v4_config

register_cpu_ci(est_time=8, suite="base-a-test-cpu")

fp8 = functools.partial(skeletons.fp8, block=128)
H200, ROTARY_BYTES = 140 << 30, 2 * 2**20 * 64 * 4


def floats(at, **shapes):
    return {f"{at}{name}": ("F32", shape) for name, shape in shapes.items()}


def collapse(s, at):
    return floats(at, hc_head_fn=[4, 4 * s.hidden], hc_head_base=[4], hc_head_scale=[1]) | bf16(f"{at}norm", s.hidden)


def compressor(s, at, ratio, dim):
    channels = 2 * dim if ratio == 4 else dim
    tensors = bf16(f"{at}wkv", channels, s.hidden) | bf16(f"{at}wgate", channels, s.hidden) | bf16(f"{at}norm", dim)
    return tensors | floats(at, ape=[ratio, channels])


def block(s, at, ratio=0, hashed=False):
    hidden, middle = s.hidden, 1024 * s.o_groups
    tensors = bf16(f"{at}attn_norm", hidden) | bf16(f"{at}ffn_norm", hidden) | bf16(f"{at}ffn.gate", s.experts, hidden)
    tensors |= bf16(f"{at}attn.q_norm", s.q_rank) | bf16(f"{at}attn.kv_norm", 512)
    tensors |= floats(f"{at}attn.", attn_sink=[s.heads])
    tensors |= (
        {f"{at}ffn.gate.tid2eid": ("I64", [s.vocab, 6])} if hashed else floats(f"{at}ffn.gate.", bias=[s.experts])
    )
    for side in ("attn", "ffn"):
        tensors |= floats(f"{at}hc_{side}_", fn=[24, 4 * hidden], base=[24], scale=[3])
    attention = {"wq_a": (s.q_rank, hidden), "wq_b": (512 * s.heads, s.q_rank), "wkv": (512, hidden)}
    for name, shape in (attention | {"wo_a": (middle, 4096), "wo_b": (hidden, middle)}).items():
        tensors |= fp8(f"{at}attn.{name}", *shape)
    up = (s.expert_width, hidden)
    for name, shape in {"w1": up, "w3": up, "w2": up[::-1]}.items():
        tensors |= fp8(f"{at}ffn.shared_experts.{name}", *shape)
        for expert in range(s.experts):
            tensors |= fp4(f"{at}ffn.experts.{expert}.{name}", *shape)
    if ratio:
        tensors |= compressor(s, f"{at}attn.compressor.", ratio, 512)
    if ratio == 4:
        tensors |= compressor(s, f"{at}attn.indexer.compressor.", 4, 128) | fp8(
            f"{at}attn.indexer.wq_b", 8192, s.q_rank
        )
        tensors |= bf16(f"{at}attn.indexer.weights_proj", 64, hidden)
    return tensors


def draft(s):
    hidden, first = s.hidden, block(s, "mtp.0.")
    if s.draft == "mtp":
        first |= fp8("mtp.0.e_proj", hidden, hidden) | fp8("mtp.0.h_proj", hidden, hidden)
        return [first | bf16("mtp.0.enorm", hidden) | bf16("mtp.0.hnorm", hidden) | collapse(s, "mtp.0.")]
    first |= fp8("mtp.0.main_proj", hidden, 3 * hidden) | bf16("mtp.0.main_norm", hidden)
    last = block(s, "mtp.2.") | collapse(s, "mtp.2.") | bf16("mtp.2.confidence_head.proj", 1, hidden + s.markov_rank)
    for name in ("markov_w1", "markov_w2"):
        last |= bf16(f"mtp.2.markov_head.{name}", s.vocab, s.markov_rank)
    return [first, block(s, "mtp.1."), last]


def shards(s):
    layers = [block(s, f"layers.{index}.", ratio, hashed=index < 3) for index, ratio in enumerate(s.ratios)]
    return [bf16("embed", s.vocab, s.hidden), *layers, bf16("head", s.vocab, s.hidden) | collapse(s, ""), *draft(s)]


def held_bytes(name, size, ranks):
    if name.endswith(".scale") and ".experts." not in name:  # repeated, for blocks of 32 x 32
        size *= 16
    if re.match(r"mtp.*\.(wkv|kv_norm)\.", name):  # a second time, for the backbone's features
        size *= 2
    if name.endswith("tid2eid"):  # as int32
        size //= 2
    return size // ranks if re.search(r"^head\.|attn\.(wq_b|wo_|attn_sink)|experts\.", name) else size


@nightly_on_cpu("test_flashs_preview", "test_pro_0813", "test_pros_preview")
class TestPublishedSkeletons(unittest.TestCase):
    def check(self, shape, totals, ranks, **changes):
        """Returns the state that the model declares, without a draft's."""
        folder, sizes = write_v4_config(self.enterContext(tempfile.TemporaryDirectory()), shape, **changes), {}
        for number, tensors in enumerate(shards(shape), 1):
            write_sparse(folder / f"model-{number:05}.safetensors", tensors)
            sizes |= {name: stored_bytes(*stored) for name, stored in tensors.items()}
        self.assertEqual((len(sizes), sum(sizes.values())), totals)

        drafts = shape.draft == "dspark"
        plain = ServerArgs(model_path=str(folder), load_format="dummy", tp_size=ranks, kernels="portable")
        args = replace(plain, speculative_algorithm="dspark") if drafts else plain
        loader = ModelLoader(ModelConfig.load(args), dummy=False, layout=args.layout(ranks - 1))
        wanted = {name: size for name, size in sizes.items() if drafts or not name.startswith("mtp.")}
        self.assertEqual({part.name for part in loader.parts}, set(wanted))

        plan = plan_for(args, gpu_memory=H200)
        self.assertIn(f"Each GPU, of {ranks}", report(args, plan))
        self.assertGreater(plan.sizes.pages * plan.sizes.page_size, 2**20)
        weights = sum(held_bytes(name, size, ranks) for name, size in wanted.items())
        self.assertEqual(plan.device_bytes["weights"], weights + ROTARY_BYTES)
        return ModelConfig.load(plain).state("bfloat16", RankLayout())

    def assert_state(self, state, per_token, window_bytes):
        self.assertEqual(round(state.page_bytes(128) / 128), per_token)
        self.assertEqual(state.rings[0].layers * 128 * state.rings[0].record.nbytes, window_bytes)

    def test_flash_0731(self):
        self.assert_state(self.check(FLASH, (72_317, 166_878_536_440), ranks=2), 3514, 3_214_336)

    def test_flashs_preview(self):
        self.check(replace(FLASH, draft="mtp"), (69_187, 159_609_485_896), ranks=2, expert_dtype=None)

    def test_pro_0813(self):
        self.assert_state(self.check(PRO, (149_782, 892_727_580_904), ranks=8), 5031, 4_559_872)

    def test_pro_fits_two_machines_of_h100s(self):
        """Its shared expert has 24 blocks, which 16 ranks cannot divide."""
        folder = write_v4_config(self.enterContext(tempfile.TemporaryDirectory()), PRO)
        machines = {"nnodes": 2, "dist_init_addr": "127.0.0.1:5000"}
        plan = plan_for(ServerArgs(model_path=str(folder), tp_size=16, ep_size=16, **machines), gpu_memory=79 << 30)
        self.assertNotIn("expert cache", [use for use, size in plan.device_bytes.items() if size])
        self.assertGreater(plan.tokens, 2**19)

    def test_pros_preview(self):
        self.check(replace(PRO, draft="mtp"), (145_116, 864_704_792_696), ranks=8)


if __name__ == "__main__":
    unittest.main()
