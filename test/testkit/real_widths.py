"""A few layers at the published widths, with one of each kind of layer and random weights."""

import json
import shutil
import tempfile
from pathlib import Path

from testkit.kernels import DEVICE

import torch
from safetensors.torch import save_file

from benchmark.slice_config import write_config, write_v4_config
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.ranks import RankLayout
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.layers.weights import Part
from sgl_engram.model_loader.loader import ModelLoader
from sgl_engram.model_loader.random_weights import RandomWeights
from sgl_kernel_ext.ops import Ops
from testkit.fixtures import TINY_CHECKPOINT
from testkit.in_process import InProcess
from testkit.op_cases import hardened, spread_scales

# As changes to the slice of V4-Flash.
V4_LAYERS = {
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128, 0],
    "num_hash_layers": 1,
    "n_routed_experts": 8,
    "dspark_target_layer_ids": [0, 1, 2],
}
V4_PRO_LAYERS = V4_LAYERS | {
    "hidden_size": 7168,
    "q_lora_rank": 1536,
    "num_attention_heads": 128,
    "o_groups": 16,
    "moe_intermediate_size": 3072,
    "index_topk": 1024,
}

_STORED = {"fp8 codes": torch.float8_e4m3fn, "table codes": torch.float8_e4m3fn, "fp4 codes": torch.int8}


def write_real_widths(folder, experts=8, **changes):
    write_config(
        Path(folder),
        num_hidden_layers=4,
        compress_ratios=[0, 2, 1, 1],
        kv_source_layer_ids=[1, 2],
        index_source_layer_ids=[1, 2, 3],
        candidate_source_layer_id=2,
        engram_layer_ids=[1],
        engram_vocab_size=10_000,
        n_routed_experts=experts,
        num_nextn_predict_layers=1,
        dspark_target_layer_ids=[1, 2, 3],
        dspark_n_routed_experts=min(experts // 2, 8),
        **changes,
    )


def dummy_tensors(config):
    """The weights that `--load-format dummy` makes, as a checkpoint would hold them."""
    tensors, source = {}, RandomWeights(torch.device(DEVICE))
    for part in ModelLoader(config, True, RankLayout()).parts:
        packed = part.destination.dtype == torch.uint8
        dtype = torch.uint8 if packed else torch.float32 if part.precise else torch.bfloat16
        tensor = torch.empty(part.shape, dtype=dtype, device=DEVICE)
        source.fill([Part(part.name, part.role, tensor, part.shape, part.origin, part.precise)])
        tensors[part.name] = tensor.cpu().view(_STORED.get(part.role, torch.float8_e8m0fnu) if packed else dtype)
    return tensors


def write_real_files(folder, experts, **flags):
    """A checkpoint of what a server with these flags reads. It has v41-tiny's vocabulary, so it is mostly experts."""
    tiny = json.loads((TINY_CHECKPOINT / "config.json").read_text())["text_config"]
    vocabulary = ("vocab_size", "engram_compressed_vocab_size", "engram_pad_token_id", "dspark_noise_token_id")
    write_real_widths(folder, experts, **{key: tiny[key] for key in vocabulary})
    shutil.copyfile(TINY_CHECKPOINT / "tokenizer.json", Path(folder) / "tokenizer.json")
    args = ServerArgs(model_path=str(folder), load_format="dummy", language_only=True, **flags)
    save_file(dummy_tensors(ModelConfig.load(args)), Path(folder) / "model.safetensors")


def real_widths(wrap_ops=None, experts=8, **flags):
    with tempfile.TemporaryDirectory() as folder:
        write_real_widths(folder, experts)
        return InProcess(
            folder, wrap_ops, load_format="dummy", language_only=True, **{"max_total_tokens": 32768} | flags
        )


def v4_slice(changes, wrap_ops=None, **flags):
    with tempfile.TemporaryDirectory() as folder:
        write_v4_config(Path(folder), **changes)
        return InProcess(folder, wrap_ops, load_format="dummy", **{"max_total_tokens": 32768} | flags)


def with_hard_values(ops):
    """Ops that give `ops` what the published model has and random weights lack.

    Scales span ten binades, half the experts' weights are positive, some rows are all positive and others have
    massive values, and attention logits reach about 100.
    """

    def prepare_fp8(weight):
        weight.scales.copy_(spread_scales(weight.scales.amax().expand_as(weight.scales) + 1, 10))
        return ops.prepare_fp8(weight)

    def prepare_experts(weight):
        weight.scales.copy_(spread_scales(weight.scales.amax().expand_as(weight.scales), 10))
        weight.codes[::2] &= 0x77
        return ops.prepare_experts(weight)

    def attend_and_project(q, *rest):
        sharp = q * (25 * q.float().square().mean(-1, keepdim=True).rsqrt()).to(q.dtype)
        return ops.attend_and_project(sharp, *rest)

    changed = {"prepare_fp8": prepare_fp8, "prepare_experts": prepare_experts, "attend_and_project": attend_and_project}
    changed["experts"] = lambda x, *rest: ops.experts(hardened(x), *rest)
    changed["linear"] = lambda x, weight: ops.linear(hardened(x), weight)
    return Ops(vars(ops) | changed, ops.providers)
