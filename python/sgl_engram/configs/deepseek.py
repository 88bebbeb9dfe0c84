"""What the configs of DeepSeek-V4 and V4.1 share, under the published field names."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from sgl_engram.configs.family import Count, Dtype, FamilyConfig, Index, require
from sgl_engram.configs.ranks import RankLayout
from sgl_engram.configs.rope import Yarn
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.configs.state import Record, Ring

Width = Annotated[int, Meta(gt=0, multiple_of=32)]  # a whole number of scale blocks

WINDOWS, DRAFT_CONTEXT = "windows", "draft context"  # the names of rings
DRAFT_PREFIXES = ("mtp.",)  # of tensors


def kv_pool(layer: int) -> str:
    return f"kv.{layer}"


def index_pool(layer: int) -> str:
    return f"index.{layer}"


def block_record(width: int, bits: int, block: int, packed: bool) -> Record:
    """Codes of so many bits, with a scale byte for each block."""
    return Record(width * bits // 8 + width // block, "uint8") if packed else Record(width, "float32")


def published_quantization(block: int) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [block, block],
        "scale_fmt": "ue8m0",
        "expert_dtype": "fp4",
    }


class _UnitYarn(Yarn, frozen=True, kw_only=True):
    attention_factor: float | None = 1.0


class DeepseekConfig(FamilyConfig, frozen=True, kw_only=True):
    quantised: ClassVar[bool] = True
    batch_invariant: ClassVar[bool] = True
    cpu_dtype: ClassVar[Dtype] = "bfloat16"  # float32 would leave out the rounding that the model was trained with
    has_generation_config: ClassVar[bool] = False  # its defaults are the API's own
    scale_block: ClassVar[int]  # an FP8 weight has a scale for each such square, and a GEMM's input for each such run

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

    index_n_heads: Count
    index_head_dim: Width
    index_topk: Count

    n_routed_experts: Count
    num_experts_per_tok: Count
    moe_intermediate_size: Width
    routed_scaling_factor: float
    swiglu_limit: Annotated[float, Meta(gt=0)]

    dspark_block_size: Index = 0
    dspark_noise_token_id: Index = 0
    dspark_target_layer_ids: tuple[Index, ...] = ()
    dspark_markov_rank: Index = 0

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
        return text | _drafting(args, text)

    def __post_init__(self) -> None:
        layers, block = self.num_hidden_layers, self.scale_block
        require(self.norm_topk_prob, "norm_topk_prob must be true")
        require(not self.attention_bias, "attention_bias must be false")
        require(not self.tie_word_embeddings, "tie_word_embeddings must be false")
        require(len(self.compress_ratios) >= layers, f"compress_ratios needs an entry for each of {layers} layers")
        require(self.num_attention_heads % self.o_groups == 0, "o_groups must divide num_attention_heads")
        require(self.num_experts_per_tok <= self.n_routed_experts, "num_experts_per_tok exceeds n_routed_experts")
        require(self.qk_rope_head_dim <= min(self.head_dim, self.index_head_dim), "qk_rope_head_dim exceeds a head")
        widths = {
            name: getattr(self, name) for name in ("hidden_size", "head_dim", "q_lora_rank", "moe_intermediate_size")
        }
        widths["o_groups * o_lora_rank"] = self.o_groups * self.o_lora_rank
        widths["index_n_heads * index_head_dim"] = self.index_n_heads * self.index_head_dim
        for name, width in widths.items():
            require(width % block == 0, f"{name} must be a multiple of {block}")
        if self.draft_context:
            self._check_draft()

    def _check_draft(self) -> None:
        block, targets = self.dspark_block_size, self.dspark_target_layer_ids
        experts, per_token = self.draft_experts
        require(bool(self.draft_stages and self.dspark_markov_rank), "the model has no DSpark stages")
        require(self.drafts <= block, f"--speculative-dspark-block-size exceeds dspark_block_size, {block}")
        require(bool(targets) and max(targets) < self.num_hidden_layers, "dspark_target_layer_ids are not layers")
        require(len(set(targets)) == len(targets), "dspark_target_layer_ids names a layer twice")
        stage_ratios = self.compress_ratios[self.num_hidden_layers :][: self.draft_stages]
        require(not any(stage_ratios), "compress_ratios must be 0 for each DSpark stage")
        require(self.dspark_noise_token_id < self.vocab_size, "dspark_noise_token_id is outside the vocabulary")
        require(0 < per_token <= experts, "the draft has too few experts")

    def divides(self, layout: RankLayout) -> bool:
        """Whether every rank gets whole output groups, whole experts and whole scale blocks."""
        heads, inner = layout.attention.count, self.moe_intermediate_size
        return not (
            self.o_groups % heads
            or self.o_groups * self.o_lora_rank % (self.scale_block * heads)
            or self.vocab_size % heads
            or self.n_routed_experts % layout.ep_size
            or (self.drafts and self.draft_experts[0] % layout.ep_size)
            or inner % (self.scale_block * layout.expert_width.count)
        )

    @property
    def experts_per_token(self) -> int:
        return self.num_experts_per_tok

    @property
    def draft_stages(self) -> int:
        raise NotImplementedError

    @property
    def draft_experts(self) -> tuple[int, int]:
        """How many a draft stage has, and how many of them a token takes."""
        raise NotImplementedError

    def kv_source(self, layer: int) -> int:
        """The layer whose compressed entries this one attends to."""
        raise NotImplementedError

    def _ring(self, name: str, layers: int, reach: int, record: Record, *, spans_pages: bool) -> Ring:
        return Ring(name, layers, reach, record, spans_pages, step_rows=1 + self.drafts)

    def _window_rings(self, record: Record, overlap: int = 0) -> list[Ring]:
        """They reach further by the cone's `overlap`, since a prefix hit resumes so much before its page edge."""
        reach = self.sliding_window + overlap
        rings = [self._ring(WINDOWS, self.num_hidden_layers, reach, record, spans_pages=True)]
        if self.draft_context:  # a draft reads a whole window that ends before its own position
            rings.append(self._ring(DRAFT_CONTEXT, self.draft_stages, reach + 1, record, spans_pages=True))
        return rings


def _drafting(args: ServerArgs, text: dict[str, Any]) -> dict[str, Any]:
    if args.disaggregation_mode == "prefill":  # it never drafts, but its decode server may
        return {"draft_context": bool(text.get("dspark_block_size"))}
    if args.speculative_algorithm == "none":
        return {}
    return {"drafts": args.speculative_dspark_block_size or text.get("dspark_block_size") or 1, "draft_context": True}
