"""The messages between the front process and the scheduler.

The front checks every field before it sends one, so the scheduler trusts what it receives.
"""

from typing import Literal

from msgspec import Struct
from msgspec.structs import force_setattr

from sgl_engram.protocol.token_ids import TokenIds

HEARTBEAT_SECONDS = 1.0


class SamplingParams(Struct, frozen=True):
    """How one sample is drawn and where it stops. Stop strings need text, so the front applies them."""

    max_new_tokens: int
    seed: int = 0  # in [0, 2^63)
    sample_index: int = 0  # which of a request's `n` samples this is
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    stop_token_ids: tuple[int, ...] = ()  # holds the end-of-sequence ids too, unless they are ignored
    min_new_tokens: int = 0  # stop tokens cannot be drawn before this many tokens


class LogprobParams(Struct, frozen=True):
    """Which log-probabilities to report. A prompt's are the model's own; a drawn token's follow penalties and masks."""

    prompt_start: int | None = None  # score the prompt tokens after this position; None scores no prompt token
    top: int = 0
    token_ids: tuple[int, ...] = ()
    with_temperature: bool = True
    sampling_mask: bool = False


class Image(Struct, frozen=True):
    """One image of a prompt, already fitted to its canvas. Its span of `input_ids` holds the image token."""

    start: int
    length: int
    digest: bytes  # SHA-256 of the canvas's size and pixels
    height: int
    width: int
    pixels: bytes  # uint8 [height, width, 3]


class Guidance(Struct, frozen=True):
    """What a sample may say."""

    grammar: str | None = None  # in llguidance's form, and known to compile
    reasoning_end: int | None = None  # if the reply starts as reasoning: the token after which the grammar applies
    reasoning_budget: int | None = None  # `reasoning_end` is forced after this many tokens


class BootstrapRoom(Struct, frozen=True):
    """Where the prefill and decode halves of one sample meet. Only the decode half reads the address."""

    number: int
    host: str
    port: int
    index: int = 0  # tells apart the samples that were given one number


class Prefilled(Struct, frozen=True):
    """What another server made of a prompt, besides its state."""

    token: int
    logprobs: "list[TokenLogprobs]"
    cached_tokens: int


class Generate(Struct, frozen=True, tag=True):
    """Produce one sample. The scheduler answers with `Output`s, the last of which has a `finish`."""

    id: int  # chosen by the front and never reused
    input_ids: TokenIds
    sampling: SamplingParams
    logprobs: LogprobParams | None = None
    routing_start: int | None = None  # report routed experts from this position on
    cache_salt: str = ""
    priority: int = 0  # higher is admitted first
    images: list[Image] = []
    guidance: Guidance | None = None
    dp_rank: int | None = None  # which data-parallel group serves it; by default, rank 0 chooses
    room: BootstrapRoom | None = None  # on a prefill or decode server
    prefilled: Prefilled | None = None  # added on a decode server once the state has arrived
    batch_index: int = 0  # its place among the samples of its API request

    def __post_init__(self) -> None:
        force_setattr(self, "input_ids", TokenIds.of(self.input_ids))


class Cancel(Struct, frozen=True, tag=True):
    """Drop requests whose replies the front no longer wants. Unknown ids are ignored and nothing is answered."""

    ids: list[int]


class RejectRooms(Struct, frozen=True, tag=True):
    """The front of a prefill or decode server has refused a request, so the other half should end too."""

    rooms: list[BootstrapRoom]
    message: str
    status: int | None = 400  # None if it was aborted


class FlushCache(Struct, frozen=True, tag=True):
    """Empty the prefix cache. Fails while a request holds memory."""


class Pause(Struct, frozen=True, tag=True):
    mode: Literal["abort", "retract", "in_place"]


class Continue(Struct, frozen=True, tag=True):
    pass


class Describe(Struct, frozen=True, tag=True):
    """Change nothing. The reply shows that the scheduler's loop is turning."""


class HoldHandoffs(Struct, frozen=True, tag=True):
    """Before a prefill or decode server's update: start no more requests. Fails while the scheduler still has some."""


class ReleaseHandoffs(Struct, frozen=True, tag=True):
    refusal: str | None  # if the weights must not be run: why the requests that were held fail


class SetWeightVersion(Struct, frozen=True, tag=True):
    """Follows every change of the weights or their label. A new epoch uses nothing cached in an earlier one."""

    version: str
    weight_epoch: int


class LoadWeights(Struct, frozen=True, tag=True):
    model_path: str


class ReceiveWeights(Struct, frozen=True, tag=True):
    """Take these tensors, in this order, from the broadcasts of a group's rank 0."""

    group_name: str
    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    checksums: list[int] | None = None


class JoinGroup(Struct, frozen=True, tag=True):
    """Meet a trainer. This server's ranks take the group's ranks from `rank_offset` on."""

    group_name: str
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    backend: str


class LeaveGroup(Struct, frozen=True, tag=True):
    group_name: str


class CloseGroups(Struct, frozen=True, tag=True):
    """An update was refused before it reached the ranks, and its trainer may have begun to broadcast."""


class StartProfile(Struct, frozen=True, tag=True):
    stem: str  # each rank's trace goes to this path, with the rank and a suffix added
    activities: tuple[Literal["CPU", "GPU"], ...]
    num_steps: int | None = None  # stop by itself after this many
    with_stack: bool = False
    record_shapes: bool = False


class StopProfile(Struct, frozen=True, tag=True):
    pass


# Every rank runs a maintenance command with no step in flight. It may take long.
MaintenanceCommand = LoadWeights | ReceiveWeights | JoinGroup | LeaveGroup | CloseGroups | StartProfile | StopProfile
Command = (
    FlushCache | Pause | Continue | Describe | HoldHandoffs | ReleaseHandoffs | SetWeightVersion | MaintenanceCommand
)


class Control(Struct, frozen=True, tag=True):
    """Run a command between two steps. The scheduler answers with a `ControlReply` of the same id."""

    id: int
    command: Command


ToScheduler = Generate | Cancel | RejectRooms | Control


class Starting(Struct, frozen=True, tag=True):
    """A phase of start-up has begun."""

    phase: str


class Ready(Struct, frozen=True, tag=True):
    """The end of start-up: the model is loaded, and these are the limits it settled on."""

    device: str
    max_total_tokens: int  # no request's prompt plus `max_new_tokens` may exceed this, or the context length
    max_running_requests: int
    kernels: dict[str, str]  # op -> the implementation chosen


class Failed(Struct, frozen=True, tag=True):
    """The scheduler's last message when it cannot start or go on."""

    message: str


class Heartbeat(Struct, frozen=True, tag=True):
    """Each rank tells its own machine's front, every `HEARTBEAT_SECONDS` or so, that its loop is turning."""

    grace: float = 0.0  # during maintenance or a slow step: how many seconds late the next heartbeat may be


class SamplingMask(Struct, frozen=True, array_like=True):
    """What the filters left to draw from at one position."""

    token_ids: bytes  # ascending int32
    logprob: float  # of the drawn token among these


class TokenLogprobs(Struct, frozen=True, array_like=True, gc=False):
    """The scores at one position. Empty tuples, unlike lists, give the garbage collector no work."""

    logprob: float  # of the token that stands there
    top_ids: tuple[int, ...] = ()
    top_logprobs: tuple[float, ...] = ()
    asked_logprobs: tuple[float, ...] = ()  # one for each of `LogprobParams.token_ids`
    sampling_mask: SamplingMask | None = None


class Finish(Struct, frozen=True):
    reason: Literal["stop", "length", "abort", "error"]  # after "stop", the last token sent is the stop token
    message: str = ""
    status: int = 500  # an error's HTTP status


PAUSED = Finish("abort", "Generation was paused.")


class Output(Struct, omit_defaults=True):
    """What one request gained since its last `Output`. Prompt results all come before the first token."""

    id: int
    token_ids: list[int] = []
    logprobs: list[TokenLogprobs] = []  # one for each of `token_ids`, if asked for
    prompt_logprobs: list[TokenLogprobs] = []  # the next ones, from position `prompt_start + 1` on
    routing: bytes = b""  # the next rows of int32 [rows, layers, experts per token], from `routing_start` on
    cached_tokens: int = 0
    retractions: int = 0
    verifies: int = 0  # how many steps so far have verified drafts for it
    verified_tokens: int = 0  # how many tokens those steps gave
    verified_drafts: int = 0  # how many drafts they tried
    queue_seconds: float = 0.0  # until its first admission
    finish: Finish | None = None


class Outputs(Struct, frozen=True, tag=True):
    outputs: list[Output]


class Load(Struct, frozen=True):
    """The scheduler's state in figures."""

    num_running_reqs: int
    num_waiting_reqs: int
    num_used_tokens: int  # held by running requests
    num_cached_tokens: int  # held only by the prefix cache
    num_stored_windows: int
    paused: bool
    num_retractions: int = 0  # this and the other counts of events are since the start
    num_host_tokens: int = 0  # that the host cache holds
    num_host_hit_tokens: int = 0  # the part of requests' `cached_tokens` that was loaded from there
    host_capacity_tokens: int = 0
    num_steps: int = 0
    num_generated_tokens: int = 0
    num_prefilled_tokens: int = 0  # that were not cached
    num_replayed_tokens: int = 0  # cached, and run again to rebuild windows or results
    num_layer_rows: int = 0  # that prefills have run, counting each layer
    num_skipped_layer_rows: int = 0  # of tokens that were not cached
    num_table_lookups: int = 0  # rows of n-gram tables
    num_expert_hits: int = 0  # of cached experts, on the group's first rank, as are the next three
    num_expert_misses: int = 0
    expert_host_bytes: int = 0
    expert_disk_bytes: int = 0
    num_verifies: int = 0  # counting each request of a step
    num_verified_tokens: int = 0
    num_handoffs: int = 0  # requests that are waiting for their other half, or being handed over
    num_failed_handoffs: int = 0
    num_finished_handoffs: int = 0
    handoff_bytes: int = 0
    handoff_seconds: float = 0.0


class ControlReply(Struct, frozen=True, tag=True):
    id: int
    load: Load
    error: str | None = None
    group_loads: list[Load] = []  # of each data-parallel group, if there are several
    unfit: str | None = None  # after maintenance: why the weights must not be run, if they must not
    weights_changed: bool = False  # by a maintenance command


ToFront = Starting | Ready | Failed | Heartbeat | Outputs | ControlReply
