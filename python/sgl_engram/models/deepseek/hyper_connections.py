"""How sublayers and the head read a token's residual streams, and how outputs are written back to them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

from torch import Tensor

from sgl_engram.configs.deepseek import DeepseekConfig
from sgl_engram.layers.partial_sum import PartialSum
from sgl_engram.layers.step import Step
from sgl_engram.layers.weights import Weights
from sgl_engram.models.deepseek.variant import Variant
from sgl_kernel_ext.ops import Ops
from sgl_kernel_ext.reference.hyper import HyperWeights, collapse, read_weights


class Residual(NamedTuple):
    """What enters a sublayer. In a stage that is divided, the `DIVIDED_FIELDS` have only this rank's rows."""

    streams: Tensor  # [rows, copies, hidden]
    x: Tensor  # [rows, hidden]: its input, read from the streams and normalised
    in_image: Tensor
    ids: Tensor | None = None  # until the last layer that routes by them
    routing: Tensor | None = None
    picks: Tensor | None = None
    blocks: Tensor | None = None
    features: Tensor | None = None  # [rows, target layers, hidden]: the draft's inputs
    mix: Tensor | None = None  # the sublayer's, if it was made along with the streams


DIVIDED_FIELDS = ("streams", "x", "blocks", "features", "mix")
_MANY_ROWS = 256  # with fewer, a decode step has SMs to spare for the mix beside the sublayer


@dataclass(frozen=True)
class Reader:
    """How the head or a sublayer reads its normalised input."""

    ops: Ops
    norm: Tensor
    eps: float
    own: HyperWeights | None  # which make its read weights. Without, it takes those of the sublayer before

    @classmethod
    def of_head(cls, config: DeepseekConfig, variant: Variant, weights: Weights) -> "Reader":
        own = _hyper_weights(config, "hc_head", config.hc_mult, 1, weights) if variant.own_reads else None
        return Reader(weights.ops, weights.norm("norm", config.hidden_size), config.rms_norm_eps, own)

    def step(self, streams: Tensor, output: PartialSum, mix: Tensor) -> tuple[Tensor, Tensor]:
        """Write the `output` of the sublayer before, which has that `mix`. Returns the streams and this input."""
        mailboxes = output.mailboxes
        terms = output.terms(self.ops, mailboxes)
        return self.ops.sum_and_step(streams, terms, mailboxes, mix, self.norm, self.eps, self.own)

    def before_norm(self, streams: Tensor, mix: Tensor) -> Tensor:
        """What `step` has read from the `streams` that it returned."""
        return collapse(streams, read_weights(streams, self.own) if self.own else mix[:, : streams.shape[1]])


@dataclass(frozen=True)
class HyperConnection(Reader):
    """A sublayer also mixes its output back into the streams."""

    weights: HyperWeights

    @classmethod
    def of_sublayer(cls, config: DeepseekConfig, variant: Variant, name: str, weights: Weights) -> Self:
        norm = weights.norm(f"{name}_norm", config.hidden_size)
        mixing = _hyper_weights(config, f"hc_{name}", (2 + config.hc_mult) * config.hc_mult, 3, weights)
        return cls(weights.ops, norm, config.rms_norm_eps, mixing if variant.own_reads else None, mixing)

    def first(self, streams: Tensor, in_image: Tensor) -> Residual:
        """What enters the first sublayer of all."""
        if self.own is None:  # with no sublayer before it, it reads the first stream alone
            return Residual(streams, self.ops.rms_norm(streams[:, 0], self.norm, self.eps), in_image)
        mix = self.ops.hyper_mix(streams, self.weights)
        return Residual(streams, self.ops.hyper_read(streams, mix, self.norm, self.eps), in_image, mix=mix)

    def after(self, residual: Residual, output: PartialSum, mix: Tensor, step: Step) -> Residual:
        """Write the `output` of the sublayer before, which has that `mix`, and read this one's input."""
        few_rows = step.decoding and len(mix) < _MANY_ROWS
        if self.own is None and not few_rows:  # many rows are bound by passes over the streams, and this saves one
            terms = output.terms(self.ops)
            streams, x, own = self.ops.sum_and_advance(residual.streams, terms, mix, self.norm, self.eps, self.weights)
            return residual._replace(streams=streams, x=x, mix=own)
        streams, x = self.step(residual.streams, output, mix)
        return residual._replace(streams=streams, x=x, mix=None)

    def mix(self, entering: Residual, step: Step) -> Callable[[], Tensor]:
        """A sublayer's mix is not needed until it is over, so unless it is at hand it is computed beside it.

        It takes a stream either way, so that later forks keep theirs, and with them their memory.
        """
        streams, made = entering.streams, entering.mix
        return step.streams.fork(lambda: self.ops.hyper_mix(streams, self.weights) if made is None else made)


def _hyper_weights(config: DeepseekConfig, name: str, outputs: int, scales: int, weights: Weights) -> HyperWeights:
    return HyperWeights(
        weights.float32(f"{name}_fn", "matrix", outputs, config.hc_mult * config.hidden_size),
        weights.float32(f"{name}_base", "offset", outputs),
        weights.float32(f"{name}_scale", "gain", scales),
        config.hc_sinkhorn_iters,
        config.hc_eps,
        config.rms_norm_eps,
    )
