"""Write a tiny, seeded DeepSeek-V4.1-Flash checkpoint in the published on-disk format.

    python -m testkit.make_fixture OUT_DIR [--seed N] [--shape SHAPE.json]

SHAPE.json overrides fields of `Shape`. The defaults give `test/fixtures/v41-tiny/checkpoint`.

The weights are random, with three pieces of structure that a trained model also has:

* Every token has a favoured successor, known to both the output head and the DSpark Markov head,
  so drafts are sometimes accepted and sometimes rejected.
* Attention queries and indexer queries over one shared KV cache have a common part, so the indexer
  tends to keep the rows that attention weighs most and a swap at the top-k cut-off costs little.
* All embeddings share one direction, which gives each indexer head weight a usual sign.
"""

import argparse
import dataclasses
import json
import math
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from testkit.make_tokenizer import BOS, EOS, IMAGE, MARKERS, SYSTEM, build_tokenizer
from testkit.plain_weights import fold_vocabulary

BLOCK = 32  # elements per scale, along every quantized axis
HC = 4  # residual copies
PATCH, MERGE = 14, 3  # pixels per patch side; patches per image-token side


@dataclasses.dataclass(frozen=True)
class Shape:
    vocab: int = 1536
    hidden: int = 128
    heads: int = 8
    head_dim: int = 128
    rope_dim: int = 32
    q_rank: int = 64
    o_groups: int = 4
    o_rank: int = 32
    expert_width: int = 128
    experts: int = 12
    experts_per_token: int = 3
    window: int = 32
    yarn_base_length: int = 1024
    ratios: tuple = (0, 0, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1)
    kv_sources: tuple = (2, 4, 6)
    index_sources: tuple = (2, 4, 6, 8, 10)
    index_heads: int = 8
    index_dim: int = 64
    index_topk: int = 16
    candidate_source: int = 6
    candidate_blocks: int = 6
    candidate_block_size: int = 8
    engram_layers: tuple = (1, 4)
    engram_ngram: int = 4
    engram_heads: int = 4
    engram_dim: int = 64
    engram_buckets: int = 100
    draft_stages: int = 3
    draft_block: int = 5
    draft_experts: int = 4
    draft_experts_per_token: int = 2
    markov_rank: int = 32
    vit_layers: int = 2
    vit_hidden: int = 128
    vit_heads: int = 4
    vit_width: int = 128
    min_pixels: int = 84 * 84
    max_image_tokens: int = 48
    # Strengths, relative to a residual stream that starts at unit RMS.
    query_gain: float = 0.7
    attention_gain: tuple = (0.45, 0.35, 0.75)  # by compression ratio
    ffn_gain: float = 0.1
    engram_gain: float = 0.9
    logit_std: float = 2.0
    successor_share: float = 0.3


# -------------------------------------------------------------------------------------- config


def engram_table_rows(s):
    """Each (layer, n-gram order, head) takes the next prime; a table holds its layer's primes."""
    per_layer = (s.engram_ngram - 1) * s.engram_heads
    primes, n = [], s.engram_buckets
    while len(primes) < per_layer * len(s.engram_layers):
        if all(n % d for d in range(2, math.isqrt(n) + 1)):
            primes.append(n)
        n += 1
    return [sum(primes[i : i + per_layer]) for i in range(0, len(primes), per_layer)]


def build_config(s, tok):
    layers = len(s.ratios)
    # With a smaller budget the second level would have to pick outside the candidate blocks.
    assert (s.candidate_blocks - 1) * s.candidate_block_size + 1 >= s.index_topk
    return {
        "architectures": ["DeepseekV41ForCausalLM"],
        "model_type": "deepseek_v41",
        "dtype": "bfloat16",
        "transformers_version": "5.6.0",
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": 2,
        "image_token_id": tok.token_to_id(IMAGE),
        "quantization_config": {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [BLOCK, BLOCK],
            "scale_fmt": "ue8m0",
            "expert_dtype": "fp4",
        },
        "text_config": {
            "model_type": "deepseek_v41_text",
            "vocab_size": s.vocab,
            "hidden_size": s.hidden,
            "moe_intermediate_size": s.expert_width,
            "num_hidden_layers": layers,
            "num_attention_heads": s.heads,
            "num_key_value_heads": 1,
            "head_dim": s.head_dim,
            "qk_rope_head_dim": s.rope_dim,
            "q_lora_rank": s.q_rank,
            "o_lora_rank": s.o_rank,
            "o_groups": s.o_groups,
            "hidden_act": "silu",
            "swiglu_limit": 10.0,
            "rms_norm_eps": 1e-20,
            "attention_bias": False,
            "attention_dropout": 0.0,
            "initializer_range": 0.02,
            "use_cache": True,
            "tie_word_embeddings": False,
            "max_position_embeddings": 16 * s.yarn_base_length,
            "rope_theta": 10000,
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 16,
                "beta_fast": 32,
                "beta_slow": 1,
                "original_max_position_embeddings": s.yarn_base_length,
            },
            "n_routed_experts": s.experts,
            "n_shared_experts": 1,
            "num_experts_per_tok": s.experts_per_token,
            "scoring_func": "sqrtsoftplus",
            "topk_method": "noaux_tc",
            "norm_topk_prob": True,
            "routed_scaling_factor": 1.5,
            "sliding_window": s.window,
            "compress_ratios": [*s.ratios, *[0] * s.draft_stages],
            "compress_rope_theta": 160000,
            "kv_source_layer_ids": list(s.kv_sources),
            "index_source_layer_ids": list(s.index_sources),
            "index_n_heads": s.index_heads,
            "index_head_dim": s.index_dim,
            "index_topk": s.index_topk,
            "candidate_source_layer_id": s.candidate_source,
            "candidate_topk_blocks": s.candidate_blocks,
            "candidate_block_size": s.candidate_block_size,
            "hc_mult": HC,
            "hc_sinkhorn_iters": 20,
            "hc_eps": 1e-6,
            "engram_layer_ids": list(s.engram_layers),
            "engram_num_embeddings": engram_table_rows(s),
            "engram_max_ngram_size": s.engram_ngram,
            "engram_vocab_size": s.engram_buckets,
            "engram_n_heads": s.engram_heads,
            "engram_head_dim": s.engram_dim,
            "engram_pad_token_id": 2,
            "engram_compressed_vocab_size": len(set(fold_vocabulary(tok))),
            "num_nextn_predict_layers": s.draft_stages,
            "dspark_block_size": s.draft_block,
            "dspark_noise_token_id": tok.token_to_id(SYSTEM),  # the real config does the same
            "dspark_target_layer_ids": list(range(layers - 3, layers)),
            "dspark_markov_rank": s.markov_rank,
            "dspark_n_routed_experts": s.draft_experts,
            "dspark_num_experts_per_tok": s.draft_experts_per_token,
        },
        "vision_config": {
            "model_type": "deepseek_v41_vision",
            "num_hidden_layers": s.vit_layers,
            "hidden_size": s.vit_hidden,
            "num_attention_heads": s.vit_heads,
            "intermediate_size": s.vit_width,
            "patch_size": PATCH,
            "rope_theta": 10000,
            "downsample_ratio": MERGE,
            "max_image_tokens": s.max_image_tokens,
            "min_pixels": s.min_pixels,
            "max_wh_ratio": None,
        },
    }


# ----------------------------------------------------------------------------- storage formats


def bf16(x):
    return torch.from_numpy(np.ascontiguousarray(x, dtype=np.float32)).to(torch.bfloat16)


def f32(x):
    return torch.from_numpy(np.ascontiguousarray(x, dtype=np.float32))


def scale_blocks(w, block_rows, limit):
    """Divide each block by the least power of two that brings it within `limit`."""
    rows, cols = w.shape
    blocks = w.reshape(rows // block_rows, block_rows, cols // BLOCK, BLOCK)
    exponent = np.ceil(np.log2(np.abs(blocks).max(axis=(1, 3)) / limit))
    scaled = (blocks / np.exp2(exponent)[:, None, :, None]).reshape(rows, cols)
    return scaled, torch.from_numpy((exponent + 127).astype(np.uint8)).view(torch.float8_e8m0fnu)


def fp8(name, w, block_rows=BLOCK):
    scaled, scale = scale_blocks(w, block_rows, 448.0)
    return {f"{name}.weight": f32(scaled).to(torch.float8_e4m3fn), f"{name}.scale": scale}


def fp4(name, w):
    """E2M1 codes, the even column in the low nibble, stored as int8."""
    scaled, scale = scale_blocks(w, 1, 6.0)
    magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = np.abs(np.abs(scaled)[..., None] - magnitudes).argmin(-1) + 8 * (scaled < 0)
    packed = (codes[:, 0::2] + 16 * codes[:, 1::2]).astype(np.uint8)
    return {f"{name}.weight": torch.from_numpy(packed.view(np.int8)), f"{name}.scale": scale}


# ------------------------------------------------------------------------------------- weights


def blend(common, own, share):
    """Keep the variance, with `share` of it coming from `common`."""
    return math.sqrt(share) * common + math.sqrt(1 - share) * own


class Weights:
    """Draws the tensors; each public method returns the contents of one shard."""

    def __init__(self, s, rng):
        self.s, self.rng = s, rng
        self.drift = rng.choice([-1.0, 1.0], s.hidden)  # the direction all embeddings share
        codes = self.normal(s.vocab, s.markov_rank)
        self.codes = codes / np.sqrt((codes**2).mean(-1, keepdims=True))
        self.token_part = self.normal(s.vocab, s.hidden)
        self.ordinary = np.arange(3, s.vocab - len(MARKERS))
        self.predecessor = rng.permutation(self.ordinary)  # of ordinary[i]
        self.common_q = None

    def normal(self, *shape):
        return self.rng.standard_normal(shape)

    def matrix(self, rows, cols, gain=1.0, block_rows=BLOCK):
        """Maps unit RMS to about `gain`. Blocks differ in size, so their stored scales differ."""
        size = np.exp2(self.rng.uniform(-0.8, 0.8, (-(-rows // block_rows), -(-cols // BLOCK))))
        w = self.normal(rows, cols) * size.repeat(block_rows, 0).repeat(BLOCK, 1)[:rows, :cols]
        return w * gain / math.sqrt((w**2).mean() * cols)

    def norm(self, size):
        return bf16(self.rng.uniform(0.7, 1.3, size))

    def embedding(self):
        out = {"embed.weight": bf16(blend(self.drift, self.token_part, 0.15))}
        for name in ("image_start", "image_end", "image_newline"):
            out[name] = bf16(blend(self.drift, self.normal(self.s.hidden), 0.15))
        return out

    def head(self):
        s = self.s
        rows = self.normal(s.vocab, s.hidden)
        favoured = self.token_part[self.predecessor]
        rows[self.ordinary] = blend(favoured, rows[self.ordinary], s.successor_share)
        rows -= np.outer(rows @ self.drift, self.drift) / s.hidden
        return {"norm.weight": self.norm(s.hidden), "head.weight": bf16(rows * s.logit_std / math.sqrt(s.hidden))}

    def attention(self, p, layer):
        s, out = self.s, {}
        ratio = s.ratios[layer] if layer is not None else 0
        if layer in s.kv_sources:
            # Lives in the trailing features, which are the ones the index keys are drawn from.
            up = np.zeros((s.head_dim, s.q_rank))
            up[-s.index_dim :] = self.matrix(s.index_dim, s.q_rank, math.sqrt(s.head_dim / s.index_dim))
            self.common_q = self.matrix(s.q_rank, s.hidden), up
        down, up = self.matrix(s.q_rank, s.hidden), self.matrix(s.heads * s.head_dim, s.q_rank)
        if ratio:
            down = blend(self.common_q[0], down, 0.9)
            up = blend(np.tile(self.common_q[1], (s.heads, 1)), up, 0.8)
        group_in = s.heads * s.head_dim // s.o_groups
        out |= fp8(f"{p}.wq_a", down) | fp8(f"{p}.wq_b", s.query_gain * up)
        out |= fp8(f"{p}.wkv", self.matrix(s.head_dim, s.hidden))
        out |= fp8(f"{p}.wo_a", self.matrix(s.o_groups * s.o_rank, group_in, 2.0))
        out |= fp8(f"{p}.wo_b", self.matrix(s.hidden, s.o_groups * s.o_rank, s.attention_gain[ratio]))
        out[f"{p}.q_norm.weight"] = self.norm(s.q_rank)
        out[f"{p}.kv_norm.weight"] = self.norm(s.head_dim)
        out[f"{p}.attn_sink"] = f32(self.rng.uniform(1.5, 4.5, s.heads) + 0.5 * (ratio > 0))
        if layer in s.kv_sources:
            out[f"{p}.compressor.wkv.weight"] = bf16(self.matrix(s.head_dim, s.hidden))
            if ratio > 1:
                out[f"{p}.compressor.wgate.weight"] = bf16(self.matrix(s.head_dim, s.hidden))
            out[f"{p}.compressor.norm.weight"] = self.norm(s.head_dim)
            trailing = np.eye(s.head_dim)[-s.index_dim :]
            out[f"{p}.indexer.wk.weight"] = bf16(blend(trailing, self.matrix(s.index_dim, s.head_dim), 0.9))
            out[f"{p}.indexer.k_norm.weight"] = self.norm(s.index_dim)
        if layer in s.index_sources:
            # Odd heads look the opposite way and count negatively. Some head is then nearly always
            # past the ReLU, so scores of exactly zero (ties) are rare.
            sign = np.resize([1.0, -1.0], (s.index_heads, 1))
            common = np.kron(sign, self.common_q[1][-s.index_dim :])
            out |= fp8(f"{p}.indexer.wq_b", blend(common, self.matrix(*common.shape), 0.7))
            lean = 6.0 * sign * self.drift / s.hidden
            out[f"{p}.indexer.weights_proj.weight"] = bf16(lean + self.matrix(s.index_heads, s.hidden, 0.8))
        return out

    def moe(self, p, experts):
        s = self.s
        router = self.matrix(experts, s.hidden, 1.2)
        out = {
            f"{p}.gate.weight": bf16(router - np.outer(router @ self.drift, self.drift) / s.hidden),
            f"{p}.gate.bias": f32(0.15 * self.normal(experts)),
            f"{p}.gate.bias_vl": f32(0.5 * self.normal(experts)),
        }
        reach = 3.5  # pre-activation RMS: large enough that the SwiGLU limit of 10 sometimes bites
        down = 1.5 * s.ffn_gain / reach**2
        for name, shape, gain in (
            ("w1", (s.expert_width, s.hidden), reach),
            ("w3", (s.expert_width, s.hidden), reach),
            ("w2", (s.hidden, s.expert_width), down),
        ):
            out |= fp8(f"{p}.shared_experts.{name}", self.matrix(*shape, gain))
            for e in range(experts):
                out |= fp4(f"{p}.experts.{e}.{name}", self.matrix(*shape, gain, block_rows=1))
        return out

    def hyper_connection(self, p):
        # Leaning towards a cyclic shift makes the mixing matrix clearly unlike its transpose.
        mixing = 4.0 * np.roll(np.eye(HC), self.rng.choice([1, -1]), axis=1)
        reads, writes = (self.rng.permutation([2.0, -0.5, -1.5, -2.5]) for _ in range(2))  # keeps the copies distinct
        base = np.concatenate([reads, writes, mixing.ravel()]) + 0.5 * self.normal((2 + HC) * HC)
        return {
            f"{p}_fn": f32(self.matrix((2 + HC) * HC, HC * self.s.hidden)),
            f"{p}_base": f32(base),
            f"{p}_scale": f32(self.rng.uniform(0.3, 0.8, 3)),
        }

    def block(self, p, layer, experts):
        out = self.attention(f"{p}.attn", layer) | self.moe(f"{p}.ffn", experts)
        for part in ("attn", "ffn"):
            out |= self.hyper_connection(f"{p}.hc_{part}")
            out[f"{p}.{part}_norm.weight"] = self.norm(self.s.hidden)
        return out

    def draft_stage(self, stage):
        s, p = self.s, f"mtp.{stage}"
        out = self.block(p, None, s.draft_experts)
        if stage == 0:
            out |= fp8(f"{p}.main_proj", self.matrix(s.hidden, 3 * s.hidden))
            out[f"{p}.main_norm.weight"] = self.norm(s.hidden)
        if stage == s.draft_stages - 1:
            follows = self.normal(s.vocab, s.markov_rank) * 0.5
            follows[self.ordinary] = self.codes[self.predecessor]
            out[f"{p}.norm.weight"] = self.norm(s.hidden)
            out[f"{p}.markov_head.embed.weight"] = bf16(self.codes)
            out[f"{p}.markov_head.head.weight"] = bf16(follows * 9.0 * s.logit_std / s.markov_rank)
            out[f"{p}.confidence_head.proj.weight"] = bf16(self.matrix(1, s.hidden + s.markov_rank))
        return out

    def engram(self, layer, rows):
        s, p = self.s, f"layers.{layer}.engram"
        width = (s.engram_ngram - 1) * s.engram_heads * s.engram_dim
        table = self.matrix(rows, s.engram_dim, math.sqrt(s.engram_dim), block_rows=1)
        out = fp8(f"{p}.embed", table, block_rows=1)
        out |= fp8(f"{p}.wkv", self.matrix((HC + 1) * s.hidden, width, s.engram_gain))
        out[f"{p}.q_weight"] = bf16(self.rng.uniform(0.6, 1.6, (HC, s.hidden)))
        out[f"{p}.k_weight"] = bf16(self.rng.uniform(0.6, 1.6, (HC, s.hidden)))
        return out

    def vision(self):
        s, d, out = self.s, self.s.vit_hidden, {}

        def linear(name, rows, cols, gain=1.0, bias=True):
            out[f"{name}.weight"] = bf16(self.matrix(rows, cols, gain))
            if bias:
                out[f"{name}.bias"] = bf16(0.2 * self.normal(rows))

        linear("vision.patch_embed.proj", d, 3 * PATCH * PATCH, 2.0)
        for i in range(s.vit_layers):
            p = f"vision.blocks.{i}"
            linear(f"{p}.attn.wqkv", 3 * d, d, 1.3)
            linear(f"{p}.attn.wo", d, d, 0.7)
            linear(f"{p}.mlp.w1", 2 * s.vit_width, d, bias=False)
            linear(f"{p}.mlp.w2", d, s.vit_width, bias=False)
            out[f"{p}.norm1.weight"], out[f"{p}.norm2.weight"] = self.norm(d), self.norm(d)
        out["vision.norm.weight"] = self.norm(d)
        linear("aligner.w1", s.hidden, d * MERGE * MERGE)
        linear("aligner.w2", s.hidden, s.hidden, 1.4, bias=False)
        out["aligner.w2.bias"] = bf16(0.4 * self.drift + 0.1 * self.normal(s.hidden))
        return out


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def write_checkpoint(out, s, seed):
    """Write a checkpoint of shape `s` into the empty or missing folder `out`."""
    out.mkdir(parents=True, exist_ok=True)
    if any(out.iterdir()):
        raise FileExistsError(f"{out} is not empty")
    tok = build_tokenizer(s.vocab, np.random.default_rng([seed, 0]))
    config = build_config(s, tok)
    tok.save(str(out / "tokenizer.json"), pretty=False)
    write_json(out / "config.json", config)
    write_json(
        out / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "add_bos_token": False,
            "add_eos_token": False,
            "bos_token": BOS,
            "eos_token": EOS,
            "pad_token": EOS,
            "unk_token": None,
            "clean_up_tokenization_spaces": False,
            "model_max_length": config["text_config"]["max_position_embeddings"],
        },
    )

    w = Weights(s, np.random.default_rng([seed, 1]))
    shards = [w.vision(), w.embedding()]
    shards += [w.block(f"layers.{i}", i, s.experts) for i in range(len(s.ratios))]
    shards.append(w.head())
    shards += [w.draft_stage(i) for i in range(s.draft_stages)]
    shards += [w.engram(i, rows) for i, rows in zip(s.engram_layers, engram_table_rows(s))]
    save_shards(out, shards)


def save_shards(out, shards):
    weight_map, total = {}, 0
    for number, tensors in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        save_file(tensors, str(out / name), metadata={"format": "pt"})
        (out / name).chmod(0o644)
        weight_map |= dict.fromkeys(tensors, name)
        total += sum(t.nbytes for t in tensors.values())
    write_json(out / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": weight_map})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="an empty or missing directory")
    parser.add_argument("--seed", type=int, default=41)
    parser.add_argument("--shape", type=Path, help="JSON object of Shape fields to override")
    args = parser.parse_args()
    overrides = json.loads(args.shape.read_text()) if args.shape else {}
    write_checkpoint(args.out, Shape(**overrides), args.seed)


if __name__ == "__main__":
    main()
