"""The steps from the plainest configuration of a model to an operator's own, one feature at a time."""

from dataclasses import dataclass, replace
from typing import Any

from sgl_engram.configs.family import FamilyConfig
from sgl_engram.configs.ranks import RankLayout
from sgl_engram.configs.server_args import ServerArgs

# These round differently from the variant before them. Each scores the replies of those that come after it.
BASELINES = ("plain", "kernels", "expert and data parallelism")
NEED_KERNELS = ("kernels", "PDL", "CUDA graphs")


@dataclass(frozen=True)
class Variant:
    feature: str  # what it adds to the variant before it
    args: ServerArgs


def variants_of(own: ServerArgs, longest: int, family: FamilyConfig) -> list[Variant]:
    """The first variant is the plainest, and the last has all of `own`'s features. `longest` is a sequence's length.

    Tensor parallelism is in every variant, since the model may not fit without it. So are expert and data
    parallelism, if the ranks cannot divide the model without them.
    """
    tensors_only = {"ep_size": 1, "attn_dp_size": 1} if family.divides(RankLayout(0, own.tp_size)) else {}
    from_files = family.tables and own.load_format != "dummy" and own.table_placement != "file"
    plain_settings: dict[str, dict[str, Any]] = {
        "kernels": {"kernels": "reference", "enable_deterministic_inference": False},
        "expert and data parallelism": tensors_only,
        "table placement": {"engram_config": '{"placement": "disk"}'} if from_files else {},  # it always fits
        "page size": {"page_size": ServerArgs.page_size},
        "chunked prefill": {"chunked_prefill_size": -1, "max_prefill_tokens": None, "context_length": longest},
        "PDL": {"disable_pdl": True},
        "CUDA graphs": {"disable_cuda_graph": True},
        "overlap scheduling": {"disable_overlap_schedule": True},
        "prefix cache": {
            "disable_radix_cache": True,
            "enable_hierarchical_cache": own.enable_hierarchical_cache and None,
            "hicache_ratio": None,
            "hicache_size": 0,
        },
        "speculation": {
            "speculative_algorithm": "none",
            "speculative_dspark_block_size": None,
            "speculative_verify": "adaptive",
        },
        f"{own.decoder_replay} replay": {"decoder_replay": "off"},
    }
    # Left to itself, speculation might find that no draft pays, and so go unchecked.
    args = replace(own, speculative_verify="static") if own.speculative_algorithm != "none" else own
    variants = []
    for feature, settings in reversed(plain_settings.items()):
        if (plainer := replace(args, **settings)) != args:
            variants.append(Variant(feature, args))
            args = plainer
    return [Variant("plain", args), *reversed(variants)]
