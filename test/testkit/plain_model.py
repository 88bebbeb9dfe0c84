"""DeepSeek-V4.1, as plainly as it can be written: the oracle for checkpoints and modes without goldens.

It shares no code with the server. There is no cache or rounding: every call runs whole sequences through every layer
and every expert in float32, and attention is a masked softmax over everything. `forward` and `draft` take leading batch
axes, written `...`, and are differentiable, which is how v41-nano is trained.
"""

import itertools
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer

from testkit.plain_vision import encode_images
from testkit.plain_weights import fold_vocabulary, read_weights


@dataclass(frozen=True)
class Result:
    logits: torch.Tensor  # [tokens, vocab]
    experts: torch.Tensor  # [tokens, layers, experts per token], ascending
    picks: torch.Tensor  # [tokens, index sources, top-k], ascending, then -1
    gaps: torch.Tensor  # [tokens]: the narrowest top-k cut at each position; rounding may flip a very narrow one
    features: torch.Tensor  # [tokens, target layers * hidden]: what the draft stages read

    @property
    def logprobs(self):
        return self.logits.log_softmax(-1)

    @property
    def smallest_gap(self):
        return self.gaps.min().item()


@dataclass
class Notes:
    """What one pass knows of its rows, and what its layers leave for later layers and for the result."""

    positions: torch.Tensor  # [..., tokens]
    in_image: torch.Tensor  # bool [..., tokens]
    context: torch.Tensor | None = None  # [..., earlier tokens, hidden], in a draft
    entries: torch.Tensor | None = None  # [..., groups, head_dim], from the latest KV source
    keys: torch.Tensor | None = None  # [..., groups, index_head_dim], likewise
    selected: torch.Tensor | None = None  # bool [..., tokens, groups], from the latest index source
    candidates: torch.Tensor | None = None  # bool [..., tokens, groups]
    experts: list = field(default_factory=list)  # masks, like `picks`
    picks: list = field(default_factory=list)
    gaps: list = field(default_factory=list)
    features: list = field(default_factory=list)


class PlainModel:
    def __init__(self, checkpoint):
        checkpoint = Path(checkpoint)
        config = json.loads((checkpoint / "config.json").read_text(encoding="utf-8"))
        self.config = SimpleNamespace(**config["text_config"])
        self.vision, self.image_token = SimpleNamespace(**config["vision_config"]), config["image_token_id"]
        self.weights = read_weights(checkpoint)
        self.folded_ids = torch.tensor(fold_vocabulary(Tokenizer.from_file(str(checkpoint / "tokenizer.json"))))
        self.frequencies = [self._frequencies(ratio) for ratio in self.config.compress_ratios]

    def run(self, ids, bounded=None, images=()):
        """Every position's outputs, for one sequence.

        `bounded` is the prompt's length n, to run under bounded decoder replay. From the last KV source up, positions
        from n - W on then see no window row before n - W. `images` has the patches [rows, columns, values] of each span
        in `ids`.
        """
        c, ids = self.config, torch.tensor(ids)
        embeddings, in_image = self.weights["embed"][ids], (ids == self.image_token) & bool(images)
        if images:
            embeddings[in_image] = torch.cat([self._span(patches) for patches in images])
        cuts = [0] * c.num_hidden_layers
        if bounded is not None:
            cuts = [(bounded - c.sliding_window) * (layer >= max(c.kv_source_layer_ids)) for layer in range(len(cuts))]
        logits, notes = self.forward(ids, embeddings, in_image, [self.window(len(ids), cut) for cut in cuts])
        experts = _listed(torch.stack(notes.experts, 1), c.num_experts_per_tok)
        picks = torch.stack([_listed(selected, c.index_topk) for selected in notes.picks], 1)
        return Result(logits, experts, picks, torch.stack(notes.gaps).amin(0), torch.cat(notes.features, -1))

    def forward(self, ids, embeddings, in_image, windows):
        """Logits [..., tokens, vocab] and the pass's notes. `windows` has each layer's [..., tokens, tokens]."""
        c, notes = self.config, Notes(torch.arange(ids.shape[-1]), in_image)
        streams, carried = self._start(embeddings)
        for layer, window in enumerate(windows):
            if layer in c.engram_layer_ids:
                streams = self._engram(layer, streams, ids, in_image)
            if layer in c.dspark_target_layer_ids:
                notes.features.append(streams.mean(-2))
            streams, carried = self._layer(layer, streams, carried, window, notes)
        return self._linear("head", self._norm("norm", _collapse(streams, carried))), notes

    def draft(self, features, starts, ids, visible=True):
        """Logits [..., drafts, block, vocab], and confidences [..., drafts, block] before the sigmoid.

        A draft's anchor is at position `starts` [..., drafts], and it reads `features` [..., tokens, width] before
        that, where `visible` [..., drafts, tokens] allows. `ids` [..., drafts, block] has the token before each guess,
        so the anchor first.
        """
        c, w, last = self.config, self.weights, f"mtp.{self.config.num_nextn_predict_layers - 1}"
        drafts, block = ids.shape[-2:]
        slot, owner = torch.arange(block), torch.arange(drafts * block) // block
        age = starts[..., None] - torch.arange(features.shape[-2])
        behind = ((age > 0) & (age <= c.sliding_window) & visible)[..., owner, :]
        seen = torch.cat([(owner[:, None] == owner).expand(*behind.shape[:-1], -1), behind], -1)
        positions = (starts[..., None] + slot).flatten(-2)
        context = self._norm("mtp.0.main_norm", self._linear("mtp.0.main_proj", features))
        notes = Notes(positions, torch.zeros_like(positions, dtype=torch.bool), context)
        inputs = ids.masked_fill(slot > 0, c.dspark_noise_token_id).flatten(-2)
        streams, carried = self._start(F.embedding(inputs, w["embed"]))
        for stage in range(c.num_nextn_predict_layers):
            streams, carried = self._layer(c.num_hidden_layers + stage, streams, carried, seen, notes)
        y = _collapse(streams, carried).unflatten(-2, (drafts, block))
        markov = F.embedding(ids, w[f"{last}.markov_head.embed"])
        logits = self._linear("head", self._norm(f"{last}.norm", y)) + self._linear(f"{last}.markov_head.head", markov)
        return logits, self._linear(f"{last}.confidence_head.proj", torch.cat([y, markov], -1)).squeeze(-1)

    def window(self, tokens, cut=0):
        """Which window rows each position sees, when no sight line may cross `cut`: bool [tokens, tokens]."""
        position, row = torch.arange(tokens)[:, None], torch.arange(tokens)[None]
        return (row <= position) & (row > position - self.config.sliding_window) & ((row >= cut) | (position < cut))

    def engram_rows(self, layer, ids, in_image=False):
        """The table rows that each position reads: [..., tokens, columns]."""
        c, ids = self.config, torch.as_tensor(ids)
        longest, heads = c.engram_max_ngram_size, c.engram_n_heads
        columns = (longest - 1) * heads
        first = c.engram_layer_ids.index(layer) * columns
        primes = list(itertools.islice(_primes_from(c.engram_vocab_size), first, first + columns))
        bound = max(1, (2**63 - 1) // c.engram_compressed_vocab_size // 2)
        draws = np.random.default_rng(10007 * layer).integers(0, bound, longest, dtype=np.int64)
        earlier = self.folded_ids[ids].masked_fill(torch.zeros_like(ids, dtype=torch.bool) | in_image, -1)
        digest, blocked, rows = 0, False, []
        for back, draw in enumerate(draws.tolist()):
            blocked = (earlier < 0) | blocked
            digest = (torch.where(blocked, self.folded_ids[c.engram_pad_token_id], earlier) * (2 * draw + 1)) ^ digest
            if back:
                rows += [sum(primes[:k]) + digest % primes[k] for k in range((back - 1) * heads, back * heads)]
            earlier = F.pad(earlier[..., :-1], (1, 0), value=-1)
        return torch.stack(rows, -1)

    def _span(self, patches):
        w, cells = self.weights, encode_images(self.vision, self.weights, patches)
        lines = torch.cat([cells, w["image_newline"].expand(len(cells), 1, -1)], 1)
        return torch.cat([w["image_start"][None], lines.flatten(0, 1), w["image_end"][None]])

    def _name(self, layer):
        """The draft stages are numbered on from the last layer."""
        stage = layer - self.config.num_hidden_layers
        return f"layers.{layer}" if stage < 0 else f"mtp.{stage}"

    def _linear(self, name, x):
        return x @ self.weights[name].T

    def _norm(self, name, x):
        """Without a name, it has no weights."""
        return F.rms_norm(x, x.shape[-1:], name and self.weights[name], self.config.rms_norm_eps)

    def _start(self, embeddings):
        """The streams [..., tokens, streams, hidden], and the weights with which the first sublayer reads them."""
        copies = self.config.hc_mult
        return torch.stack([embeddings] * copies, -2), (torch.arange(copies) == 0).float()

    def _layer(self, layer, streams, carried, window, notes):
        name = self._name(layer)
        for part in ("attn", "ffn"):
            pre, post, mixing = self._hyper_connection(f"{name}.hc_{part}", streams)
            x = self._norm(f"{name}.{part}_norm", _collapse(streams, carried))
            y = self._attention(layer, x, window, notes) if part == "attn" else self._moe(layer, x, notes)
            streams, carried = post[..., None] * y[..., None, :] + mixing.mT @ streams, pre
        return streams, carried

    def _hyper_connection(self, name, streams):
        """Weights for reading the streams and writing them, [..., tokens, streams], and for mixing them."""
        n, eta = self.config.hc_mult, self.config.hc_eps
        scale, base = self.weights[f"{name}_scale"].unbind(), self.weights[f"{name}_base"].split([n, n, n * n])
        m = self._linear(f"{name}_fn", self._norm(None, streams.flatten(-2))).split([n, n, n * n], -1)
        pre = (scale[0] * m[0] + base[0]).sigmoid() + eta
        post = 2 * (scale[1] * m[1] + base[1]).sigmoid()
        mixing = (scale[2] * m[2] + base[2]).unflatten(-1, (n, n)).softmax(-1) + eta
        mixing = mixing / (mixing.sum(-2, keepdim=True) + eta)
        for _ in range(self.config.hc_sinkhorn_iters - 1):
            mixing = mixing / (mixing.sum(-1, keepdim=True) + eta)
            mixing = mixing / (mixing.sum(-2, keepdim=True) + eta)
        return pre, post, mixing

    def _engram(self, layer, streams, ids, in_image):
        name, w, width = f"layers.{layer}.engram", self.weights, self.config.hidden_size
        memory = F.embedding(self.engram_rows(layer, ids, in_image), w[f"{name}.embed"]).flatten(-2)
        keys, value = self._linear(f"{name}.wkv", memory).unflatten(-1, (-1, width)).split(self.config.hc_mult, -2)
        match = self._norm(None, streams) * self._norm(None, keys) * (w[f"{name}.q_weight"] * w[f"{name}.k_weight"])
        match = match.sum(-1, keepdim=True) / math.sqrt(width)
        gate = match.abs().clamp_min(1e-6).sqrt().copysign(match).sigmoid()
        return streams + gate.masked_fill(in_image[..., None, None], 0) * value

    def _frequencies(self, ratio):
        c = self.config
        width = c.qk_rope_head_dim
        pair = torch.arange(width // 2, dtype=torch.float32)
        if ratio == 0:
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
        """RoPE on the trailing features of x [..., dim], by `positions` [...]. A pair is one complex number."""
        width, angles = self.config.qk_rope_head_dim, positions[..., None] * self.frequencies[layer]
        kept, pairs = x.split([x.shape[-1] - width, width], -1)
        pairs = torch.view_as_complex(pairs.unflatten(-1, (-1, 2)).contiguous())
        return torch.cat([kept, torch.view_as_real(pairs * torch.complex(angles.cos(), angles.sin())).flatten(-2)], -1)

    def _window_entries(self, layer, x, positions):
        name = f"{self._name(layer)}.attn"
        return self._rotate(layer, self._norm(f"{name}.kv_norm", self._linear(f"{name}.wkv", x)), positions)

    def _attention(self, layer, x, seen, notes):
        c, name, per_head = self.config, f"{self._name(layer)}.attn", notes.positions[..., None]
        latent = self._norm(f"{name}.q_norm", self._linear(f"{name}.wq_a", x))
        queries = self._rotate(layer, self._linear(f"{name}.wq_b", latent).unflatten(-1, (-1, c.head_dim)), per_head)
        entries = self._window_entries(layer, x, notes.positions)
        if layer in c.kv_source_layer_ids:
            self._compress(layer, x, notes)
        if layer in c.index_source_layer_ids:
            self._select(layer, x, latent, notes)
        if c.compress_ratios[layer]:
            entries, seen = torch.cat([entries, notes.entries], -2), torch.cat([seen, notes.selected], -1)
        if notes.context is not None:
            context = self._window_entries(layer, notes.context, torch.arange(notes.context.shape[-2]))
            entries = torch.cat([entries, context], -2)
        heads = self._rotate(layer, self._attend(queries, entries, seen, self.weights[f"{name}.attn_sink"]), -per_head)
        per_group = self.weights[f"{name}.wo_a"].unflatten(0, (c.o_groups, -1))
        groups = torch.einsum("...gi,goi->...go", heads.flatten(-2).unflatten(-1, (c.o_groups, -1)), per_group)
        return self._linear(f"{name}.wo_b", groups.flatten(-2))

    def _attend(self, queries, entries, seen, sink):
        """Each head also has a sink, which takes a share of the softmax and has no value."""
        scores = torch.einsum("...thd,...ed->...the", queries, entries / math.sqrt(self.config.head_dim))
        scores = torch.where(seen[..., None, :], scores, -math.inf)
        shares = torch.cat([scores, sink[:, None].expand(*scores.shape[:-1], 1)], -1).softmax(-1)
        return torch.einsum("...the,...ed->...thd", shares[..., :-1].contiguous(), entries)

    def _compress(self, layer, x, notes):
        name, ratio = f"layers.{layer}.attn", self.config.compress_ratios[layer]
        starts = torch.arange(x.shape[-2] // ratio) * ratio
        groups = x[..., : len(starts) * ratio, :].unflatten(-2, (len(starts), ratio))
        pooled = self._linear(f"{name}.compressor.wkv", groups)
        if ratio > 1:
            pooled = pooled * self._linear(f"{name}.compressor.wgate", groups).softmax(-2)
        latent = self._norm(f"{name}.compressor.norm", pooled.sum(-2))
        keys = self._norm(f"{name}.indexer.k_norm", self._linear(f"{name}.indexer.wk", latent))
        notes.entries, notes.keys = self._rotate(layer, latent, starts), self._rotate(layer, keys, starts)

    def _select(self, layer, x, latent, notes):
        c, name, positions = self.config, f"layers.{layer}.attn.indexer", notes.positions[..., None]
        queries = self._linear(f"{name}.wq_b", latent).unflatten(-1, (-1, c.index_head_dim))
        per_head = torch.einsum("...thd,...ed->...the", self._rotate(layer, queries, positions), notes.keys).relu()
        head_weights = self._linear(f"{name}.weights_proj", x) / math.sqrt(c.index_head_dim * c.index_n_heads)
        complete = (positions + 1) // c.compress_ratios[layer]
        visible = torch.arange(notes.keys.shape[-2]) < complete
        scores = (head_weights[..., None] * per_head).sum(-2).masked_fill(~visible, -math.inf)
        if layer == c.candidate_source_layer_id:
            self._publish_candidates(scores, complete, notes)
        elif notes.candidates is not None:
            scores = scores.masked_fill(~notes.candidates, -math.inf)
        notes.selected, gap = _top(scores, c.index_topk)
        notes.gaps.append(gap / _magnitude(scores))
        notes.picks.append(notes.selected)

    def _publish_candidates(self, scores, complete, notes):
        size, groups = self.config.candidate_block_size, scores.shape[-1]
        blocks = F.pad(scores, (0, size - groups % size), value=-math.inf).unflatten(-1, (-1, size)).amax(-1)
        newest = torch.arange(blocks.shape[-1]) == (complete - 1) // size
        chosen, gap = _top(blocks.masked_fill(newest, math.inf), self.config.candidate_topk_blocks)
        notes.candidates = chosen.repeat_interleave(size, -1)[..., :groups]
        notes.gaps.append(gap / _magnitude(blocks))

    def _moe(self, layer, x, notes):
        c, w, name = self.config, self.weights, f"{self._name(layer)}.ffn"
        affinity = F.softplus(self._linear(f"{name}.gate", x)).sqrt()
        bias = torch.where(notes.in_image[..., None], w[f"{name}.gate.bias_vl"], w[f"{name}.gate.bias"])
        count = c.num_experts_per_tok if layer < c.num_hidden_layers else c.dspark_num_experts_per_tok
        chosen, gap = _top(affinity + bias, count)
        notes.experts.append(chosen)
        notes.gaps.append(gap)
        share = affinity * chosen
        share = c.routed_scaling_factor * share / (share.sum(-1, keepdim=True) + 1e-20)
        inner = self._swiglu(*(torch.einsum("...d,eid->...ei", x, w[f"{name}.experts.{up}"]) for up in ("w1", "w3")))
        routed = torch.einsum("...ei,edi->...d", share[..., None] * inner, w[f"{name}.experts.w2"])
        inner = self._swiglu(*(self._linear(f"{name}.shared_experts.{up}", x) for up in ("w1", "w3")))
        return routed + self._linear(f"{name}.shared_experts.w2", inner)

    def _swiglu(self, gate, up):
        limit = self.config.swiglu_limit
        return F.silu(F.hardtanh(gate, -math.inf, limit)) * F.hardtanh(up, -limit, limit)


def _collapse(streams, weights):
    return (weights[..., None] * streams).sum(-2)


def _top(scores, k):
    """A mask of each row's k best scores above -inf, and how far the last of them leads the first one left out."""
    best, order = F.pad(scores.detach(), (0, k + 1), value=-math.inf).sort(dim=-1, descending=True, stable=True)
    chosen = (order.argsort(-1) < k)[..., : scores.shape[-1]] & (scores > -math.inf)
    return chosen, torch.where(best[..., k] > -math.inf, best[..., k - 1] - best[..., k], math.inf)


def _listed(mask, k):
    """Where each row of `mask` is set, ascending, and then -1: [..., k]."""
    is_set, places = F.pad(mask, (0, k)).sort(dim=-1, descending=True, stable=True)
    return torch.where(is_set, places, -1)[..., :k]


def _magnitude(scores):
    return F.pad(scores.nan_to_num(neginf=0).abs(), (0, 1), value=1e-30).amax(-1)


def _primes_from(start):
    return (n for n in itertools.count(max(start, 2)) if all(n % d for d in range(2, math.isqrt(n) + 1)))
