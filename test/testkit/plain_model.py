"""DeepSeek-V4.1's text model, as plainly as it can be written: the oracle for checkpoints and modes without goldens.

It shares no code with the server. There is no cache, batch or rounding: every call runs a whole sequence through every
layer in float32, and attention is a masked softmax over everything.
"""

import itertools
import json
import math
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from tokenizers import Tokenizer


@dataclass(frozen=True)
class Result:
    logits: torch.Tensor  # [tokens, vocab]
    experts: torch.Tensor  # [tokens, layers, experts per token], ascending
    picks: torch.Tensor  # [tokens, index sources, top-k], ascending, then -1
    gaps: torch.Tensor  # [tokens]: the narrowest top-k cut at each position; rounding may flip a very narrow one

    @property
    def logprobs(self):
        return self.logits.log_softmax(-1)

    @property
    def smallest_gap(self):
        return self.gaps.min().item()


@dataclass
class _Notes:
    """What the layers of one pass leave for later layers and for the result."""

    entries: torch.Tensor | None = None  # [groups, head_dim], from the latest KV source
    keys: torch.Tensor | None = None  # [groups, index_head_dim], likewise
    selected: torch.Tensor | None = None  # bool [tokens, groups], from the latest index source
    candidates: torch.Tensor | None = None  # bool [tokens, groups]
    experts: list = field(default_factory=list)
    picks: list = field(default_factory=list)
    gaps: list = field(default_factory=list)


class PlainModel:
    def __init__(self, checkpoint):
        checkpoint = Path(checkpoint)
        config = json.loads((checkpoint / "config.json").read_text(encoding="utf-8"))
        self.config = SimpleNamespace(**config["text_config"])
        self.weights = _read_weights(checkpoint)
        self.folded_ids = _fold_vocabulary(Tokenizer.from_file(str(checkpoint / "tokenizer.json")))

    def run(self, ids, bounded=None):
        """Every position's outputs.

        `bounded` is the prompt's length n, to run under bounded decoder replay. From the last KV source up, positions
        from n - W on then see no window row before n - W.
        """
        c, w, notes = self.config, self.weights, _Notes()
        streams = w["embed"][torch.tensor(ids)][:, None].repeat(1, c.hc_mult, 1)
        carried = torch.eye(c.hc_mult)[0].repeat(len(ids), 1)
        for layer in range(c.num_hidden_layers):
            name = f"layers.{layer}"
            if layer in c.engram_layer_ids:
                streams = self._engram(layer, streams, ids)
            cut = bounded is not None and layer >= max(c.kv_source_layer_ids)
            window = self._window(len(ids), bounded - c.sliding_window if cut else 0)
            for part in ("attn", "ffn"):
                pre, post, mixing = self._hyper_connection(f"{name}.hc_{part}", streams)
                x = self._norm(f"{name}.{part}_norm", torch.einsum("ti,tid->td", carried, streams))
                y = self._attention(layer, x, window, notes) if part == "attn" else self._moe(f"{name}.ffn", x, notes)
                streams = post[:, :, None] * y[:, None] + torch.einsum("tij,tid->tjd", mixing, streams)
                carried = pre
        logits = self._linear("head", self._norm("norm", torch.einsum("ti,tid->td", carried, streams)))
        gaps = torch.stack(notes.gaps).amin(0)
        return Result(logits, torch.stack(notes.experts, 1), torch.stack(notes.picks, 1), gaps)

    def engram_rows(self, layer, ids):
        """The table rows that each position reads: [tokens, columns]."""
        c = self.config
        longest, heads = c.engram_max_ngram_size, c.engram_n_heads
        columns = (longest - 1) * heads
        first = c.engram_layer_ids.index(layer) * columns
        primes = list(itertools.islice(_primes_from(c.engram_vocab_size), first, first + columns))
        bound = max(1, (2**63 - 1) // c.engram_compressed_vocab_size // 2)
        draws = np.random.default_rng(10007 * layer).integers(0, bound, longest, dtype=np.int64)
        rows = []
        for position in range(len(ids)):
            digest, row = 0, []
            for back, draw in enumerate(draws.tolist()):
                token = ids[position - back] if back <= position else c.engram_pad_token_id
                digest ^= self.folded_ids[token] * (2 * draw + 1)
                if back:
                    row += [sum(primes[:k]) + digest % primes[k] for k in range((back - 1) * heads, back * heads)]
            rows.append(row)
        return torch.tensor(rows)

    def _linear(self, name, x):
        return x @ self.weights[name].T

    def _rms(self, x):
        return (x.square().mean(-1, keepdim=True) + self.config.rms_norm_eps).sqrt()

    def _norm(self, name, x):
        return self.weights[name] * x / self._rms(x)

    def _hyper_connection(self, name, streams):
        """Weights for reading the streams and writing them, [tokens, streams], and for mixing them."""
        n, eta = self.config.hc_mult, self.config.hc_eps
        scale, base = self.weights[f"{name}_scale"], self.weights[f"{name}_base"].split([n, n, n * n])
        flat = streams.flatten(1)
        m = (self._linear(f"{name}_fn", flat) / self._rms(flat)).split([n, n, n * n], -1)
        pre = (scale[0] * m[0] + base[0]).sigmoid() + eta
        post = 2 * (scale[1] * m[1] + base[1]).sigmoid()
        mixing = (scale[2] * m[2] + base[2]).unflatten(1, (n, n)).softmax(2) + eta
        mixing = mixing / (mixing.sum(1, keepdim=True) + eta)
        for _ in range(self.config.hc_sinkhorn_iters - 1):
            mixing = mixing / (mixing.sum(2, keepdim=True) + eta)
            mixing = mixing / (mixing.sum(1, keepdim=True) + eta)
        return pre, post, mixing

    def _engram(self, layer, streams, ids):
        name, w, width = f"layers.{layer}.engram", self.weights, self.config.hidden_size
        memory = w[f"{name}.embed"][self.engram_rows(layer, ids)].flatten(1)
        projected = self._linear(f"{name}.wkv", memory).unflatten(1, (-1, width))
        keys, value = projected[:, :-1], projected[:, -1:]
        match = (streams * w[f"{name}.q_weight"] * w[f"{name}.k_weight"] * keys).sum(-1, keepdim=True)
        match = match / (self._rms(streams) * self._rms(keys) * math.sqrt(width))
        return streams + match.abs().clamp_min(1e-6).sqrt().copysign(match).sigmoid() * value

    def _frequencies(self, layer):
        c = self.config
        width = c.qk_rope_head_dim
        pair = torch.arange(width // 2, dtype=torch.float32)
        if c.compress_ratios[layer] == 0:
            return 1 / c.rope_theta ** (2 * pair / width)
        theta, yarn = c.compress_rope_theta, c.rope_scaling
        fast, slow = (
            width * math.log(yarn["original_max_position_embeddings"] / (2 * math.pi * turns)) / (2 * math.log(theta))
            for turns in (yarn["beta_fast"], yarn["beta_slow"])
        )
        low, high = max(math.floor(fast), 0), min(math.ceil(slow), width - 1)
        ramp = ((pair - low) / (high - low)).clamp(0, 1)
        return 1 / theta ** (2 * pair / width) * (1 - ramp + ramp / yarn["factor"])

    def _rotate(self, layer, x, positions):
        """RoPE on the trailing features of x: [rows, dim] or [rows, heads, dim]."""
        width = self.config.qk_rope_head_dim
        angles = positions[:, None] * self._frequencies(layer)
        if x.dim() == 3:
            angles = angles[:, None]
        even, odd = x[..., -width::2], x[..., 1 - width :: 2]
        turned = torch.stack([even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos()], -1)
        return torch.cat([x[..., :-width], turned.flatten(-2)], -1)

    def _window(self, tokens, cut):
        """Which window rows each position sees, when no sight line may cross `cut`: bool [tokens, tokens]."""
        position, row = torch.arange(tokens)[:, None], torch.arange(tokens)[None]
        return (row <= position) & (row > position - self.config.sliding_window) & ((row >= cut) | (position < cut))

    def _attention(self, layer, x, window, notes):
        c, name, positions = self.config, f"layers.{layer}.attn", torch.arange(len(x))
        latent = self._norm(f"{name}.q_norm", self._linear(f"{name}.wq_a", x))
        queries = self._rotate(layer, self._linear(f"{name}.wq_b", latent).unflatten(1, (-1, c.head_dim)), positions)
        entries = self._rotate(layer, self._norm(f"{name}.kv_norm", self._linear(f"{name}.wkv", x)), positions)
        seen = window
        if layer in c.kv_source_layer_ids:
            self._compress(layer, x, notes)
        if layer in c.index_source_layer_ids:
            self._select(layer, x, latent, notes)
        if c.compress_ratios[layer]:
            entries, seen = torch.cat([entries, notes.entries]), torch.cat([window, notes.selected], 1)
        scores = (queries @ entries.T / math.sqrt(c.head_dim)).masked_fill(~seen[:, None], -math.inf)
        sink = self.weights[f"{name}.attn_sink"].expand(len(x), -1)[:, :, None]
        heads = self._rotate(layer, torch.cat([scores, sink], -1).softmax(-1)[..., :-1] @ entries, -positions)
        per_group = self.weights[f"{name}.wo_a"].unflatten(0, (c.o_groups, -1))
        groups = torch.einsum("tgi,goi->tgo", heads.reshape(len(x), c.o_groups, -1), per_group)
        return self._linear(f"{name}.wo_b", groups.flatten(1))

    def _compress(self, layer, x, notes):
        name, ratio = f"layers.{layer}.attn", self.config.compress_ratios[layer]
        starts = torch.arange(len(x) // ratio) * ratio
        groups = x[starts[:, None] + torch.arange(ratio)]
        pooled = self._linear(f"{name}.compressor.wkv", groups)
        if ratio > 1:
            pooled = pooled * self._linear(f"{name}.compressor.wgate", groups).softmax(1)
        latent = self._norm(f"{name}.compressor.norm", pooled.sum(1))
        keys = self._norm(f"{name}.indexer.k_norm", self._linear(f"{name}.indexer.wk", latent))
        notes.entries, notes.keys = self._rotate(layer, latent, starts), self._rotate(layer, keys, starts)

    def _select(self, layer, x, latent, notes):
        c, name, positions = self.config, f"layers.{layer}.attn.indexer", torch.arange(len(x))
        queries = self._linear(f"{name}.wq_b", latent).unflatten(1, (-1, c.index_head_dim))
        per_head = (self._rotate(layer, queries, positions) @ notes.keys.T).relu()
        head_weights = self._linear(f"{name}.weights_proj", x) / math.sqrt(c.index_head_dim * c.index_n_heads)
        complete = (positions + 1) // c.compress_ratios[layer]
        visible = torch.arange(len(notes.keys)) < complete[:, None]
        scores = (head_weights[:, :, None] * per_head).sum(1).masked_fill(~visible, -math.inf)
        if layer == c.candidate_source_layer_id:
            self._publish_candidates(scores, complete, notes)
        elif notes.candidates is not None:
            scores = scores.masked_fill(~notes.candidates, -math.inf)
        notes.selected, gap = _top(scores, c.index_topk)
        notes.gaps.append(gap / _magnitude(scores))
        picks = [row.nonzero()[:, 0] for row in notes.selected]
        notes.picks.append(torch.stack([F.pad(row, (0, c.index_topk - len(row)), value=-1) for row in picks]))

    def _publish_candidates(self, scores, complete, notes):
        size, groups = self.config.candidate_block_size, scores.shape[1]
        blocks = F.pad(scores, (0, size - groups % size), value=-math.inf).unflatten(1, (-1, size)).amax(-1)
        newest = torch.arange(blocks.shape[1]) == (complete[:, None] - 1) // size
        chosen, gap = _top(blocks.masked_fill(newest, math.inf), self.config.candidate_topk_blocks)
        notes.candidates = chosen.repeat_interleave(size, 1)[:, :groups]
        notes.gaps.append(gap / _magnitude(blocks))

    def _moe(self, name, x, notes):
        c = self.config
        affinity = F.softplus(self._linear(f"{name}.gate", x)).sqrt()
        chosen, gap = _top(affinity + self.weights[f"{name}.gate.bias"], c.num_experts_per_tok)
        notes.experts.append(chosen.nonzero()[:, 1].reshape(len(x), -1))
        notes.gaps.append(gap)
        share = c.routed_scaling_factor * affinity * chosen / ((affinity * chosen).sum(1, keepdim=True) + 1e-20)
        y = self._expert(f"{name}.shared_experts", x)
        for expert, rows in enumerate(chosen.T):
            y[rows] += share[rows, expert, None] * self._expert(f"{name}.experts.{expert}", x[rows])
        return y

    def _expert(self, name, x):
        limit = self.config.swiglu_limit
        gate, up = self._linear(f"{name}.w1", x).clamp(max=limit), self._linear(f"{name}.w3", x).clamp(-limit, limit)
        return self._linear(f"{name}.w2", F.silu(gate) * up)


def _top(scores, k):
    """A mask of each row's k best scores above -inf, and how far the last of them leads the first one left out."""
    best, order = F.pad(scores, (0, k + 1), value=-math.inf).sort(dim=1, descending=True, stable=True)
    chosen = (order.argsort(1) < k)[:, : scores.shape[1]] & (scores > -math.inf)
    return chosen, torch.where(best[:, k] > -math.inf, best[:, k - 1] - best[:, k], math.inf)


def _magnitude(scores):
    return F.pad(scores.nan_to_num(neginf=0).abs(), (0, 1), value=1e-30).amax(1)


def _read_weights(checkpoint):
    """Every backbone tensor in float32, by its name without `.weight`."""
    stored = {}
    for shard in checkpoint.glob("*.safetensors"):
        stored |= load_file(shard)
    weights = {}
    for key, tensor in stored.items():
        if key.endswith(".scale") or key.startswith(("mtp.", "vision.", "aligner.")):
            continue
        name = key.removesuffix(".weight")
        values = _unpack_fp4(tensor) if tensor.dtype == torch.int8 else tensor.float()
        if f"{name}.scale" in stored:
            scale = 2.0 ** (stored[f"{name}.scale"].view(torch.uint8).float() - 127)
            for axis in (0, 1):
                scale = scale.repeat_interleave(values.shape[axis] // scale.shape[axis], axis)
            values = values * scale
        weights[name] = values
    return weights


def _unpack_fp4(packed):
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    pairs = packed.view(torch.uint8).long()
    return torch.cat([magnitudes, -magnitudes])[torch.stack([pairs % 16, pairs // 16], -1).flatten(1)]


def _fold_vocabulary(tokenizer):
    """Each token's class, when case, accents and spacing are ignored. Enough for the test tokenizers' alphabet."""
    classes, folded_ids = {}, []
    for token in range(tokenizer.get_vocab_size()):
        text = tokenizer.decode([token], skip_special_tokens=False)
        decomposed = unicodedata.normalize("NFD", unicodedata.normalize("NFKC", text))
        key = "".join(char.lower() for char in decomposed if not unicodedata.category(char).startswith("M"))
        key = re.sub(r"[ \t\r\n]+", " ", key)
        if "\ufffd" in text:
            key = tokenizer.id_to_token(token)
        elif key != " ":
            key = key.strip(" \v\f\x85") or text
        folded_ids.append(classes.setdefault(key, len(classes)))
    return folded_ids


def _primes_from(start):
    return (n for n in itertools.count(max(start, 2)) if all(n % d for d in range(2, math.isqrt(n) + 1)))
