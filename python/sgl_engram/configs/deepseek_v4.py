"""DeepSeek-V4's config, under its published field names, and the state that follows from it."""

from typing import Any, ClassVar, Literal

from msgspec import ValidationError

from sgl_engram.configs.deepseek import (
    DRAFT_PREFIXES,
    DeepseekConfig,
    block_record,
    index_pool,
    kv_pool,
    published_quantization,
)
from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.family import Index, require
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.configs.state import Cone, PagedPool, Record, StateSpec

# The compression ratios. A fine layer's groups overlap, and an indexer picks among them. A coarse layer sees them all.
FINE, COARSE = 4, 128
_KV_BLOCK = 64


def group_ring(ratio: int) -> str:
    return f"groups of {ratio}"


class DeepseekV4Config(DeepseekConfig, frozen=True, kw_only=True):
    scale_block: ClassVar[int] = 128
    quantization: ClassVar[dict[str, Any]] = published_quantization(scale_block)
    optional_prefixes: ClassVar[tuple[str, ...]] = DRAFT_PREFIXES
    rounds_wo_a_input: ClassVar[bool] = False

    compress_ratios: tuple[Literal[0, 4, 128], ...]
    num_hash_layers: Index

    @classmethod
    def fields(cls, raw: dict[str, Any], args: ServerArgs) -> dict[str, Any]:
        fields = super().fields(raw, args)
        if (experts := fields.get("expert_dtype", "fp4")) != "fp4":
            raise ValidationError(f"expert_dtype is {experts!r}, as in a Base checkpoint. Only 'fp4' is served.")
        if fields.get("vision_n_layers"):
            raise ValidationError("vision_n_layers says that this is a vision checkpoint. V4 is served for text only.")
        if args.speculative_algorithm != "none" and not fields.get("dspark_block_size"):
            raise StartupError(
                "--speculative-algorithm DSPARK needs a release with DSpark stages, such as Flash-0731 or Pro-0813. "
                "This config has no dspark_block_size, like the previews, whose MTP layer is not used."
            )
        if args.decoder_replay == "bounded":
            raise StartupError("--decoder-replay bounded is for DeepSeek-V4.1. In V4 no layer shares another's KV.")
        return fields

    def __post_init__(self) -> None:
        super().__post_init__()
        coded = self.head_dim - self.qk_rope_head_dim
        require(coded > 0 and coded % _KV_BLOCK == 0, f"head_dim - qk_rope_head_dim must be a multiple of {_KV_BLOCK}")
        require(self.index_head_dim.bit_count() == 1, "index_head_dim must be a power of two")

    @property
    def draft_stages(self) -> int:
        """`num_nextn_predict_layers` is 1 however many there are."""
        return len(self.compress_ratios) - self.num_hidden_layers

    @property
    def draft_experts(self) -> tuple[int, int]:
        return self.n_routed_experts, self.num_experts_per_tok

    def kv_source(self, layer: int) -> int:
        return layer

    def layers_of(self, ratio: int) -> list[int]:
        return [layer for layer in range(self.num_hidden_layers) if self.compress_ratios[layer] == ratio]

    def state(self, packed: bool) -> StateSpec:
        fine, coarse = self.layers_of(FINE), self.layers_of(COARSE)
        kv, key = self._kv_record(packed), block_record(self.index_head_dim, bits=4, block=32, packed=packed)
        pools = [PagedPool(kv_pool(layer), self.compress_ratios[layer], kv) for layer in sorted(fine + coarse)]
        pools += [PagedPool(index_pool(layer), FINE, key) for layer in fine]
        # Values and gates. A fine layer's are twice as wide, and its indexer's follow its own.
        overlapping = Record(4 * (self.head_dim + self.index_head_dim), "float32")
        groups = [
            self._ring(group_ring(FINE), len(fine), 2 * FINE, overlapping, spans_pages=False),
            self._ring(
                group_ring(COARSE), len(coarse), COARSE, Record(2 * self.head_dim, "float32"), spans_pages=False
            ),
        ]
        cone = Cone(
            self.num_hidden_layers,
            self.sliding_window,
            last_source=max(fine + coarse, default=0),
            overlap=FINE if fine else 0,
            kept_results=self.sliding_window if self.draft_context else 1,
        )
        return StateSpec(tuple(pools), (*self._window_rings(kv, cone.overlap), *groups), cone)

    def _kv_record(self, packed: bool) -> Record:
        """FP8 codes, the rotated features as bfloat16, scales and padding."""
        coded = self.head_dim - self.qk_rope_head_dim
        size = coded + 2 * self.qk_rope_head_dim + coded // _KV_BLOCK
        return Record(size + -size % 8, "uint8") if packed else Record(self.head_dim, "float32")
