"""DeepSeek-V4.1's `text_config`, under its published field names, and the state that follows from it."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from sgl_engram.configs.family import Count, Dtype, FamilyConfig, Index, require
from sgl_engram.configs.ranks import RankLayout
from sgl_engram.configs.rope import Yarn
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.configs.state import Cone, PagedPool, Record, Ring, StateSpec

Width = Annotated[int, Meta(gt=0, multiple_of=32)]  # a whole number of scale blocks

WINDOWS, GROUPS, DRAFT_CONTEXT = "windows", "groups", "draft context"  # the names of the rings
DRAFT_PREFIXES, VISION_PREFIXES = ("mtp.",), ("vision.", "aligner.", "image_")  # of tensors


def kv_pool(layer: int) -> str:
    return f"kv.{layer}"


def index_pool(layer: int) -> str:
    return f"index.{layer}"


class _UnitYarn(Yarn, frozen=True, kw_only=True):
    attention_factor: float | None = 1.0


class DeepseekV41Config(FamilyConfig, frozen=True, kw_only=True):
    quantised: ClassVar[bool] = True
    quantization: ClassVar[dict[str, Any]] = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [32, 32],
        "scale_fmt": "ue8m0",
        "expert_dtype": "fp4",
    }
    batch_invariant: ClassVar[bool] = True
    cpu_dtype: ClassVar[Dtype] = "bfloat16"  # float32 would leave out the rounding that the model was trained with
    has_generation_config: ClassVar[bool] = False  # its defaults are the API's own
    optional_prefixes: ClassVar[tuple[str, ...]] = (*DRAFT_PREFIXES, *VISION_PREFIXES)

    hidden_size: Width
    rms_norm_eps: float

    hc_mult: Count
    hc_sinkhorn_iters: Count
    hc_eps: float

    num_attention_heads: Count
    head_dim: Width
    qk_rope_head_dim: Annotated[int, Meta(gt=0, multiple_of=2)]
    q_lora_rank: Width
    o_groups: Count
    o_lora_rank: Count
    sliding_window: Count
    rope_theta: float
    compress_rope_theta: float
    rope_scaling: _UnitYarn | None = None
    compress_ratios: tuple[Index, ...]
    kv_source_layer_ids: tuple[Index, ...]

    index_source_layer_ids: tuple[Index, ...]
    index_n_heads: Count
    index_head_dim: Width
    index_topk: Count
    candidate_source_layer_id: int = -1  # negative for none
    candidate_topk_blocks: Index = 0
    candidate_block_size: Index = 0

    n_routed_experts: Count
    num_experts_per_tok: Count
    moe_intermediate_size: Width
    routed_scaling_factor: float
    swiglu_limit: Annotated[float, Meta(gt=0)]

    engram_layer_ids: tuple[Index, ...] = ()
    engram_num_embeddings: tuple[Count, ...] = ()
    engram_max_ngram_size: Index = 0
    engram_n_heads: Index = 0
    engram_head_dim: Annotated[int, Meta(ge=0, multiple_of=32)] = 0
    engram_vocab_size: Index = 0
    engram_compressed_vocab_size: Index = 0
    engram_pad_token_id: Index = 0

    num_nextn_predict_layers: Index = 0
    dspark_block_size: Index = 0
    dspark_noise_token_id: Index = 0
    dspark_target_layer_ids: tuple[Index, ...] = ()
    dspark_markov_rank: Index = 0
    dspark_n_routed_experts: Index = 0
    dspark_num_experts_per_tok: Index = 0

    # Fields for which only the published value is implemented.
    num_key_value_heads: Literal[1] = 1
    n_shared_experts: Literal[1] = 1
    hidden_act: Literal["silu"] = "silu"
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    norm_topk_prob: bool = True
    attention_bias: bool = False
    tie_word_embeddings: bool = False

    @classmethod
    def fields(cls, raw: dict[str, Any], args: ServerArgs) -> dict[str, Any]:
        text = super().fields(raw, args)
        return text | {"vision": None if args.language_only else raw.get("vision_config")} | _drafting(args, text)

    def __post_init__(self) -> None:
        layers = self.num_hidden_layers
        named = (*self.kv_source_layer_ids, *self.index_source_layer_ids, *self.engram_layer_ids)
        require(self.norm_topk_prob, "norm_topk_prob must be true")
        require(not self.attention_bias, "attention_bias must be false")
        require(not self.tie_word_embeddings, "tie_word_embeddings must be false")
        require(len(self.compress_ratios) >= layers, f"compress_ratios needs an entry for each of {layers} layers")
        require(all(layer < layers for layer in named), f"a source or Engram layer id is not below {layers}")
        require(self.num_attention_heads % self.o_groups == 0, "o_groups must divide num_attention_heads")
        require(self.o_groups * self.o_lora_rank % 32 == 0, "o_groups * o_lora_rank must be a multiple of 32")
        require(self.num_experts_per_tok <= self.n_routed_experts, "num_experts_per_tok exceeds n_routed_experts")
        require(self.qk_rope_head_dim <= min(self.head_dim, self.index_head_dim), "qk_rope_head_dim exceeds a head")
        self._check_sources()
        if self.draft_context:
            self._check_draft()
        if self.engram_layer_ids:
            require(self.engram_max_ngram_size >= 2, "engram_max_ngram_size must be at least 2")
            sizes = (self.engram_n_heads, self.engram_head_dim, self.engram_compressed_vocab_size)
            require(all(sizes), "Engram needs engram_n_heads, engram_head_dim and engram_compressed_vocab_size")
            require(self.engram_pad_token_id < self.vocab_size, "engram_pad_token_id is outside the vocabulary")

    def _check_draft(self) -> None:
        block, targets = self.dspark_block_size, self.dspark_target_layer_ids
        require(bool(self.num_nextn_predict_layers and self.dspark_markov_rank), "the model has no DSpark stages")
        require(self.drafts <= block, f"--speculative-dspark-block-size exceeds dspark_block_size, {block}")
        require(bool(targets) and max(targets) < self.num_hidden_layers, "dspark_target_layer_ids are not layers")
        require(self.dspark_noise_token_id < self.vocab_size, "dspark_noise_token_id is outside the vocabulary")
        require(0 < self.dspark_num_experts_per_tok <= self.dspark_n_routed_experts, "the draft has too few experts")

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

    def divides(self, layout: RankLayout) -> bool:
        """Whether every rank gets whole output groups, whole experts and whole scale blocks."""
        heads, inner = layout.attention.count, self.moe_intermediate_size
        return not (
            self.o_groups % heads
            or self.o_groups * self.o_lora_rank % (32 * heads)
            or self.vocab_size % heads
            or self.n_routed_experts % layout.ep_size
            or (self.drafts and self.dspark_n_routed_experts % layout.ep_size)
            or inner % (32 * layout.tp_size)
        )

    @property
    def experts_per_token(self) -> int:
        return self.num_experts_per_tok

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
        def record(width: int, bits: int, block: int) -> Record:
            return Record(width * bits // 8 + width // block, "uint8") if packed else Record(width, "float32")

        pools = []
        for layer in self.kv_source_layer_ids:
            ratio = self.compress_ratios[layer]
            pools.append(PagedPool(kv_pool(layer), ratio, record(self.head_dim, bits=4, block=16)))
            pools.append(PagedPool(index_pool(layer), ratio, record(self.index_head_dim, bits=4, block=32)))
        window = record(self.head_dim, bits=8, block=32)
        group = Record(2 * self.head_dim, "float32")
        reach, step_rows, stages = self.sliding_window, 1 + self.drafts, self.num_nextn_predict_layers
        rings = [
            Ring(WINDOWS, self.num_hidden_layers, reach, window, True, step_rows),
            Ring(GROUPS, len(self.pooling_layers), max(self.compress_ratios), group, False, step_rows),
        ]
        if self.draft_context:  # a draft reads a whole window that ends before its own position
            rings.append(Ring(DRAFT_CONTEXT, stages, reach + 1, window, True, step_rows))
        fetched = (self.engram_max_ngram_size - 1) * self.engram_n_heads
        lookups = fetched * len(self.engram_layer_ids)
        cone = Cone(self.num_hidden_layers, self.sliding_window, max(self.kv_source_layer_ids, default=0), lookups)
        return StateSpec(tuple(pools), tuple(rings), cone)


def _drafting(args: ServerArgs, text: dict[str, Any]) -> dict[str, Any]:
    if args.disaggregation_mode == "prefill":  # it never drafts, but its decode server may
        return {"draft_context": bool(text.get("dspark_block_size"))}
    if args.speculative_algorithm == "none":
        return {}
    return {"drafts": args.speculative_dspark_block_size or text.get("dspark_block_size") or 1, "draft_context": True}
