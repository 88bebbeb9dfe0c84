"""The stack: attention and a gated MLP in each layer, both on a normalised residual."""

import functools
from typing import NamedTuple

from torch import Tensor

from sgl_engram.configs.llama import LlamaConfig, layer_pool
from sgl_engram.layers.dense import ColumnParallelLinear, GatedMlp, RowParallelLinear, Vocabulary
from sgl_engram.layers.engram.tables.readers import Table
from sgl_engram.layers.rope import rope_table
from sgl_engram.layers.step import Step
from sgl_engram.layers.weights import Weights
from sgl_engram.models.base import Features, ModelOptions, Stage, Tokens


class Entering(NamedTuple):
    """A layer's input, once its keys and values are in the pool."""

    residual: Tensor  # [rows, hidden]
    queries: Tensor  # [rows, heads, head_dim], rotated


class Attention:
    def __init__(self, config: LlamaConfig, layer: int, rope: Tensor, weights: Weights) -> None:
        self._ops, self._pool, self._rope, self._dim = weights.ops, layer_pool(layer), rope, config.head_dim
        heads, kv_heads, hidden = config.num_attention_heads, config.num_key_value_heads, config.hidden_size
        own = weights.parallel.layout.attention
        own_kv = own.among(kv_heads)
        self._heads, self._kv_heads = heads // own.count, kv_heads // own_kv.count
        outputs = {"q_proj": heads * self._dim, "k_proj": kv_heads * self._dim, "v_proj": kv_heads * self._dim}
        shares = {"q_proj": own, "k_proj": own_kv, "v_proj": own_kv}
        self._qkv = ColumnParallelLinear(outputs, hidden, shares, config.attention_bias, weights)
        self._out = RowParallelLinear("o_proj", hidden, heads * self._dim, config.attention_bias, weights)

    def store(self, x: Tensor, step: Step) -> Tensor:
        """Write the keys and values of x [rows, hidden], and return its queries."""
        q, k, v = self._qkv(x).unflatten(1, (-1, self._dim)).split([self._heads, self._kv_heads, self._kv_heads], 1)
        return self._ops.rotate_and_store(q, k, v, self._rope, False, step.rows, step.pools.paged[self._pool])

    def __call__(self, queries: Tensor, step: Step) -> Tensor:
        """-> [rows, hidden]."""
        paged, decoding = step.pools.paged[self._pool], step.decoding
        mixed = self._ops.paged_attend(queries, step.rows, paged, self._kv_heads, self._dim, self._dim**-0.5, decoding)
        return self._out(mixed.flatten(1))


class Layer:
    def __init__(self, config: LlamaConfig, index: int, rope: Tensor, weights: Weights) -> None:
        self.attention_norm = weights.norm("input_layernorm", config.hidden_size)
        self.attention = Attention(config, index, rope, weights / "self_attn")
        self.mlp_norm = weights.norm("post_attention_layernorm", config.hidden_size)
        self.mlp = GatedMlp(config.hidden_size, config.intermediate_size, config.mlp_bias, weights / "mlp")


class Llama:
    """A stage ends by storing the next layer's keys and values, so the last one runs only the rows with results."""

    engram_hasher = vision = draft = None
    divided_fields = ()
    engram_tables: dict[int, Table] = {}

    def __init__(self, config: LlamaConfig, options: ModelOptions, weights: Weights) -> None:
        self._ops, self._eps, layers = weights.ops, config.rms_norm_eps, range(config.num_hidden_layers)
        rope = rope_table(config.head_dim, config.rope_theta, config.rope_scaling, options.context_len, weights.device)
        vocabulary = Vocabulary(config.vocab_size, config.hidden_size, config.tie_word_embeddings, weights)
        self.embed, self.logits = vocabulary.embed, vocabulary.logits
        self._layers = [Layer(config, index, rope, weights / "model" / "layers" / index) for index in layers]
        self._norm = weights.norm("model.norm", config.hidden_size)
        self.stages: list[Stage] = [self._begin, *(functools.partial(self._run_layer, index) for index in layers)]

    def _begin(self, tokens: Tokens, step: Step) -> Entering:
        first = self._layers[0]
        x = self._ops.rms_norm(tokens.embedded, first.attention_norm, self._eps)
        return Entering(tokens.embedded, first.attention.store(x, step))

    def _run_layer(self, index: int, entering: Entering, step: Step) -> Entering | Features:
        layer, add_and_norm = self._layers[index], self._ops.add_rms_norm
        attended = layer.attention(entering.queries, step)
        x, residual = add_and_norm(attended, entering.residual, layer.mlp_norm, self._eps)
        if index + 1 == len(self._layers):
            return Features(add_and_norm(layer.mlp(x), residual, self._norm, self._eps)[0], None)
        following = self._layers[index + 1]
        x, residual = add_and_norm(layer.mlp(x), residual, following.attention_norm, self._eps)
        return Entering(residual, following.attention.store(x, step))
