"""The fields of a generation request, with the checks that need no knowledge of the model.

Every protocol is translated into `Prompt`s.
"""

import json
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from sgl_engram.frontend.errors import RequestError
from sgl_engram.grammar.limits import MAX_GRAMMAR_CHARACTERS
from sgl_engram.protocol.token_ids import TokenIds

MAX_PROMPTS = 16384  # in one batch
MAX_SAMPLES = 1024  # of one prompt
MAX_STOPS = 64
MAX_STOP_REGEXES = 16  # in one request
MAX_STOP_TOKENS = 1024
MAX_LOGPROBS = 2048  # at one position, for `top_logprobs_num` and `token_ids_logprob` each
MAX_BIASES = 2**18  # over all the samples of a request; the scheduler applies each of them at every step
MAX_LABEL_LENGTH = 1024  # of a rid, a salt or a stop

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Seed = Annotated[int, Meta(ge=-(2**63))]
TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
Label = Annotated[str, Meta(max_length=MAX_LABEL_LENGTH)]
Bias = Annotated[float, Meta(ge=-1e30, le=1e30)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]

# Unknown fields are ignored, since routers add their own. These are known, and ignoring them would change the answer.
UNSUPPORTED_INPUTS = (
    "video_data",
    "audio_data",
    "input_embeds",
    "positional_embed_overrides",
    "lora_path",
    "lora_id",
    "session_params",
    "custom_logit_processor",
    "logits_processors",
    "mm_processor_kwargs",
    "min_dynamic_patch",
    "max_dynamic_patch",
    "moderation",
    "compaction",
)
# Fields that only some routes honour. Routers fill in defaults, so the others pass an empty value, or the one here.
ROUTE_FIELDS = dict.fromkeys(
    (
        *("input_ids", "echo", "suffix", "logprobs", "top_logprobs", "stop_sequences", "response_format"),
        *("output_format", "system", "instructions", "previous_response_id", "continue_final_message", "tools"),
        *("functions", "function_call", "audio", "web_search_options", "documents", "mcp_servers"),
        *("separate_reasoning", "thinking_budget", "thinking_token_budget", "max_thinking_tokens"),
    )
) | {
    "best_of": 1,
    "logprob_start_len": -1,
    "sampling_logprobs_mode": "selected",
    "add_generation_prompt": True,
    "parallel_tool_calls": True,
    "include_reasoning": True,
    "length_penalty": 1,
    "modalities": ["text"],
}

TOP_P_IDS = "return_top_p_token_ids"  # slime's way to ask for the sampling mask

S = TypeVar("S", bound=Struct)


class SamplingOptions(Struct, frozen=True, forbid_unknown_fields=True):
    """None leaves a choice to the route or the model."""

    max_new_tokens: Count | None = None
    min_new_tokens: Count = 0
    n: Annotated[int, Meta(ge=1, le=MAX_SAMPLES)] = 1
    sampling_seed: Seed | None = None
    temperature: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.001, le=2)] | None = None
    logit_bias: Annotated[dict[int, Bias], Meta(max_length=MAX_BIASES)] = {}
    stop: Label | Annotated[list[Label], Meta(max_length=MAX_STOPS)] = []
    stop_regex: Label | Annotated[list[Label], Meta(max_length=MAX_STOP_REGEXES)] = []
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOP_TOKENS)] = []
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # as in SGLang, it means nothing to a tokenizer.json
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: Any = None
    custom_params: dict[str, Any] = {}

    def __post_init__(self) -> None:
        if self.structural_tag:
            raise ValueError("`structural_tag` is not supported by this server.")
        if other := next((name for name, value in self.custom_params.items() if value and name != TOP_P_IDS), None):
            raise ValueError(f"`custom_params.{other[:100]}` is not supported by this server.")
        if (self.json_schema not in (None, "")) + bool(self.regex) + bool(self.ebnf) > 1:
            raise ValueError("Give only one of a JSON schema, `regex` and `ebnf`.")

    @property
    def return_top_p_token_ids(self) -> bool:
        return bool(self.custom_params.get(TOP_P_IDS))

    @property
    def is_constrained(self) -> bool:
        return self.json_schema not in (None, "") or bool(self.regex or self.ebnf)

    def schema(self) -> dict[str, Any] | None:
        if not isinstance(self.json_schema, str):
            return self.json_schema
        if len(self.json_schema) > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(f"`json_schema` has over {MAX_GRAMMAR_CHARACTERS} characters.")
        try:
            return msgspec.convert(json.loads(self.json_schema.encode()), dict[str, Any]) if self.json_schema else None
        except (ValueError, RecursionError) as error:
            raise RequestError(f"`json_schema` is not a JSON object: {error}") from None


class ImageInput(Struct, frozen=True):
    """Without a `url`, it is the image uploaded earlier under `uuid`."""

    url: str | None = None
    uuid: Label | None = None


class Prompt(Struct, frozen=True):
    """One prompt and what is wanted of it. It has either `text` or `input_ids`."""

    rid: Label
    text: str | None = None
    input_ids: Sequence[int] = []  # or `TokenIds`
    image_data: list[str | ImageInput] = []  # one for each placeholder
    sampling_params: SamplingOptions = SamplingOptions()
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = 0
    cache_salt: Label = ""
    extra_key: Label = ""
    return_logprob: bool = False
    logprob_start_len: Annotated[int, Meta(ge=-1)] = -1
    top_logprobs_num: TopLogprobs = 0
    token_ids_logprob: Annotated[list[int], Meta(max_length=MAX_LOGPROBS)] = []
    return_text_in_logprobs: bool = False
    return_sampling_mask: bool = False
    sampling_logprobs_mode: Literal["selected"] = "selected"
    return_routed_experts: bool = False
    routed_experts_start_len: Count = 0
    routed_dp_rank: Count | None = None
    data_parallel_rank: Count | None = None  # SGLang's older name for `routed_dp_rank`

    @property
    def wants_sampling_mask(self) -> bool:
        return self.return_sampling_mask or self.sampling_params.return_top_p_token_ids

    @property
    def cache_scope(self) -> str:
        """Requests share cached KV, token ids and images only if this is equal."""
        return ascii((self.cache_salt, self.extra_key)) if self.cache_salt or self.extra_key else ""


class GenerateRequest(Struct, frozen=True):
    prompts: list[Prompt]
    batched: bool  # whether the reply is a list
    stream: bool


class Streaming(Struct):
    stream: bool = False


def checked(fields: Mapping[str, Any], kind: type[S]) -> S:
    """`fields` as a `kind`. A null counts as absent, and 8.0 and "8" are 8, as on SGLang's OpenAI routes."""
    given = {name: fields[name] for name in kind.__struct_encode_fields__ if isinstance(fields.get(name), TokenIds)}
    try:
        if not given:
            return msgspec.convert(_without_nulls(fields), kind, strict=False, str_keys=True)
        # Ids that the body's parser has packed stay so, if the field takes a list of integers.
        return msgspec.structs.replace(checked({**fields, **{name: [0] for name in given}}, kind), **given)
    except msgspec.ValidationError as error:
        raise RequestError(str(error).replace("`$.", "`")) from None
    except RecursionError:
        raise RequestError("The request is nested too deeply.") from None


def refuse_unsupported(fields: Mapping[str, Any], names: Iterable[str]) -> None:
    for name in names:
        value = fields.get(name)
        items = value if isinstance(value, list) else [value]
        if any(items) or {} in items:
            raise RequestError(f"`{name[:100]}` is not supported by this server.")


def refuse_unserved(fields: Mapping[str, Any], served: Collection[str]) -> None:
    """A client that asks for data or a behaviour, and gets a reply without it, may never notice."""
    refuse_unsupported(fields, (name for name in fields if name.startswith("return_") and name not in served))
    for name, default in ROUTE_FIELDS.items():
        if name not in served and (value := fields.get(name)) not in (None, default) and (value or default):
            raise RequestError(f"`{name}` is not supported on this route.")


def parse_generate(fields: Mapping[str, Any]) -> GenerateRequest:
    """Reads the body of a /generate request."""
    refuse_unsupported(fields, UNSUPPORTED_INPUTS)
    refuse_unserved(fields, Prompt.__struct_fields__)
    given = {name: fields[name] for name in Prompt.__struct_fields__ if fields.get(name) is not None}
    if given.get("image_data") == []:  # in a batch too, this means no images
        del given["image_data"]
    if ("text" in given) == ("input_ids" in given):
        raise RequestError("Give exactly one of `text` and `input_ids`.")
    source = "text" if "text" in given else "input_ids"
    is_batch = _is_per_prompt(source, given[source])
    rows = _split_batch(given, len(given[source])) if is_batch else [given]
    prompts = []
    for index, row in enumerate(rows):
        try:
            prompts.append(parse_prompt(row))
        except RequestError as error:
            raise in_prompt(error, index, len(rows)) from None
    return GenerateRequest(prompts, is_batch or prompts[0].sampling_params.n > 1, checked(fields, Streaming).stream)


def parse_prompt(row: dict[str, Any]) -> Prompt:
    if isinstance(row.get("sampling_params"), dict):
        row["sampling_params"] = _without_nulls(row["sampling_params"])
    if row.get("rid") in (None, ""):
        row["rid"] = uuid.uuid4().hex
    if not isinstance(images := row.get("image_data"), list | None):
        row["image_data"] = [] if images == "" else [images]
    return checked(row, Prompt)


def in_prompt(error: RequestError, index: int, prompts: int) -> RequestError:
    """`error`, saying which prompt of a batch it is about."""
    if prompts > 1:
        error.args = (f"Prompt {index}: {error}",)
    return error


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _is_per_prompt(name: str, value: Any) -> bool:
    if name in ("input_ids", "token_ids_logprob"):
        return isinstance(value, list) and bool(value) and isinstance(value[0], list | TokenIds | None)
    return isinstance(value, list)


def _split_batch(given: dict[str, Any], size: int) -> list[dict[str, Any]]:
    if not 1 <= size <= MAX_PROMPTS:
        raise RequestError(f"A batch must have between 1 and {MAX_PROMPTS} prompts, not {size}.")
    if isinstance(given.get("rid"), str) and 0 < len(given["rid"]) <= MAX_LABEL_LENGTH:
        given["rid"] = [f"{given['rid']}_{index}" for index in range(size)]
    if isinstance(given.get("sampling_params"), dict):  # check what all prompts share only once
        given["sampling_params"] = checked(given["sampling_params"], SamplingOptions)
    columns = {name: value for name, value in given.items() if _is_per_prompt(name, value)}
    for name, column in columns.items():
        if len(column) != size:
            raise RequestError(f"`{name}` has {len(column)} entries, but the batch has {size} prompts.")
    return [given | {name: column[index] for name, column in columns.items()} for index in range(size)]
