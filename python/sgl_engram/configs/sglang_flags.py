"""What becomes of SGLang's flags and variables that are not settings of ours."""

from collections.abc import Mapping

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.server_args import flag_name

# These tune SGLang's own machinery. They change neither results nor access, so they are accepted with a warning.
HINTS = frozenset(
    {
        "attention_backend",
        "disable_custom_all_reduce",
        "enable_dp_lm_head",
        "enable_hierarchical_cache",
        "enable_prefill_delayer",
        "enable_priority_scheduling",
        "enforce_shared_experts_fusion",
        "fp8_gemm_backend",
        "load_balance_method",
        "moe_a2a_backend",
        "moe_runner_backend",
        "sampling_backend",
        "skip_server_warmup",
        "swa_full_tokens_ratio",
        "swa_prefix_tails",
        "tokenizer_worker_num",
        "trust_remote_code",
    }
)
HINT_FAMILIES = ("cuda_graph_", "hicache_")

# Features that this server lacks: name -> (the feature, the values that do not ask for it).
Lacking = Mapping[str, tuple[str, tuple[str, ...]]]
OFF = ("", "0", "false", "no", "off")
LACKING_FLAGS: Lacking = {
    "pp_size": ("pipeline parallelism", ("1",)),
    "quantization": ("requantising a checkpoint", ()),
    "disaggregation_ib_device": ("naming RDMA devices; nixl takes them from UCX_NET_DEVICES", ()),
    "enable_memory_saver": ("releasing memory", OFF),
}
LACKING_VARIABLES: Lacking = {
    "SGLANG_SIMULATE_ACC_LEN": ("faking draft acceptance", ("", "-1")),
}


def is_hint(name: str) -> bool:
    return name in HINTS or name.startswith(HINT_FAMILIES)


def refuse_lacking_features(flags: Mapping[str, object], environment: Mapping[str, str]) -> None:
    """Names everything that asks for a feature we lack, so that one failed launch is enough to learn of it all."""
    refusals = [
        f"{spell(name)} ({feature})"
        for given, table, spell in ((flags, LACKING_FLAGS, flag_name), (environment, LACKING_VARIABLES, str))
        for name, (feature, harmless) in table.items()
        if name in given and str(given[name]).strip().lower() not in harmless
    ]
    if refusals:
        raise StartupError(f"This server does not support {', '.join(refusals)}.")
