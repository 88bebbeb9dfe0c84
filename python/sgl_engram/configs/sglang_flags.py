"""What becomes of SGLang's flags and variables that are not settings of ours."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from difflib import get_close_matches
from fnmatch import fnmatchcase

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.server_args import ServerArgs, flag_name

# These tune SGLang's own machinery. They change neither results nor access, so they are accepted with a warning.
# A setting of ours wins over a pattern that it matches.
HINTS = (
    # Kernels
    *("attention_backend", "moe_runner_backend", "fp8_gemm_backend", "sampling_backend", "*_backend"),
    *("*flashinfer*", "*flashmla*", "*aiter*", "triton_*", "dsa_*", "dsv4_*", "*_indexer", "enable_*kernel"),
    *("*torch_compile*", "enforce_shared_experts_fusion", "*_fusion", "enable_fused_*", "*megamoe*"),
    # Collectives, and ways to divide work among the same ranks
    *("moe_a2a_backend", "enable_dp_lm_head", "load_balance_method"),
    *("*all_reduce*", "*allreduce*", "*symm_mem", "*_nccl*", "enable_p2p_check", "deepep_*", "*eplb*"),
    *("*_batch_overlap", "moe_dense_tp_size", "enable_prefill_cp", "attn_cp_size", "cp_*", "disaggregation_ib_device"),
    # Graphs and caches
    *("cuda_graph_bs", "cuda_graph_bs_decode", "cuda_graph_backend_decode", "cuda_graph_backend_prefill"),
    *("*cuda_graph*", "swa_full_tokens_ratio", "swa_prefix_tails", "enable_encoder_swa_bounded_replay"),
    *("hicache_*", "radix_eviction_*", "kv_events_config"),
    # Scheduling
    *("enable_prefill_delayer", "prefill_delayer_*", "enable_priority_scheduling", "schedule_conservativeness"),
    *("scheduler_recv_interval", "num_continuous_decode_steps", "num_reserved_decode_tokens", "sleep_on_idle"),
    # Start-up and processes
    *("trust_remote_code", "skip_server_warmup", "tokenizer_worker_num", "*_worker_num", "soft_watchdog_timeout"),
    *("weight_loader_*", "model_loader_extra_config", "gc_*"),
)
_SWITCHES = ("enable_", "disable_", "enforce_", "no_", "skip_", "trust_", "sleep_", "pre_warm_", "debug_")
_SWITCH_VALUE = re.compile(r"|[01]|true|false|yes|no|on|off", re.IGNORECASE)
# A word this much like one of these flags is a misspelling of it, whatever pattern it matches.
_MISSPELLING_RATIO = 0.9
_HONOURED = [
    *(setting.name for setting in fields(ServerArgs)),
    *("cuda_graph_max_bs_decode", "cuda_graph_backend_decode", "cuda_graph_backend_prefill"),
]

# Features that this server lacks: name -> (the feature, the values that do not ask for it).
Lacking = Mapping[str, tuple[str, tuple[str, ...]]]
OFF = ("", "0", "false", "no", "off")
LACKING_FLAGS: Lacking = {
    "pp_size": ("pipeline parallelism", ("1",)),
    "quantization": ("requantising a checkpoint", ()),
    **dict.fromkeys(
        ("hicache_storage_backend", "hicache_storage_backend_extra_config", "hicache_storage_prefetch_policy"),
        ("keeping the prefix cache in storage", ()),
    ),
    "cpu_offload_gb": ("offloading whole layers; --expert-config caches the experts instead", ("0",)),
    "offload_group_size": ("offloading whole layers; --expert-config caches the experts instead", ("-1", "0")),
    **dict.fromkeys(
        ("kt_weight_path", "kt_method", "kt_cpuinfer", "kt_threadpool_count", "kt_num_gpu_experts"),
        ("computing experts on the CPU; --expert-config caches them on the GPU instead", ()),
    ),
    **dict.fromkeys(
        ("speculative_num_steps", "speculative_eagle_topk", "speculative_num_draft_tokens"),
        ("drafting by MTP or EAGLE; only --speculative-algorithm DSPARK is served", ()),
    ),
    "enable_memory_saver": ("releasing memory", OFF),
    "grammar_backend": ("turning grammars off", ("xgrammar", "outlines", "llguidance")),
}
LACKING_VARIABLES: Lacking = {
    "SGLANG_SIMULATE_ACC_LEN": ("faking draft acceptance", ("", "-1")),
}


def is_hint(name: str) -> bool:
    if not (name.isidentifier() and any(fnmatchcase(name, pattern) for pattern in HINTS)):
        return False
    return name in HINTS or not get_close_matches(name.removeprefix("no_"), _HONOURED, 1, _MISSPELLING_RATIO)


def check_hint_values(name: str, values: Sequence[str]) -> None:
    """A hint takes all words up to the next flag. One that is not its own, such as a mistyped key's flag, is lost."""
    if name.startswith(_SWITCHES):
        fits = all(map(_SWITCH_VALUE.fullmatch, values))
    else:  # one value, or a list of sizes or of ops
        fits = all(value.isdigit() or (name.endswith("_ops") and value.isidentifier()) for value in values[1:])
    if not fits:
        raise StartupError(
            f"{flag_name(name)} is followed by a word that is neither its value nor a flag. "
            "Look for a missing --, a dash that is not ASCII, or a space after a backslash."
        )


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
