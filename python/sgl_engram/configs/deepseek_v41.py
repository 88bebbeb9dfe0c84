"""DeepSeek-V4.1's `text_config`, under its published field names, and the state that follows from it."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta

from sgl_engram.configs.deepseek import (
    DRAFT_PREFIXES,
    DeepseekConfig,
    block_record,
    index_pool,
    kv_pool,
    published_quantization,
)
from sgl_engram.configs.family import Count, Index, require
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.configs.state import Cone, PagedPool, Record, StateSpec

GROUPS = "groups"  # the name of a ring
VISION_PREFIXES = ("vision.", "aligner.", "image_")  # of tensors


class DeepseekV41Config(DeepseekConfig, frozen=True, kw_only=True):
    scale_block: ClassVar[int] = 32
    quantization: ClassVar[dict[str, Any]] = published_quantization(scale_block)
    optional_prefixes: ClassVar[tuple[str, ...]] = (*DRAFT_PREFIXES, *VISION_PREFIXES)

    kv_source_layer_ids: tuple[Index, ...]
    index_source_layer_ids: tuple[Index, ...]
    candidate_source_layer_id: int = -1  # negative for none
    candidate_topk_blocks: Index = 0
    candidate_block_size: Index = 0

    engram_layer_ids: tuple[Index, ...] = ()
    engram_num_embeddings: tuple[Count, ...] = ()
    engram_max_ngram_size: Index = 0
    engram_n_heads: Index = 0
    engram_head_dim: Annotated[int, Meta(ge=0, multiple_of=32)] = 0
    engram_vocab_size: Index = 0
    engram_compressed_vocab_size: Index = 0
    engram_pad_token_id: Index = 0

    num_nextn_predict_layers: Index = 0
    dspark_n_routed_experts: Index = 0
    dspark_num_experts_per_tok: Index = 0

    @classmethod
    def fields(cls, raw: dict[str, Any], args: ServerArgs) -> dict[str, Any]:
        return super().fields(raw, args) | {"vision": None if args.language_only else raw.get("vision_config")}

    def __post_init__(self) -> None:
        super().__post_init__()
        layers = self.num_hidden_layers
        named = (*self.kv_source_layer_ids, *self.index_source_layer_ids, *self.engram_layer_ids)
        require(all(layer < layers for layer in named), f"a source or Engram layer id is not below {layers}")
        self._check_sources()
        if self.engram_layer_ids:
            require(self.engram_max_ngram_size >= 2, "engram_max_ngram_size must be at least 2")
            sizes = (self.engram_n_heads, self.engram_head_dim, self.engram_compressed_vocab_size)
            require(all(sizes), "Engram needs engram_n_heads, engram_head_dim and engram_compressed_vocab_size")
            require(self.engram_pad_token_id < self.vocab_size, "engram_pad_token_id is outside the vocabulary")

    def _check_sources(self) -> None:
        ratios = self.compress_ratios
        for field in ("kv_source_layer_ids", "index_source_layer_ids"):
            sources = getattr(self, field)
            require(all(ratios[source] for source in sources), f"{field} names a layer whose ratio is 0")
            for layer, ratio in enumerate(ratios[: self.num_hidden_layers]):
                below = [source for source in sources if source <= layer]
                served = bool(below) and ratios[max(below)] == ratio
                require(served or not ratio, f"layer {layer} has no source of its ratio in {field}")
        if (source := self.candidate_source_layer_id) >= 0:
            later = [layer for layer in self.index_source_layer_ids if layer > source]
            require(source in self.index_source_layer_ids, "candidate_source_layer_id is not an index source")
            require(all(ratios[layer] == ratios[source] for layer in later), "candidates cannot cross a ratio change")
            least = (self.candidate_topk_blocks - 1) * self.candidate_block_size + 1
            require(self.candidate_block_size > 0 and least >= self.index_topk, "too few candidates for index_topk")

    @property
    def draft_stages(self) -> int:
        return self.num_nextn_predict_layers

    @property
    def draft_experts(self) -> tuple[int, int]:
        return self.dspark_n_routed_experts, self.dspark_num_experts_per_tok

    @property
    def tables(self) -> int:
        return len(self.engram_layer_ids)

    @property
    def use_engram(self) -> bool:
        return bool(self.engram_layer_ids)

    def kv_source(self, layer: int) -> int:
        return max(source for source in self.kv_source_layer_ids if source <= layer)

    @property
    def pooling_layers(self) -> list[int]:
        """The KV sources whose entries pool several positions."""
        return [layer for layer in sorted(self.kv_source_layer_ids) if self.compress_ratios[layer] > 1]

    def state(self, packed: bool) -> StateSpec:
        entry, key = block_record(self.head_dim, 4, 16, packed), block_record(self.index_head_dim, 4, 32, packed)
        pools = []
        for layer in self.kv_source_layer_ids:
            ratio = self.compress_ratios[layer]
            pools += [PagedPool(kv_pool(layer), ratio, entry), PagedPool(index_pool(layer), ratio, key)]
        group = Record(2 * self.head_dim, "float32")
        rings = self._window_rings(block_record(self.head_dim, 8, 32, packed))
        rings.append(self._ring(GROUPS, len(self.pooling_layers), max(self.compress_ratios), group, spans_pages=False))
        fetched = (self.engram_max_ngram_size - 1) * self.engram_n_heads
        lookups = fetched * len(self.engram_layer_ids)
        cone = Cone(self.num_hidden_layers, self.sliding_window, max(self.kv_source_layer_ids, default=0), lookups)
        return StateSpec(tuple(pools), tuple(rings), cone)
