"""From a command line or `Engine`'s keywords to `ServerArgs`."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

import msgspec.inspect as schema

from sgl_engram.configs.environment import read_switch
from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.flag_file import YAML_NULLS, read_flag_file, refuse_lost_protection
from sgl_engram.configs.flag_parser import (
    ALIASES,
    BOUNDED_REPLAY_SWITCHES,
    FileParser,
    build_parser,
    from_text,
    positive_flag,
    read_words,
    setting_kinds,
    show_choices,
)
from sgl_engram.configs.server_args import ServerArgs, flag_name
from sgl_engram.configs.sglang_flags import (
    LACKING_FLAGS,
    LACKING_VARIABLES,
    is_hint,
    refuse_lacking_features,
)
from sgl_engram.configs.table_placement import HOST_LAYOUT, HOST_TABLE, fold_variables
from sgl_engram.configs.text_files import typed_path

logger = logging.getLogger(__name__)

VALUE_ALIASES = {"bf16": "bfloat16", "fp32": "float32", "float": "float32", "warn": "warning"}
# Flags of which one, on the command line, overrides all in a file.
SYNONYMS = ({"decoder_replay", *BOUNDED_REPLAY_SWITCHES}, {"attn_dp_size", "dp_size"})
DEFAULT_THINKING, DEFAULT_EFFORT = "SGLANG_DEFAULT_THINKING", "SGLANG_DSV41_REASONING_EFFORT"
ORIGINAL_LOGPROB = "SGLANG_RETURN_ORIGINAL_LOGPROB"
PROFILE_FOLDER = "SGLANG_TORCH_PROFILER_DIR"
TIMEOUT_VARIABLES = {f"SGLANG_DISAGGREGATION_{wait}_TIMEOUT" for wait in ("BOOTSTRAP", "WAITING")}
VARIABLES = {
    *TIMEOUT_VARIABLES,
    HOST_TABLE,
    HOST_LAYOUT,
    DEFAULT_THINKING,
    DEFAULT_EFFORT,
    ORIGINAL_LOGPROB,
    PROFILE_FOLDER,
}


def from_command_line(argv: Sequence[str], **presets: Any) -> ServerArgs:
    """`presets` count as flags in front of `argv`."""
    if argv and not argv[0].startswith("-"):
        argv = ["--model-path", *argv]
    words = read_words(build_parser(argv), argv)
    return from_keywords(presets | {name: from_text(name, text) for name, text in words.items()})


def from_keywords(keywords: Mapping[str, Any]) -> ServerArgs:
    """Takes the flags' names with underscores. None stands for a flag's default."""
    given = {ALIASES.get(name, name): value for name, value in keywords.items() if value is not None}
    _fold_file(given)
    refuse_lacking_features(given, os.environ)
    _fold_replay_switches(given)
    _fold_dp_attention(given)
    _fold_graph_backends(given)
    _fold_table_placement(given)
    _fold_experts(given)
    _fold_variables(given)
    _fold_disaggregation(given)
    kinds = setting_kinds()
    others = [name for name in given if name not in kinds and (name not in LACKING_FLAGS or is_hint(name))]
    if unknown := [flag_name(name) for name in others if not is_hint(name)]:
        raise StartupError(f"There is no such flag as {', '.join(unknown)}.")
    args = ServerArgs(**{name: _normalize(name, value, kinds[name]) for name, value in given.items() if name in kinds})
    if args.chat_template and not args.node_rank and not typed_path(args.chat_template).is_file():
        raise StartupError(f"--chat-template must name a file, and {args.chat_template[:100]!r} is none.")
    if args.nccl_port is not None and args.dist_init_addr:
        logger.warning("--nccl-port has no effect: the ranks meet at --dist-init-addr.")
    known = {*LACKING_VARIABLES, *VARIABLES}
    variables = [name for name in os.environ if name.startswith("SGLANG_") and name not in known]
    if ignored := [flag_name(name) for name in others] + variables:
        logger.warning("These tune SGLang's own machinery and have no effect here: %s", ", ".join(ignored))
    return args


def _normalize(name: str, value: Any, kind: schema.Type) -> Any:
    if isinstance(kind, schema.LiteralType):
        choice = VALUE_ALIASES.get(str(value).lower(), str(value).lower())
        if choice not in kind.values:
            raise StartupError(f"{flag_name(name)} cannot be {value!r}: choose from {show_choices(kind)}.")
        return choice
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _fold_file(given: dict[str, Any]) -> None:
    if (file := given.pop("config", None)) is None:
        return
    if not isinstance(file, str | os.PathLike):
        raise StartupError(f"--config must name a file, not {file!r}.")
    overridden = set(given).union(*(names for names in SYNONYMS if names & given.keys()))
    entries = read_flag_file(typed_path(file))
    parser = build_parser([flag for flag, _ in entries], FileParser)
    saved: dict[str, Any] = {}
    try:
        for flag, value in entries:
            (name,) = read_words(parser, [f"{positive_flag(flag)}="])
            if name == "config":
                raise StartupError("--config cannot name another file.")
            if name not in overridden:
                refuse_lost_protection(name, value)
            value = _from_yaml(name, value)
            if flag != positive_flag(flag) and value is not None:
                value = not value
            if saved.setdefault(name, value) != value:
                raise StartupError(f"{flag_name(name)} has two values.")
    except StartupError as error:
        raise StartupError(f"{file}: {error}") from None
    given |= {name: value for name, value in saved.items() if value is not None and name not in overridden}


def _from_yaml(name: str, value: Any) -> Any:
    if isinstance(value, dict) and name.endswith(("_config", "_kwargs")):
        return json.dumps(value, default=str)
    if isinstance(value, list) and ("allowed_" in name or is_hint(name)) and all(type(each) is str for each in value):
        value = ",".join(value)  # an empty list is a null
    if not isinstance(value, str):
        raise StartupError(f"{flag_name(name)} takes a single value.")
    return None if value in YAML_NULLS else from_text(name, value.rstrip("\n"))


def _fold_replay_switches(given: dict[str, Any]) -> None:
    for switch, asks_for_bounded in BOUNDED_REPLAY_SWITCHES.items():
        if switch in given:
            bounded = given.pop(switch) == asks_for_bounded
            replay = given.setdefault("decoder_replay", "bounded" if bounded else "exact")
            if bounded != (str(replay).lower() == "bounded"):
                raise StartupError(f"{flag_name(switch)}, as given, contradicts --decoder-replay {replay}.")


def _fold_dp_attention(given: dict[str, Any]) -> None:
    size, for_attention = given.pop("dp_size", 1), given.pop("enable_dp_attention", False)
    if size == 1:
        return
    if not for_attention:
        raise StartupError("--dp-size needs --enable-dp-attention. For whole replicas, run servers behind a router.")
    if given.setdefault("attn_dp_size", size) != size:
        raise StartupError(f"--dp-size {size} contradicts --attn-dp-size {given['attn_dp_size']}.")


def _fold_graph_backends(given: dict[str, Any]) -> None:
    for phase in ("prefill", "decode"):
        if given.get(f"cuda_graph_backend_{phase}") in ("disabled", ["disabled"]):
            del given[f"cuda_graph_backend_{phase}"]
            given[f"disable_{phase}_cuda_graph"] = True


def _fold_table_placement(given: dict[str, Any]) -> None:
    config = given.pop("engram_config", None)
    if config := fold_variables(config if isinstance(config, str | None) else json.dumps(config), os.environ):
        given["engram_config"] = config


def _fold_experts(given: dict[str, Any]) -> None:
    if isinstance(config := given.get("expert_config"), Mapping):
        given["expert_config"] = json.dumps(config)
    if given.get("paged_experts_num_resident") == "auto":
        del given["paged_experts_num_resident"]


def _fold_variables(given: dict[str, Any]) -> None:
    if isinstance(defaults := given.get("default_chat_template_kwargs"), Mapping):
        given["default_chat_template_kwargs"] = json.dumps(defaults)
    if (thinking := read_switch(os.environ, DEFAULT_THINKING)) is not None:
        given.setdefault("default_thinking", thinking)
    if (original := read_switch(os.environ, ORIGINAL_LOGPROB)) is not None:
        given.setdefault("return_original_logprob", original)
    if (effort := given.get("default_reasoning_effort", os.environ.get(DEFAULT_EFFORT, ""))) != "":
        given["default_reasoning_effort"] = str(effort)


def _fold_disaggregation(given: dict[str, Any]) -> None:
    if str(given.get("disaggregation_transfer_backend")).lower() == "mooncake":
        logger.warning("Mooncake is not used here, so KV is sent over TCP. For RDMA, choose the nixl backend.")
        given["disaggregation_transfer_backend"] = "tcp"
    if str(given.get("disaggregation_mode") or "null").lower() == "null":  # the variables may be set for a whole fleet
        for setting in fields(ServerArgs):
            changed = given.get(setting.name) not in (None, setting.default)
            if changed and setting.name.startswith("disaggregation_") and setting.name != "disaggregation_mode":
                raise StartupError(f"{flag_name(setting.name)} needs --disaggregation-mode prefill or decode.")
    for variable in TIMEOUT_VARIABLES:
        if seconds := os.environ.get(variable, "").strip():
            try:
                given.setdefault(variable.removeprefix("SGLANG_").lower(), float(seconds))
            except ValueError:
                raise StartupError(f"{variable} must be a number of seconds, not {seconds!r}.") from None
