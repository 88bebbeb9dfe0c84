"""DeepSeek-V4, as plainly as it can be written: the oracle for its drafts, its routing and its roundings.

It shares no code with the server. Every call runs one whole sequence, with no cache. Values are always float32, and a
rounding is a function that leaves them float32.
"""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from testkit.plain_model import PlainModel, _collapse, _top
from testkit.plain_weights import read_weights

ROUNDINGS = frozenset({"bf16", "inputs", "window", "entries", "index keys", "index queries", "hadamard"})
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
_E4M3 = torch.tensor([(m / 8 + (e > 0)) * 2.0 ** (max(e, 1) - 7) for e in range(16) for m in range(8)][:-1]).double()


def quantized(x, block, magnitudes, least_peak):
    """A block takes the least power of two that brings it in range, and a value the nearest code. Ties go to even."""
    blocks = x.double().unflatten(-1, (-1, block))
    scale = 2 ** (blocks.abs().amax(-1, keepdim=True).clamp_min(least_peak) / magnitudes[-1]).log2().ceil()
    size = (blocks / scale).abs()
    above = torch.bucketize(size, magnitudes).clamp(1, len(magnitudes) - 1)
    up, down = magnitudes[above] - size, size - magnitudes[above - 1]
    code = torch.where((up < down) | ((up == down) & (above % 2 == 0)), above, above - 1)
    return (magnitudes[code] * blocks.sign() * scale).flatten(-2).float()


def q8(x, block):
    return quantized(x, block, _E4M3, 1e-4)


def q4i(x):
    return quantized(x, 32, _E2M1, 6 * 2.0**-126)


def qkv(x, rotated):
    return torch.cat([q8(x[..., :-rotated], 64), x[..., -rotated:]], -1)


def hadamard(x):
    width = x.shape[-1]
    signs = [[(-1.0) ** (i & k).bit_count() for k in range(width)] for i in range(width)]
    return (x.double() @ torch.tensor(signs).double() / math.sqrt(width)).float()


class PlainV4(PlainModel):
    """It takes from V4.1's only the rotary tables, the hyper-connections' weights and the experts' activation."""

    def __init__(self, checkpoint, roundings=()):
        self.config = SimpleNamespace(**json.loads((Path(checkpoint) / "config.json").read_text(encoding="utf-8")))
        self.weights, self.roundings = read_weights(Path(checkpoint)), roundings
        self.frequencies = [self._frequencies(ratio) for ratio in self.config.compress_ratios]

    def run(self, ids):
        """`logprobs` [tokens, vocab], `experts` [tokens, layers, top k], and the draft's `features`."""
        c, ids = self.config, torch.tensor(ids)
        streams, experts, features = self._start(self.weights["embed"][ids])[0], [], []
        for layer in range(c.num_hidden_layers):
            streams, chosen = self._layer(layer, streams, ids, torch.arange(len(ids)), self.window(len(ids)))
            experts.append(chosen.sort().values)
            features.append(self._bf(streams.mean(1)))
        logits = self._linear("head", self._rms("norm", self._head("", streams)))
        kept = [features[layer] for layer in getattr(c, "dspark_target_layer_ids", [0])]
        return SimpleNamespace(
            logprobs=logits.log_softmax(-1), experts=torch.stack(experts, 1), features=torch.cat(kept, 1)
        )

    def draft(self, features, ids):
        """Logits [block, vocab] and confidences [block]. `ids` are the anchor after `features`, and the guesses."""
        c, w, start, block = self.config, self.weights, len(features), len(ids)
        last = f"mtp.{len(c.compress_ratios) - c.num_hidden_layers - 1}."
        inputs = torch.tensor([ids[0]] + [c.dspark_noise_token_id] * (block - 1))
        context = self._rms("mtp.0.main_norm", self._packed("mtp.0.main_proj", features))
        seen = torch.cat([torch.ones(block, dtype=bool), torch.arange(start) >= start - c.sliding_window]).expand(
            block, -1
        )
        streams = self._start(w["embed"][inputs])[0]
        for layer in range(c.num_hidden_layers, len(c.compress_ratios)):
            streams, _ = self._layer(layer, streams, inputs, start + torch.arange(block), seen, context)
        y, markov = self._head(last, streams), w[f"{last}markov_head.markov_w1"][ids]
        logits = self._linear("head", self._rms(f"{last}norm", y)) + self._linear(
            f"{last}markov_head.markov_w2", markov
        )
        return logits, self._linear(f"{last}confidence_head.proj", torch.cat([y, markov], 1))[:, 0]

    def _round(self, name, rounding, x, *args):
        return rounding(x, *args) if name in self.roundings else x

    def _bf(self, x):
        return x.bfloat16().float() if "bf16" in self.roundings else x

    def _rms(self, name, x):
        return self._bf(self._norm(name, x))

    def _packed(self, name, x, expert=...):
        return self._bf(self._round("inputs", q8, x, 128) @ self.weights[name][expert].T)

    def _turn(self, layer, x, positions):
        return self._bf(self._rotate(layer, x, positions))

    def _head(self, prefix, streams):
        w, m = self.weights, self._linear(f"{prefix}hc_head_fn", self._norm(None, streams.flatten(1)))
        read = (w[f"{prefix}hc_head_scale"] * m + w[f"{prefix}hc_head_base"]).sigmoid() + self.config.hc_eps
        return self._bf(_collapse(streams, read))

    def _layer(self, layer, streams, ids, positions, seen, context=None):
        name = self._name(layer)
        for part in ("attn", "ffn"):
            pre, post, mixing = self._hyper_connection(f"{name}.hc_{part}", streams)
            x = self._rms(f"{name}.{part}_norm", self._bf(_collapse(streams, pre)))
            if part == "attn":
                y = self._attention(layer, x, positions, seen, context)
            else:
                y, chosen = self._moe(layer, x, ids)
            streams = self._bf(post[..., None] * y[:, None] + mixing.mT @ streams)
        return streams, chosen

    def _window_entries(self, layer, x, positions):
        name = f"{self._name(layer)}.attn"
        entries = self._turn(layer, self._rms(f"{name}.kv_norm", self._packed(f"{name}.wkv", x)), positions)
        return self._round("window", qkv, entries, self.config.qk_rope_head_dim)

    def _attention(self, layer, x, positions, seen, context):
        c, bf, name, ratio = self.config, self._bf, f"{self._name(layer)}.attn", self.config.compress_ratios[layer]
        latent = self._rms(f"{name}.q_norm", self._packed(f"{name}.wq_a", x))
        q = self._packed(f"{name}.wq_b", latent).unflatten(1, (-1, c.head_dim))
        q = bf(q * bf(1 / bf(bf(bf(q * q).mean(-1, keepdim=True)) + c.rms_norm_eps).sqrt()))
        entries = self._window_entries(layer, x, positions)
        if context is not None:
            entries = torch.cat([entries, self._window_entries(layer, context, torch.arange(len(context)))])
        if ratio:
            compressed = self._compress(layer, f"{name}.compressor", x)
            visible = torch.arange(len(compressed)) < (positions[:, None] + 1) // ratio
            entries = torch.cat([entries, self._round("entries", qkv, compressed, c.qk_rope_head_dim)])
            seen = torch.cat([seen, self._select(layer, x, latent, visible) if ratio == 4 else visible], 1)
        scores = self._turn(layer, q, positions[:, None]) @ entries.T / math.sqrt(c.head_dim)
        scores = scores.masked_fill(~seen[:, None], -math.inf)
        peak = scores.amax(-1, keepdim=True)
        total = (scores - peak).exp().sum(-1, keepdim=True) + (self.weights[f"{name}.attn_sink"][:, None] - peak).exp()
        heads = self._turn(layer, bf(bf((scores - peak).exp()) @ entries / total), -positions[:, None])
        pairs = zip(heads.flatten(1).chunk(c.o_groups, 1), self.weights[f"{name}.wo_a"].chunk(c.o_groups), strict=True)
        return self._packed(f"{name}.wo_b", bf(torch.cat([group @ matrix.T for group, matrix in pairs], 1)))

    def _compress(self, layer, name, x):
        """The entries, rotated and not yet quantised."""
        ratio, width = self.config.compress_ratios[layer], len(self.weights[f"{name}.norm"])
        values = self._linear(f"{name}.wkv", x)
        gates = self._linear(f"{name}.wgate", x) + self.weights[f"{name}.ape"][torch.arange(len(x)) % ratio]
        starts, pooled = range(0, len(x) - ratio + 1, ratio), [x.new_zeros(0, width)]
        for start in starts:
            earlier = slice(max(start - 4, 0) if ratio == 4 else start, start)
            a, g = (
                torch.cat([each[earlier, :width], each[start : start + ratio, -width:]]) for each in (values, gates)
            )
            pooled.append((g.softmax(0) * a).sum(0, keepdim=True))
        return self._turn(layer, self._rms(f"{name}.norm", self._bf(torch.cat(pooled))), torch.tensor(starts))

    def _select(self, layer, x, latent, visible):
        c, bf, name = self.config, self._bf, f"layers.{layer}.attn.indexer"
        queries = self._packed(f"{name}.wq_b", latent).unflatten(1, (-1, c.index_head_dim))
        queries = self._turn(layer, queries, torch.arange(len(x))[:, None])
        queries = self._round("index queries", q4i, bf(self._round("hadamard", hadamard, queries)))
        keys = self._compress(layer, f"{name}.compressor", x)
        keys = self._round("index keys", q4i, bf(self._round("hadamard", hadamard, keys)))
        shares = bf(bf(self._linear(f"{name}.weights_proj", x)) / math.sqrt(c.index_head_dim * c.index_n_heads))
        scores = bf(bf(shares[..., None] * bf(queries @ keys.T).relu()).sum(1))
        return _top(scores.masked_fill(~visible, -math.inf), c.index_topk)[0]

    def _moe(self, layer, x, ids):
        c, w, name = self.config, self.weights, f"{self._name(layer)}.ffn"
        scores = F.softplus(self._linear(f"{name}.gate", x)).sqrt()
        if layer < c.num_hash_layers:
            chosen = w[f"{name}.gate.tid2eid"][ids].long()
        else:
            chosen = (scores + w[f"{name}.gate.bias"]).topk(c.num_experts_per_tok).indices
        shares = c.routed_scaling_factor * scores / (scores.gather(1, chosen).sum(1, keepdim=True) + 1e-20)

        def expert(prefix, index, share):
            inner = self._swiglu(*(self._packed(f"{prefix}.{up}", x, index) for up in ("w1", "w3")))
            return self._packed(f"{prefix}.w2", self._bf(share * inner), index)

        routed = sum(
            expert(f"{name}.experts", index, shares[:, index, None]) * (chosen == index).any(1, keepdim=True)
            for index in range(c.n_routed_experts)
        )
        return self._bf(routed + expert(f"{name}.shared_experts", ..., 1)), chosen
