"""DSpark: a few stages that guess a block of tokens in one pass, from the backbone's features."""

from collections.abc import Callable

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.functional import pad

from sgl_engram.configs.deepseek_v41 import DeepseekV41Config
from sgl_engram.layers.step import Step
from sgl_engram.layers.weights import Weights
from sgl_engram.models.base import Model
from sgl_engram.models.deepseek_v41.attention import DraftAttention
from sgl_engram.models.deepseek_v41.layer import Layer, Residual


class DSpark:
    """It always runs the block that it was trained on, since each row sees the others, and keeps the first guesses."""

    def __init__(
        self, config: DeepseekV41Config, backbone: Model, rope: Tensor, round_wo_a: bool, weights: Weights
    ) -> None:
        self._ops, self._config, self._backbone, self.rows = weights.ops, config, backbone, config.dspark_block_size
        hidden, rank, stages = config.hidden_size, config.dspark_markov_rank, range(config.num_nextn_predict_layers)
        stage_config = replace(
            config,
            n_routed_experts=config.dspark_n_routed_experts,
            num_experts_per_tok=config.dspark_num_experts_per_tok,
        )
        self._attentions, self._layers = [], []
        for stage in stages:
            index = config.num_hidden_layers + stage
            self._attentions.append(DraftAttention(config, index, rope, round_wo_a, weights / stage / "attn"))
            self._layers.append(Layer(stage_config, index, rope, self._attentions[-1], weights / stage))
        first, last = weights / stages[0], weights / stages[-1]
        self._main_proj = first.fp8({"main_proj": hidden}, len(config.dspark_target_layer_ids) * hidden)
        self._main_norm = first.norm("main_norm", hidden)
        self._every_wkv = weights.fp8({f"{stage}.attn.wkv": config.head_dim for stage in stages}, hidden)
        self._norm = last.norm("norm", hidden)
        self._markov_embed = last.plain("markov_head.embed.weight", "embedding", config.vocab_size, rank)
        self._markov_head = last.matrix(["markov_head.head"], config.vocab_size, rank)
        self._confidence = last.matrix(["confidence_head.proj"], 1, hidden + rank)

    def store_context(self, features: Tensor, step: Step) -> None:
        """features [rows, target layers, hidden] are the mean streams that entered those layers."""
        ops = self._ops
        context = ops.rms_norm(
            ops.linear(features.flatten(1), self._main_proj), self._main_norm, self._config.rms_norm_eps
        )
        each = ops.linear(context, self._every_wkv).split(self._config.head_dim, 1)
        for attention, kv in zip(self._attentions, each, strict=True):
            attention.store_context(kv, step)

    def __call__(self, anchors: Tensor, step: Step, draw: Callable[[Tensor, int], Tensor]) -> tuple[Tensor, Tensor]:
        config = self._config
        read, hidden = self._run_stages(
            pad(anchors[:, None], (0, self.rows - 1), value=config.dspark_noise_token_id), step
        )
        logits = self._backbone.logits(hidden).unflatten(0, (-1, self.rows))
        tokens, previous = [anchors], []
        for index in range(config.drafts):  # the Markov head tells each guess which token came before it
            previous.append(self._markov_embed.index_select(0, tokens[-1]))
            tokens.append(draw(logits[:, index] + self._ops.dense(previous[-1], self._markov_head, True), index))
        judged = torch.cat([read.unflatten(0, (-1, self.rows))[:, : config.drafts], torch.stack(previous, 1)], -1)
        return torch.stack(tokens[1:], 1), (judged.float() * self._confidence).sum(-1)

    def _run_stages(self, ids: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """[sequences, rows] -> what is read from the streams at the end, before and after its norm."""
        ops, copies, eps = self._ops, self._config.hc_mult, self._config.rms_norm_eps
        embedded = self._backbone.embed(ids.flatten())
        streams, x = embedded[:, None].repeat(1, copies, 1), ops.rms_norm(embedded, self._layers[0].attn_norm, eps)
        in_image = ids.new_zeros(len(x), dtype=torch.bool)
        norms = [*(layer.attn_norm for layer in self._layers[1:]), self._norm]
        for layer, norm in zip(self._layers, norms, strict=True):
            residual, output, mix = layer.feed_forward(
                layer.attend(Residual(streams, x, in_image, None, None), step), step
            )
            streams, x = ops.hyper_step(residual.streams, output, mix, norm, eps)
        return (mix[:, :copies, None] * streams).sum(1).to(x.dtype), x
