"""Write a tiny, seeded DeepSeek-V4 checkpoint in the published on-disk format.

    python -m testkit.make_v4_fixture OUT_DIR [--seed N] [--shape SHAPE.json]

SHAPE.json overrides fields of `Shape`. The defaults give the checkpoint of `test/fixtures/v4-golden.json`.

The weights are random, with two pieces of structure. Every token has a favoured successor, known to
the output head and the Markov head, so drafts are sometimes accepted. Indexer heads come in nearly
opposite pairs, so some head is almost always past the ReLU and scores of exactly zero are rare.
"""

import argparse
import dataclasses
import hashlib
import json
import math
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from testkit.make_fixture import bf16, blend, f32, save_shards, write_json
from testkit.make_tokenizer import BOS, EOS, MARKERS, SYSTEM, build_tokenizer

FP8_BLOCK, FP4_BLOCK = 128, 32
HC = 4  # residual copies
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@dataclasses.dataclass(frozen=True)
class Shape:
    vocab: int = 1024
    hidden: int = 128
    heads: int = 8
    head_dim: int = 128
    rope_dim: int = 64
    q_rank: int = 128
    o_groups: int = 4
    o_rank: int = 64
    expert_width: int = 256
    experts: int = 6
    experts_per_token: int = 3
    hash_layers: int = 2
    window: int = 32
    ratios: tuple = (0, 4, 128, 4, 128)
    index_heads: int = 4
    index_dim: int = 256
    index_topk: int = 16
    rope_theta: int = 10000
    compress_rope_theta: int = 160000
    yarn_base_length: int = 1024
    yarn_factor: int = 16
    routed_scale: float = 1.5
    swiglu_limit: float = 10.0
    draft: str = "dspark"  # or "mtp": the preview's single layer, which ignores the next three fields
    draft_stages: int = 3
    draft_block: int = 5
    markov_rank: int = 16
    # Strengths, relative to a residual stream that starts at unit RMS.
    attention_gain: float = 0.5
    ffn_gain: float = 0.25
    logit_std: float = 2.0
    successor_share: float = 0.2

    def __post_init__(self):
        """Keep to what holds for every published V4, so that rounded paths can run the result too."""
        assert self.draft in ("dspark", "mtp") and set(self.ratios) <= {0, 4, 128}
        assert self.heads % self.o_groups == 0 and (self.head_dim - self.rope_dim) % 64 == 0
        assert self.index_dim >= max(self.rope_dim, 32) and self.index_dim.bit_count() == 1
        assert self.index_heads % 2 == 0 and self.experts_per_token < self.experts
        assert 1 <= self.draft_stages <= len(self.ratios)


# -------------------------------------------------------------------------------------- config


def build_config(s, tok):
    layers = len(s.ratios)
    config = {
        "architectures": ["DeepseekV4ForCausalLM"],
        "attention_bias": False,
        "attention_dropout": 0.0,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "expert_dtype": "fp4",
        "hc_eps": 1e-6,
        "hc_mult": HC,
        "hc_sinkhorn_iters": 20,
        "head_dim": s.head_dim,
        "hidden_act": "silu",
        "hidden_size": s.hidden,
        "index_head_dim": s.index_dim,
        "index_n_heads": s.index_heads,
        "index_topk": s.index_topk,
        "initializer_range": 0.02,
        "max_position_embeddings": s.yarn_factor * s.yarn_base_length,
        "model_type": "deepseek_v4",
        "moe_intermediate_size": s.expert_width,
        "n_routed_experts": s.experts,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "num_attention_heads": s.heads,
        "num_experts_per_tok": s.experts_per_token,
        "num_hidden_layers": layers,
        "num_hash_layers": s.hash_layers,
        "num_key_value_heads": 1,
        "num_nextn_predict_layers": 1,  # as published, however many DSpark stages there are
        "o_groups": s.o_groups,
        "o_lora_rank": s.o_rank,
        "q_lora_rank": s.q_rank,
        "qk_rope_head_dim": s.rope_dim,
        "quantization_config": {
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "quant_method": "fp8",
            "scale_fmt": "ue8m0",
            "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
        },
        "rms_norm_eps": 1e-6,
        "rope_scaling": {
            "beta_fast": 32,
            "beta_slow": 1,
            "factor": s.yarn_factor,
            "original_max_position_embeddings": s.yarn_base_length,
            "type": "yarn",
        },
        "rope_theta": s.rope_theta,
        "routed_scaling_factor": s.routed_scale,
        "scoring_func": "sqrtsoftplus",
        "sliding_window": s.window,
        "swiglu_limit": s.swiglu_limit,
        "tie_word_embeddings": False,
        "topk_method": "noaux_tc",
        "torch_dtype": "bfloat16",
        "transformers_version": "4.57.1",
        "use_cache": True,
        "vocab_size": s.vocab,
        "compress_rope_theta": s.compress_rope_theta,
        "compress_ratios": [*s.ratios, *[0] * (s.draft_stages if s.draft == "dspark" else 1)],
    }
    if s.draft == "dspark":
        config |= {
            "dspark_block_size": s.draft_block,
            "dspark_noise_token_id": tok.token_to_id(SYSTEM),  # V4's prompts never use this id
            "dspark_target_layer_ids": list(range(layers - s.draft_stages, layers)),
            "dspark_markov_rank": s.markov_rank,
        }
    return config


def build_tokenizer_config(config):
    def token(text):
        flags = {"lstrip": False, "normalized": True, "rstrip": False, "single_word": False}
        return {"__type": "AddedToken", "content": text, **flags}

    return {
        "add_bos_token": False,
        "add_eos_token": False,
        "bos_token": token(BOS),
        "clean_up_tokenization_spaces": False,
        "eos_token": token(EOS),
        "legacy": True,
        "model_max_length": config["max_position_embeddings"],
        "pad_token": token(EOS),
        "sp_model_kwargs": {},
        "unk_token": None,
        "tokenizer_class": "PreTrainedTokenizerFast",
    }


# ----------------------------------------------------------------------------- storage formats


def scale_blocks(w, high, wide, limit):
    """Divide each high x wide block by the least power of two that brings it within `limit`."""
    rows, cols = w.shape
    assert rows % high == 0 and cols % wide == 0, f"{w.shape} is not made of whole {high}x{wide} blocks"
    blocks = w.reshape(rows // high, high, cols // wide, wide)
    fraction, exponent = np.frexp(np.abs(blocks).max(axis=(1, 3)) / limit)
    exponent -= fraction == 0.5
    scaled = np.ldexp(blocks, -exponent[:, None, :, None]).reshape(rows, cols)
    return scaled, torch.from_numpy((exponent + 127).astype(np.uint8)).view(torch.float8_e8m0fnu)


def fp8(name, w):
    scaled, scale = scale_blocks(w, FP8_BLOCK, FP8_BLOCK, 448.0)
    return {f"{name}.weight": f32(scaled).to(torch.float8_e4m3fn), f"{name}.scale": scale}


def fp4(name, w):
    """E2M1 codes, the even column in the low nibble, stored as int8."""
    scaled, scale = scale_blocks(w, 1, FP4_BLOCK, 6.0)
    codes = np.searchsorted((E2M1[1:] + E2M1[:-1]) / 2, np.abs(scaled)) + 8 * (scaled < 0)
    packed = (codes[:, 0::2] + 16 * codes[:, 1::2]).astype(np.uint8)
    return {f"{name}.weight": torch.from_numpy(packed.view(np.int8)), f"{name}.scale": scale}


def read_dequantized(folder):
    """Every tensor under its published name, as exact float32 (`tid2eid` stays int64)."""
    stored = {}
    for shard in sorted(folder.glob("model-*.safetensors")):
        stored |= load_file(shard)
    out = {}
    for name, w in stored.items():
        if name.endswith(".scale"):
            continue
        if w.dtype in (torch.int8, torch.float8_e4m3fn):
            if w.dtype == torch.int8:
                byte = w.view(torch.uint8).long()
                w = f32([*E2M1, *-E2M1])[torch.stack([byte & 15, byte >> 4], -1).flatten(1)]
            exponent = stored[name.removesuffix("weight") + "scale"].view(torch.uint8).int() - 127
            for axis in (0, 1):
                exponent = exponent.repeat_interleave(w.shape[axis] // exponent.shape[axis], axis)
            w = torch.ldexp(w.float(), exponent)
        out[name] = w if w.dtype == torch.int64 else w.float()
    return out


# ------------------------------------------------------------------------------------- weights


class Weights:
    """Draws the tensors. There are no matrix products here, so the bytes do not depend on a BLAS."""

    def __init__(self, s, rng):
        self.s, self.rng = s, rng
        self.embedding = self.normal(s.vocab, s.hidden)
        self.ordinary = np.arange(3, s.vocab - len(MARKERS))
        self.predecessor = rng.permutation(self.ordinary)  # of ordinary[i]

    def normal(self, *shape):
        return self.rng.standard_normal(shape)

    def matrix(self, rows, cols, gain=1.0, block=(FP8_BLOCK, FP8_BLOCK)):
        """Maps unit RMS to about `gain`. Blocks differ in size, so their stored scales differ."""
        size = self.rng.choice([0.45, 0.7, 1.1, 1.7], (-(-rows // block[0]), -(-cols // block[1])))
        w = self.normal(rows, cols) * size.repeat(block[0], 0).repeat(block[1], 1)[:rows, :cols]
        return w * gain / math.sqrt((w**2).mean() * cols)

    def plain(self, rows, cols, gain=1.0):
        return self.normal(rows, cols) * gain / math.sqrt(cols)

    def norm(self, size, gain=1.0):
        return bf16(gain * self.rng.uniform(0.7, 1.3, size))

    def collapse(self, p):
        """The learned sum of the residual copies, and the norm after it."""
        return {
            f"{p}hc_head_fn": f32(self.plain(HC, HC * self.s.hidden)),
            f"{p}hc_head_base": f32(self.rng.permutation([1.5, 0.3, -0.5, -1.5]) + 0.3 * self.normal(HC)),
            f"{p}hc_head_scale": f32(self.rng.uniform(0.5, 0.8, 1)),
            f"{p}norm.weight": self.norm(self.s.hidden),
        }

    def head(self):
        s = self.s
        rows = self.normal(s.vocab, s.hidden)
        share = s.successor_share * 128 / s.hidden  # the same lead in logits at any width
        rows[self.ordinary] = blend(self.embedding[self.predecessor], rows[self.ordinary], share)
        return self.collapse("") | {"head.weight": bf16(rows * s.logit_std / math.sqrt(s.hidden))}

    def compressor(self, p, ratio, dim, gain):
        width = 2 * dim if ratio == 4 else dim
        return {
            f"{p}.wkv.weight": bf16(self.plain(width, self.s.hidden)),
            f"{p}.wgate.weight": bf16(self.plain(width, self.s.hidden)),
            f"{p}.ape": f32(self.normal(ratio, width)),
            f"{p}.norm.weight": self.norm(dim, gain),
        }

    def attention(self, p, ratio):
        s = self.s
        group_in, middle = s.heads * s.head_dim // s.o_groups, s.o_groups * s.o_rank
        out = fp8(f"{p}.wq_a", self.matrix(s.q_rank, s.hidden))
        out |= fp8(f"{p}.wq_b", self.matrix(s.heads * s.head_dim, s.q_rank, 0.6))  # the head norm must undo this
        out |= fp8(f"{p}.wkv", self.matrix(s.head_dim, s.hidden))
        out |= fp8(f"{p}.wo_a", self.matrix(middle, group_in, 2.0))
        out |= fp8(f"{p}.wo_b", self.matrix(s.hidden, middle, s.attention_gain))
        out[f"{p}.q_norm.weight"] = self.norm(s.q_rank)
        out[f"{p}.kv_norm.weight"] = self.norm(s.head_dim)
        out[f"{p}.attn_sink"] = f32(self.rng.uniform(1.0, 3.5, s.heads))
        if ratio:  # ratio-128 entries are few, so they are made larger
            out |= self.compressor(f"{p}.compressor", ratio, s.head_dim, 1.0 if ratio == 4 else 1.5)
        if ratio == 4:
            out |= self.compressor(f"{p}.indexer.compressor", ratio, s.index_dim, 1.0)
            first = self.matrix(s.index_heads // 2 * s.index_dim, s.q_rank)
            second = blend(-first, self.matrix(*first.shape), 0.9)
            out |= fp8(f"{p}.indexer.wq_b", np.concatenate([first, second]))
            out[f"{p}.indexer.weights_proj.weight"] = bf16(self.plain(s.index_heads, s.hidden))
        return out

    def moe(self, p, hashed):
        s = self.s
        out = {f"{p}.gate.weight": bf16(self.plain(s.experts, s.hidden, 1.2))}
        if hashed:
            table = self.rng.permuted(np.tile(np.arange(s.experts, dtype=np.int64), (s.vocab, 1)), axis=1)
            out[f"{p}.gate.tid2eid"] = torch.from_numpy(table[:, : s.experts_per_token].copy())
        else:
            out[f"{p}.gate.bias"] = f32(0.15 * self.normal(s.experts))
        reach = 0.4 * s.swiglu_limit  # pre-activation RMS: large enough that the limit sometimes bites
        for name, shape, gain in (
            ("w1", (s.expert_width, s.hidden), reach),
            ("w3", (s.expert_width, s.hidden), reach),
            ("w2", (s.hidden, s.expert_width), 1.5 * s.ffn_gain / reach**2),
        ):
            out |= fp8(f"{p}.shared_experts.{name}", self.matrix(*shape, gain))
            for e in range(s.experts):
                out |= fp4(f"{p}.experts.{e}.{name}", self.matrix(*shape, gain, (1, FP4_BLOCK)))
        return out

    def hyper_connection(self, p):
        # Leaning towards a cyclic shift makes the mixing matrix clearly unlike its transpose.
        mixing = 4.0 * np.roll(np.eye(HC), self.rng.choice([1, -1]), axis=1)
        reads, writes = (self.rng.permutation([2.0, -0.5, -1.5, -2.5]) for _ in range(2))  # keeps the copies distinct
        base = np.concatenate([reads, writes, mixing.ravel()]) + 0.5 * self.normal((2 + HC) * HC)
        return {
            f"{p}_fn": f32(self.plain((2 + HC) * HC, HC * self.s.hidden)),
            f"{p}_base": f32(base),
            f"{p}_scale": f32(self.rng.uniform(0.3, 0.8, 3)),
        }

    def block(self, p, ratio=0, hashed=False):
        out = self.attention(f"{p}.attn", ratio) | self.moe(f"{p}.ffn", hashed)
        for part in ("attn", "ffn"):
            out |= self.hyper_connection(f"{p}.hc_{part}")
            out[f"{p}.{part}_norm.weight"] = self.norm(self.s.hidden)
        return out

    def dspark_stage(self, stage):
        s, p = self.s, f"mtp.{stage}"
        out = self.block(p)
        if stage == 0:
            out |= fp8(f"{p}.main_proj", self.matrix(s.hidden, s.draft_stages * s.hidden))
            out[f"{p}.main_norm.weight"] = self.norm(s.hidden)
        if stage == s.draft_stages - 1:
            codes = self.normal(s.vocab, s.markov_rank)
            codes /= np.sqrt((codes**2).mean(-1, keepdims=True))
            follows = 0.5 * self.normal(s.vocab, s.markov_rank)
            follows[self.ordinary] = codes[self.predecessor]
            out |= self.collapse(f"{p}.")
            out[f"{p}.markov_head.markov_w1.weight"] = bf16(codes)
            out[f"{p}.markov_head.markov_w2.weight"] = bf16(follows * 12.0 * s.logit_std / s.markov_rank)
            out[f"{p}.confidence_head.proj.weight"] = bf16(self.plain(1, s.hidden + s.markov_rank))
        return out

    def mtp_layer(self):
        d = self.s.hidden
        out = self.block("mtp.0") | self.collapse("mtp.0.")
        out |= fp8("mtp.0.e_proj", blend(np.eye(d), self.matrix(d, d), 0.9))  # lets the successor through
        out |= fp8("mtp.0.h_proj", self.matrix(d, d, 0.4))
        return out | {"mtp.0.enorm.weight": self.norm(d), "mtp.0.hnorm.weight": self.norm(d)}


def write_checkpoint(out, s, seed):
    """Returns the SHA-256 of the files, joined in name order."""
    out.mkdir(parents=True, exist_ok=True)
    if any(out.iterdir()):
        raise FileExistsError(f"{out} is not empty")
    tok = build_tokenizer(s.vocab, np.random.default_rng([seed, 0]))
    config = build_config(s, tok)
    tok.save(str(out / "tokenizer.json"), pretty=False)
    write_json(out / "config.json", config)
    write_json(out / "tokenizer_config.json", build_tokenizer_config(config))

    w = Weights(s, np.random.default_rng([seed, 1]))
    shards = [{"embed.weight": bf16(w.embedding)}]
    shards += [w.block(f"layers.{i}", ratio, i < s.hash_layers) for i, ratio in enumerate(s.ratios)]
    shards.append(w.head())
    shards += [w.dspark_stage(i) for i in range(s.draft_stages)] if s.draft == "dspark" else [w.mtp_layer()]
    save_shards(out, shards)
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(out.iterdir()))).hexdigest()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="an empty or missing directory")
    parser.add_argument("--seed", type=int, default=4)
    parser.add_argument("--shape", type=Path, help="JSON object of Shape fields to override")
    args = parser.parse_args()
    write_checkpoint(args.out, Shape(**json.loads(args.shape.read_text())) if args.shape else Shape(), args.seed)


if __name__ == "__main__":
    main()
