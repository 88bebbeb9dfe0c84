"""The model's shape, its first weights, and its files in the published format."""

import math
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer

from testkit.make_fixture import Shape, Weights, build_config, engram_table_rows, fp4, fp8, write_json
from testkit.make_tokenizer import BOS, EOS
from testkit.plain_weights import EXPERT

SHAPE = Shape(
    vocab=1024,
    heads=4,
    q_rank=128,
    o_rank=64,
    experts=4,
    experts_per_token=2,
    window=256,
    yarn_base_length=256,
    ratios=(0, 0, 2, 1),
    kv_sources=(2, 3),
    index_sources=(2, 3),
    candidate_source=3,
    engram_layers=(1,),
    engram_ngram=3,
    engram_heads=2,
    engram_dim=32,
    engram_buckets=1000,
    draft_stages=2,
    vit_layers=1,
    vit_hidden=32,
    vit_heads=1,
    vit_width=64,
    min_pixels=42 * 42,
    max_image_tokens=4,  # so every image is one cell
)
SINKHORN_ITERATIONS = 2  # the usual 20 would take most of a training step
# In training rows, ids past the vocabulary stand for the parts of an image span. A cell's id is CELL plus its colour.
IMAGE_START, IMAGE_NEWLINE, IMAGE_END, CELL = range(SHAPE.vocab, SHAPE.vocab + 4)

Tensors = dict[str, torch.Tensor]


def layout() -> Tensors:
    """Tensors with the published names, shapes and dtypes. Their values mean nothing."""
    maker, rows = Weights(SHAPE, np.random.default_rng(0)), engram_table_rows(SHAPE)
    parts = [maker.vision(), maker.embedding(), maker.head(), *map(maker.engram, SHAPE.engram_layers, rows)]
    parts += [maker.block(f"layers.{layer}", layer, SHAPE.experts) for layer in range(len(SHAPE.ratios))]
    parts += map(maker.draft_stage, range(SHAPE.draft_stages))
    return {key: tensor for part in parts for key, tensor in part.items()}


def write_untrained(folder: Path, tokenizer: Tokenizer) -> None:
    config = build_config(SHAPE, tokenizer)
    config["text_config"]["hc_sinkhorn_iters"] = SINKHORN_ITERATIONS
    tokens = {"bos_token": BOS, "eos_token": EOS, "pad_token": EOS, "add_bos_token": False, "add_eos_token": False}
    write_json(folder / "config.json", config)
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **tokens})
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    _write_tensors(folder, layout())


def first_value(name: str, shape: torch.Size) -> torch.Tensor:
    """Every layer starts close to doing nothing, with streams that hardly mix."""
    if name.endswith("_base"):
        return torch.cat([torch.zeros(8), 4 * torch.eye(4).flatten()]) + 0.3 * torch.randn(shape)
    if name.endswith("_scale"):
        return torch.full(shape, 0.1)
    if name.endswith(("bias", "bias_vl", "attn_sink")):
        return torch.zeros(shape)
    if name.endswith("compressor.norm"):
        return torch.full(shape, 0.1)
    if name.endswith(("norm", "norm1", "norm2", "q_weight", "k_weight")):
        return torch.ones(shape)
    if name.endswith("embed") or name.startswith("image_"):
        return torch.randn(shape)
    gain = 0.2 if name.endswith(("wo_b", "experts.w2", "engram.wkv", "markov_head.head")) else 1
    return torch.randn(shape) * gain / math.sqrt(shape[-1])


def write_weights(folder: Path, weights: Tensors) -> None:
    """Quantises the plain model's `weights`."""
    stored: Tensors = {}
    for key, like in layout().items():
        name = key.removesuffix(".weight")
        if key.endswith(".scale"):
            continue
        expert = EXPERT.fullmatch(name)
        values = (weights[f"{expert[1]}.{expert[3]}"][int(expert[2])] if expert else weights[name]).detach().cpu()
        if like.dtype == torch.int8:
            stored |= fp4(name, values.numpy())
        elif like.dtype == torch.float8_e4m3fn:
            stored |= fp8(name, values.numpy(), block_rows=1 if name.endswith("engram.embed") else 32)
        else:
            stored[key] = values.to(like.dtype, copy=True)
    _write_tensors(folder, stored)


def _write_tensors(folder: Path, tensors: Tensors) -> None:
    shard = folder / "model-00001-of-00001.safetensors"
    save_file(tensors, shard, metadata={"format": "pt"})
    shard.chmod(0o644)
    size, names = sum(tensor.nbytes for tensor in tensors.values()), dict.fromkeys(sorted(tensors), shard.name)
    write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": names})
