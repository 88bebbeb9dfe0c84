"""Every setting of a server. The command line and `Engine`'s keywords are both derived from this one class."""

import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints

import msgspec
from msgspec import Meta

from sgl_engram.configs.allowed_hosts import AllowedHosts, parse_origins
from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.expert_placement import ExpertConfig, parse_expert_config
from sgl_engram.configs.ranks import RankLayout, divisors
from sgl_engram.configs.reasoning_effort import parse_effort
from sgl_engram.configs.table_placement import Placement, parse_placement

Text = Annotated[str, Meta(min_length=1)]
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Port = Annotated[int, Meta(ge=0, le=65535)]
LogLevel = Literal["debug", "info", "warning", "error", "critical"]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]

NANO_PATH = str(Path(__file__).parents[1] / "data" / "v41-nano")
MIXED_PREFILL_SIZE = 1792  # unless it is given, or experts are cached
PAGE_SIZES = tuple(2**power for power in range(9))


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _flag(default: Any, description: str, *, secret: bool = False) -> Any:
    return field(default=default, repr=not secret, metadata={"help": description})


@dataclass(frozen=True, kw_only=True)
class ServerArgs:
    # The model
    model_path: Text = _flag(NANO_PATH, "A checkpoint's folder, or its name on the Hugging Face hub.")
    revision: Text | None = _flag(None, "The branch, tag or commit of a model on the hub.")
    download_dir: Text | None = _flag(None, "Where downloads are cached. By default, in the hub's own cache.")
    tokenizer_path: Text | None = _flag(None, "Where tokenizer.json is, if not with the checkpoint.")
    load_format: Literal["auto", "safetensors", "dummy"] = _flag("auto", "dummy makes random weights from a config.")
    skip_tokenizer_init: bool = _flag(False, "Take and return token ids only.")
    context_length: Positive | None = _flag(None, "Most tokens in a prompt and its reply. By default, the model's.")
    device: Literal["auto", "cpu", "cuda"] = _flag("auto", "auto takes a GPU if there is one.")
    base_gpu_id: Count = _flag(0, "The first GPU to use.")
    dtype: Literal["auto", "bfloat16", "float32"] = _flag("auto", "float32 does no FP8 or FP4 rounding.")
    kv_cache_dtype: Literal["auto", "fp8_e4m3"] = _flag(
        "auto", "The model's own format, which DeepSeek's call fp8_e4m3."
    )
    kernels: Literal["auto", "flashinfer", "sgl-kernel", "builtin", "portable", "reference"] = _flag(
        "auto", "The fastest for each op, a library wherever it can serve, no library, Triton only, or plain torch."
    )
    round_wo_a_input: bool | None = _flag(None, "Round the input of attention's wo_a GEMM to FP8. By default, in V4.1.")
    random_seed: Count | None = _flag(None, "Seeds the seeds of requests that bring none.")
    enable_deterministic_inference: bool = _flag(False, "Refuse to start unless replies are the same in any batch.")
    language_only: bool = _flag(False, "Do not load the vision tower, and refuse images.")

    # Several GPUs
    tp_size: Positive = _flag(1, "How many ranks share the model, over all machines.")
    ep_size: Positive = _flag(1, "Into how many sets the ranks divide the routed experts.")
    attn_dp_size: Positive = _flag(1, "Into how many groups, each with its own requests, the ranks divide attention.")
    nnodes: Positive = _flag(1, "How many machines the ranks are spread over.")
    node_rank: Count = _flag(0, "Which of those machines this is. Machine 0 serves HTTP.")
    dist_init_addr: Text | None = _flag(None, "HOST:PORT on machine 0 where the ranks meet.")
    nccl_port: Port | None = _flag(None, "The loopback port where the ranks meet, without --dist-init-addr.")
    dist_timeout: Positive = _flag(1800, "Seconds that a rank waits for the others.")
    disable_custom_all_reduce: bool = _flag(False, "Leave every sum over ranks to NCCL, without trying peer memory.")
    engram_config: Text | None = _flag(
        None, 'Where the Engram tables live, as JSON: {"placement": "cpu"}. By default, planned.'
    )

    # Cached experts
    expert_config: Text | None = _flag(
        None, 'Where the routed experts live, as JSON: {"placement": "cpu", "gpu_experts": N}. By default, planned.'
    )
    enable_paged_experts: bool | None = _flag(None, "Cache the experts if they do not fit the GPU, as by default.")
    paged_experts_num_resident: Positive | None = _flag(None, "gpu_experts, as a number for each layer.")
    paged_experts_host_memory_gb: Annotated[float, Meta(ge=0, le=1e6)] | None = _flag(
        None, "host_experts, as GiB on each machine."
    )
    paged_experts_enable_disk: bool | None = _flag(
        None, "Read the experts that the host cannot keep from the checkpoint, as by default."
    )

    # Memory and scheduling
    mem_fraction_static: Annotated[float, Meta(gt=0, le=1)] | None = _flag(
        None, "Share of the device's memory for weights and caches."
    )
    max_total_tokens: Positive | None = _flag(None, "Size of the KV pool. By default, what fits.")
    max_running_requests: Positive | None = _flag(None, "Most requests in a batch.")
    chunked_prefill_size: int = _flag(8192, "Most prompt tokens that are computed at once; -1 is unlimited.")
    max_prefill_tokens: Positive | None = _flag(None, "A further limit on the prompt tokens in one step.")
    page_size: int | None = _flag(None, "Tokens in a KV page: a power of two up to 256. By default 64; 128 for V4.")
    schedule_policy: Literal["fcfs", "lpm"] = _flag("fcfs", "Admit by arrival, or longest cached prefix first.")
    mixed_prefill_size: Positive | None = _flag(
        None, "Most prompt tokens in a step while requests decode. A token that skips layers counts for less."
    )
    prefill_decode_interval: Count | None = _flag(
        None, "Keep prefill chunks out of decode steps, and take this many decode steps between two chunks."
    )
    enable_mixed_chunk: bool = _flag(False, "Mix chunks with decodes, as by default, even with that interval.")
    disable_radix_cache: bool = _flag(False, "Reuse no prefixes.")
    max_stored_windows: Count | None = _flag(None, "Most attention windows kept to speed up prefix hits.")
    enable_hierarchical_cache: bool | None = _flag(
        None, "Keep cached prefixes in host memory too. By default, on a GPU if the host has room."
    )
    hicache_ratio: Annotated[float, Meta(gt=0, le=1e6)] | None = _flag(None, "Size of that cache, in KV pools.")
    hicache_size: Annotated[float, Meta(ge=0, le=1e6)] = _flag(0, "Its size in GB. Unless 0, it overrides the ratio.")
    decoder_replay: Literal["exact", "bounded", "off"] = _flag(
        "exact", "Which prompt rows the late layers skip. bounded is approximate."
    )
    enable_return_routed_experts: bool = _flag(False, "Let requests ask for their routed experts.")
    return_original_logprob: bool = _flag(False, "Leave the temperature out of output logprobs.")
    disable_overlap_schedule: bool = _flag(False, "Finish each step before preparing the next.")
    disable_cuda_graph: bool = _flag(False, "Capture no CUDA graphs.")
    disable_prefill_cuda_graph: bool = _flag(False, "Capture CUDA graphs for decoding only.")
    disable_decode_cuda_graph: bool = _flag(False, "Capture CUDA graphs for prefill only.")
    disable_pdl: bool = _flag(False, "Start no kernel before its predecessor ends. Slower; for finding races.")
    cuda_graph_max_bs: Positive | None = _flag(None, "Largest decode batch to capture.")

    # Chat
    chat_template: Text | None = _flag(None, "A file with a Jinja template to use instead of the model's own.")
    developer_role: Literal["system", "user"] | None = _flag(None, "A developer's role. By default, the model's.")
    default_thinking: bool = _flag(False, "Think unless the request says otherwise.")
    default_reasoning_effort: Text = _flag("high", "The effort of a request that thinks and names none.")
    default_chat_template_kwargs: Text | None = _flag(None, "JSON that a request's chat_template_kwargs overrides.")
    response_store_mb: Count = _flag(256, "Memory for the responses that /v1/responses stores. 0 stores none.")
    response_store_ttl: Seconds = _flag(6 * 3600.0, "Seconds after its last use until a stored response is forgotten.")
    reasoning_parser: Literal["auto", "deepseek-v41", "deepseek-v4"] = _flag(
        "auto", "Replies are always parsed, in the model's way."
    )
    tool_call_parser: Literal["auto", "deepseekv41", "deepseekv4"] = _flag("auto", "As --reasoning-parser.")

    # Speculation
    speculative_algorithm: Literal["none", "dspark"] = _flag("none", "dspark drafts with the checkpoint's own stages.")
    speculative_dspark_block_size: Positive | None = _flag(None, "Most drafts in a step. By default, the model's.")
    speculative_verify: Literal["adaptive", "static"] = _flag("adaptive", "Verify the drafts that pay, or all of them.")

    # Prefill/decode disaggregation
    disaggregation_mode: Literal["null", "prefill", "decode"] = _flag("null", "Which half of a request this serves.")
    disaggregation_bootstrap_port: Port = _flag(8998, "Where prefill awaits decode.")
    disaggregation_transfer_backend: Literal["tcp", "nixl"] = _flag("tcp", "nixl can use RDMA.")
    disaggregation_secret: Text | None = _flag(None, "What peers must prove that they know.", secret=True)
    disaggregation_allowed_hosts: Text | None = _flag(
        None, "Hosts and networks, besides loopback, that decode may dial."
    )
    disaggregation_bootstrap_timeout: Seconds = _flag(300.0, "Seconds that a request waits for its other half.")
    disaggregation_waiting_timeout: Seconds = _flag(300.0, "Seconds from asking for its state until that has arrived.")

    # The API
    host: Text = _flag("127.0.0.1", "The address to listen on.")
    port: Port = _flag(30000, "The port to listen on; 0 takes a free one.")
    served_model_name: Text | None = _flag(None, "The model's name in replies. By default, --model-path.")
    api_key: Text | None = _flag(None, "Needed by every route but the health checks and /metrics.", secret=True)
    admin_api_key: Text | None = _flag(None, "Needed by the routes that change the server.", secret=True)
    ssl_certfile: Text | None = _flag(None, "A PEM certificate chain, which turns HTTPS on.")
    ssl_keyfile: Text | None = _flag(None, "Its private key, if that is not in the same file.")
    allowed_origins: Text | None = _flag(None, "Web origins, with commas between, whose pages may call the server.")
    allowed_hosts: Text | None = _flag(None, "Names, besides local ones, that a request's Host header may have.")
    allowed_media_domains: Text | None = _flag(None, "Hosts, with commas between, that images may be fetched from.")
    allowed_local_media_path: Text | None = _flag(None, "A folder that images may be read from.")
    max_queued_requests: Positive = _flag(16384, "Most unfinished samples; more get a 503.")
    allow_auto_truncate: bool = _flag(False, "Cut a prompt and its reply to fit the context, rather than refuse them.")
    stream_interval: Positive = _flag(1, "Tokens between two events of a stream.")
    incremental_streaming_output: bool = _flag(False, "/generate streams only what is new in each event.")
    enable_cache_report: bool = _flag(False, "Report cached tokens in the OpenAI routes' usage.")
    enable_metrics: bool = _flag(False, "Serve Prometheus metrics at /metrics.")
    weight_version: str = _flag("default", "A label for the weights, repeated in replies.")
    weight_update_timeout: Positive = _flag(300, "Seconds that a weight update waits for the trainer.")
    allow_unchecked_weight_updates: bool = _flag(False, "Take a trainer's tensors without `checksums` in any group.")
    log_level: LogLevel = _flag("info", "The least level logged.")
    log_level_http: LogLevel | None = _flag(None, "info logs every request, and warning those that are refused.")
    log_requests: bool = _flag(False, "Log requests' bodies, prompts included, and how they end.")
    decode_log_interval: int = _flag(40, "Steps between two status lines, at least a second apart; 0 logs none.")
    watchdog_timeout: float = _flag(300.0, "Seconds that a step may take before the server exits; 0 is unlimited.")

    def __post_init__(self) -> None:
        hints = get_type_hints(ServerArgs, include_extras=True)
        for setting in fields(self):
            value = getattr(self, setting.name)
            try:
                msgspec.convert(value, hints[setting.name])
            except msgspec.ValidationError as error:
                shown = repr(value) if setting.repr else "that"
                raise StartupError(f"{flag_name(setting.name)} cannot be {shown}: {error}.") from None
        try:
            if parse_effort(self.default_reasoning_effort) == "none":
                raise ValueError("to think only on request, leave out --default-thinking")
        except ValueError as error:
            raise StartupError(
                f"--default-reasoning-effort cannot be {self.default_reasoning_effort!r}: {error}."
            ) from None
        if self.page_size not in (None, *PAGE_SIZES):
            raise StartupError(f"--page-size must be a power of two up to {PAGE_SIZES[-1]}, not {self.page_size}.")
        if self.chunked_prefill_size < 1 and self.chunked_prefill_size != -1:
            raise StartupError(f"--chunked-prefill-size must be positive or -1, not {self.chunked_prefill_size}.")
        if self.speculative_algorithm == "none" and (
            self.speculative_dspark_block_size or self.speculative_verify != "adaptive"
        ):
            raise StartupError("The other --speculative flags need --speculative-algorithm DSPARK.")
        if self.kv_cache_dtype != "auto" and self.dtype == "float32":
            raise StartupError(f"--kv-cache-dtype {self.kv_cache_dtype} contradicts --dtype float32.")
        if (self.hicache_ratio or self.hicache_size) and self.enable_hierarchical_cache is False:
            raise StartupError("--hicache-ratio and --hicache-size contradict --no-enable-hierarchical-cache.")
        if self.asks_for_host_cache and self.disable_radix_cache:
            raise StartupError("--enable-hierarchical-cache and its sizes contradict --disable-radix-cache.")
        if self.chat_template and self.skip_tokenizer_init:
            raise StartupError("--chat-template cannot be combined with --skip-tokenizer-init.")
        self._check_access()
        self._check_ranks()
        self._check_experts()
        AllowedHosts(self.disaggregation_allowed_hosts or "")
        parse_placement(self.engram_config)
        _json_object("default_chat_template_kwargs", self.default_chat_template_kwargs)

    def _check_access(self) -> None:
        for name in SECRETS:
            secret = getattr(self, name)
            if secret is not None and (secret != secret.strip() or not secret.isprintable()):
                raise StartupError(f"{flag_name(name)} has a control character, or a space at its start or end.")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise StartupError("--ssl-keyfile needs --ssl-certfile.")
        AllowedHosts(self.allowed_hosts or "", "--allowed-hosts")
        parse_origins(self.allowed_origins or "")

    def _check_ranks(self) -> None:
        for name in ("ep_size", "attn_dp_size", "nnodes"):
            if self.tp_size % (size := getattr(self, name)):
                sizes = divisors(self.tp_size)
                raise StartupError(f"{flag_name(name)} {size} does not divide --tp-size {self.tp_size}; {sizes} do.")
        if self.node_rank >= self.nnodes:
            raise StartupError(f"--node-rank must be below --nnodes {self.nnodes}, not {self.node_rank}.")
        if self.nnodes > 1 and not self.dist_init_addr:
            raise StartupError("--nnodes needs --dist-init-addr HOST:PORT, the same on every machine.")
        if self.dist_init_addr:
            address = re.fullmatch(r".+:([0-9]{1,5})", self.dist_init_addr)
            lowest = 1 if self.nnodes > 1 else 0  # other machines could not learn which port 0 became
            if not address or not lowest <= int(address[1]) <= 65535:
                raise StartupError(
                    f"--dist-init-addr must be HOST:PORT with a port from {lowest} to 65535, "
                    f"not {self.dist_init_addr!r}."
                )

    def _check_experts(self) -> None:
        asked, per_layer, host_size = self.experts, self.paged_experts_num_resident, self.paged_experts_host_memory_gb
        cached = self.asks_for_expert_cache
        if self.enable_paged_experts is False and (cached or self.paged_experts_enable_disk):
            raise StartupError("--no-enable-paged-experts contradicts the flags that ask for a cache of experts.")
        if asked.placement == "gpu" and (cached or self.enable_paged_experts or self.paged_experts_enable_disk):
            raise StartupError(
                '--expert-config {"placement": "gpu"} keeps every expert on the GPU, '
                "so it cannot have gpu_experts, host_experts or SGLang's flags for paged experts."
            )
        if asked.placement == "disk" and self.paged_experts_enable_disk is False:
            raise StartupError('--expert-config {"placement": "disk"} contradicts --no-paged-experts-enable-disk.')
        if asked.gpu_experts and per_layer:
            raise StartupError("Give either gpu_experts in --expert-config or --paged-experts-num-resident.")
        if asked.host_experts is not None and host_size is not None:
            raise StartupError("Give either host_experts in --expert-config or --paged-experts-host-memory-gb.")

    def layout(self, rank: int) -> RankLayout:
        return RankLayout(rank, self.tp_size, self.ep_size, self.attn_dp_size, self.nnodes)

    @property
    def asks_for_host_cache(self) -> bool:
        return bool(self.enable_hierarchical_cache or self.hicache_ratio or self.hicache_size)

    @property
    def asks_for_expert_cache(self) -> bool:
        """Whether or not the experts would fit the device."""
        asked = self.experts
        counts = (
            asked.gpu_experts,
            asked.host_experts,
            self.paged_experts_num_resident,
            self.paged_experts_host_memory_gb,
        )
        return asked.placement in ("cpu", "disk") or any(count is not None for count in counts)

    @property
    def stores_windows(self) -> bool:
        """A decode server is never sent the windows at a page edge."""
        return not self.disable_radix_cache and self.disaggregation_mode != "decode"

    @property
    def table_placement(self) -> Placement | None:
        """None leaves it to the memory plan."""
        return parse_placement(self.engram_config)

    @property
    def experts(self) -> ExpertConfig:
        asked = parse_expert_config(self.expert_config)
        resident = self.enable_paged_experts is False and asked.placement == "auto"
        return msgspec.structs.replace(asked, placement="gpu") if resident else asked

    @property
    def chat_template_defaults(self) -> dict[str, Any]:
        return _json_object("default_chat_template_kwargs", self.default_chat_template_kwargs)

    @property
    def model_name(self) -> str:
        return self.served_model_name or ("v41-nano" if self.model_path == NANO_PATH else self.model_path)

    def public(self) -> dict[str, Any]:
        """The settings without the keys."""
        return {setting.name: getattr(self, setting.name) for setting in fields(self) if setting.repr}


SECRETS = tuple(setting.name for setting in fields(ServerArgs) if not setting.repr)


def _json_object(setting: str, text: str | None) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text or "{}", type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{flag_name(setting)} must be a JSON object: {error}.") from None
