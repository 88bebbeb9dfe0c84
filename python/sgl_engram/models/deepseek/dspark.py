"""DSpark: a few stages that guess a block of tokens in one pass, from the backbone's features."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from sgl_engram.configs.deepseek import DRAFT_CONTEXT, DeepseekConfig
from sgl_engram.layers.step import Step
from sgl_engram.layers.weights import Weights
from sgl_engram.models.base import Model
from sgl_engram.models.deepseek.attention import DraftAttention
from sgl_engram.models.deepseek.hyper_connections import Reader
from sgl_engram.models.deepseek.layer import Layer
from sgl_engram.models.deepseek.variant import Variant
from sgl_kernel_ext.rows import Recent


class DraftContext:
    """Writes each draft stage's window from the rows that the backbone runs."""

    def __init__(self, config: DeepseekConfig, variant: Variant, rope: Tensor, weights: Weights) -> None:
        self._ops, self._eps, self._rope, self._form = weights.ops, config.rms_norm_eps, rope, variant.window_format
        hidden, dim, stages = config.hidden_size, config.head_dim, range(config.draft_stages)
        self._main_proj = weights.fp8({"0.main_proj": hidden}, len(config.dspark_target_layer_ids) * hidden)
        self._main_norm = weights.norm("0.main_norm", hidden)
        self._wkv = weights.fp8({f"{stage}.attn.wkv": dim for stage in stages}, hidden)
        self._kv_norms = [weights.norm(f"{stage}.attn.kv_norm", dim) for stage in stages]

    def store(self, features: Tensor, step: Step) -> None:
        """features [own rows, target layers, hidden] are the means of the streams at those layers."""
        ops = self._ops
        context = ops.rms_norm(ops.linear(features.flatten(1), self._main_proj), self._main_norm, self._eps)
        each = step.division.gather(ops.linear(context, self._wkv)).chunk(len(self._kv_norms), 1)
        for kv, norm, ring in zip(each, self._kv_norms, step.pools.rings[DRAFT_CONTEXT], strict=True):
            fresh = ops.window_records(kv, norm, self._eps, self._rope, step.rows, form=self._form)
            ops.store_recent(Recent(fresh, ring), step.rows)


class DSpark:
    """It always runs the block that it was trained on, since each row sees the others, and keeps the first guesses."""

    def __init__(
        self,
        config: DeepseekConfig,
        variant: Variant,
        backbone: Model,
        rope: Tensor,
        round_wo_a: bool,
        weights: Weights,
    ) -> None:
        self._ops, self._config, self._backbone, self.rows = weights.ops, config, backbone, config.dspark_block_size
        hidden, rank, stages = config.hidden_size, config.dspark_markov_rank, range(config.draft_stages)
        self._layers = []
        for stage in stages:
            index = config.num_hidden_layers + stage
            attention = DraftAttention(config, variant, index, rope, round_wo_a, weights / stage / "attn")
            self._layers.append(Layer(config, variant, index, attention, weights / stage))
        last, (embed, head) = weights / stages[-1], variant.markov_names
        self._reader = Reader.of_head(config, variant, last)
        self._markov_embed = last.plain(f"markov_head.{embed}.weight", "embedding", config.vocab_size, rank)
        self._markov_head = last.matrix([f"markov_head.{head}"], config.vocab_size, rank)
        self._confidence = last.matrix(["confidence_head.proj"], 1, hidden + rank)

    def __call__(self, anchors: Tensor, step: Step, draw: Callable[[Tensor, int], Tensor]) -> tuple[Tensor, Tensor]:
        config = self._config
        read, hidden = self._run_stages(
            pad(anchors[:, None], (0, self.rows - 1), value=config.dspark_noise_token_id), step
        )
        logits = self._backbone.logits(hidden).unflatten(0, (-1, self.rows))
        tokens, previous = [anchors], []
        for index in range(config.drafts):  # the Markov head tells each guess which token came before it
            previous.append(self._markov_embed.index_select(0, tokens[-1]))
            markov = self._ops.dense(previous[-1], self._markov_head, out_dtype=torch.float32)
            tokens.append(draw(logits[:, index] + markov, index))
        head_input = torch.cat([read.unflatten(0, (-1, self.rows))[:, : config.drafts], torch.stack(previous, 1)], -1)
        return torch.stack(tokens[1:], 1), (head_input.float() * self._confidence).sum(-1)

    def _run_stages(self, ids: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """[sequences, rows] -> what is read from the streams at the end, before and after its norm."""
        streams = self._backbone.embed(ids.flatten())[:, None].repeat(1, self._config.hc_mult, 1)
        residual = self._layers[0].attn_hc.first(streams, ids.new_zeros(len(streams), dtype=torch.bool))
        readers = [*(layer.attn_hc for layer in self._layers[1:]), self._reader]
        for layer, reader in zip(self._layers, readers, strict=True):
            residual, output, mix = layer.feed_forward(layer.attend(residual, step), step)
            streams, x = reader.step(residual.streams, output, mix)
            residual = residual._replace(streams=streams, x=x, mix=None)
        return self._reader.before_norm(streams, mix), x
