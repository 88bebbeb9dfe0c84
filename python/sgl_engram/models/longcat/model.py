"""The stack. A layer is two sublayers, and experts that read in the first and are added after the second."""

import functools
from typing import NamedTuple

from torch import Tensor

from sgl_engram.configs.longcat import LongcatConfig
from sgl_engram.layers.dense import GatedMlp, Vocabulary
from sgl_engram.layers.engram.tables.readers import Table
from sgl_engram.layers.rope import rope_table
from sgl_engram.layers.step import Step
from sgl_engram.layers.weights import Weights
from sgl_engram.models.base import Features, ModelOptions, Stage, Tokens
from sgl_engram.models.longcat.attention import LatentAttention
from sgl_engram.models.longcat.experts import ShortcutExperts
from sgl_engram.models.longcat.ngram import NgramEmbedding


class Entering(NamedTuple):
    """A sublayer's input, once its records are in the pool."""

    residual: Tensor  # [rows, hidden]
    queries: Tensor  # [rows, heads, record]
    shortcut: Tensor | None  # [rows, hidden]: the experts' result, on its way past a layer's second sublayer
    routing: Tensor | None  # int32 [rows, layers, experts per token], if it is kept


class Sublayer:
    def __init__(self, config: LongcatConfig, index: int, rope: Tensor, weights: Weights) -> None:
        layer, half = divmod(index, 2)
        weights, hidden = weights / layer, config.hidden_size
        self.attention_norm = weights.norm(f"input_layernorm.{half}", hidden)
        self.attention = LatentAttention(config, index, rope, weights / "self_attn" / half)
        self.mlp_norm = weights.norm(f"post_attention_layernorm.{half}", hidden)
        self.mlp = GatedMlp(hidden, config.ffn_hidden_size, False, weights / "mlps" / half)
        self.experts = None if half else ShortcutExperts(config, weights / "mlp")


class Longcat:
    """Each sublayer is a stage, which ends by storing the next one's records."""

    engram_hasher = vision = draft = None
    divided_fields = ()
    engram_tables: dict[int, Table] = {}

    def __init__(self, config: LongcatConfig, options: ModelOptions, weights: Weights) -> None:
        self._ops, self._config, self._eps = weights.ops, config, config.rms_norm_eps
        self._keep_routing, trunk, sublayers = options.keep_routing, weights / "model", range(config.num_hidden_layers)
        rope = rope_table(
            config.qk_rope_head_dim, config.rope_theta, config.rope_scaling, options.context_len, weights.device
        )
        vocabulary = Vocabulary(config.vocab_size, config.hidden_size, config.tie_word_embeddings, weights)
        self.embed, self.logits = vocabulary.embed, vocabulary.logits
        self._ngrams = NgramEmbedding(config, config.ngram, trunk / "ngram_embeddings") if config.ngram else None
        self._sublayers = [Sublayer(config, index, rope, trunk / "layers") for index in sublayers]
        self._norm = trunk.norm("norm", config.hidden_size)
        self.stages: list[Stage] = [self._begin, *(functools.partial(self._run_sublayer, index) for index in sublayers)]

    def _begin(self, tokens: Tokens, step: Step) -> Entering:
        config, first, (ids, _, embedded) = self._config, self._sublayers[0], tokens
        residual = self._ngrams(embedded, step) if self._ngrams else embedded
        queries = first.attention.store(self._ops.rms_norm(residual, first.attention_norm, self._eps), step)
        routing = ids.new_empty(len(ids), config.num_layers, config.moe_topk) if self._keep_routing else None
        return Entering(residual, queries, None, routing)

    def _run_sublayer(self, index: int, entering: Entering, step: Step) -> Entering | Features:
        sublayer, add_and_norm = self._sublayers[index], self._ops.add_rms_norm
        residual, queries, shortcut, routing = entering
        x, residual = add_and_norm(sublayer.attention(queries, step), residual, sublayer.mlp_norm, self._eps)
        if sublayer.experts:
            finish, chosen = sublayer.experts.start(x, step)
            output, shortcut = sublayer.mlp(x), finish()
            if routing is not None:
                routing[:, index // 2] = chosen
        else:
            assert shortcut is not None
            output, shortcut = sublayer.mlp(x).add_(shortcut), None
        if index + 1 == len(self._sublayers):
            return Features(add_and_norm(output, residual, self._norm, self._eps)[0], routing)
        following = self._sublayers[index + 1]
        x, residual = add_and_norm(output, residual, following.attention_norm, self._eps)
        return Entering(residual, following.attention.store(x, step), shortcut, routing)
