"""From a command line or `Engine`'s keywords to `ServerArgs`."""

import argparse
import functools
import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import Field, fields
from typing import Any, NoReturn

import msgspec.inspect as schema

from sgl_engram.configs.environment import read_switch
from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.flag_file import read_flag_file
from sgl_engram.configs.server_args import SECRETS, ServerArgs, flag_name
from sgl_engram.configs.sglang_flags import HINTS, LACKING_FLAGS, LACKING_VARIABLES, is_hint, refuse_lacking_features
from sgl_engram.configs.table_placement import HOST_LAYOUT, HOST_TABLE, fold_variables
from sgl_engram.configs.text_files import typed_path

logger = logging.getLogger(__name__)

ALIASES = {
    "model": "model_path",
    "language_model_only": "language_only",
    "cuda_graph_max_bs_decode": "cuda_graph_max_bs",
    "tensor_parallel_size": "tp_size",
    "expert_parallel_size": "ep_size",
    "pipeline_parallel_size": "pp_size",
    "data_parallel_size": "dp_size",
}
VALUE_ALIASES = {"bf16": "bfloat16", "fp32": "float32", "float": "float32", "warn": "warning"}
# SGLang's switches for `decoder_replay`, each with the value that asks for bounded replay.
BOUNDED_REPLAY_SWITCHES = {"enable_decoder_swa_bounded_replay": True, "disable_decoder_bounded_replay": False}
# SGLang's flags that are folded into settings of ours.
SGLANG_KINDS: dict[str, schema.Type] = {
    "dp_size": schema.IntType(),
    **dict.fromkeys([*BOUNDED_REPLAY_SWITCHES, "enable_dp_attention"], schema.BoolType()),
}
# Left blank in a file, one of these would start a server without its protection.
PROTECTIONS = (*SECRETS, "ssl_certfile", "ssl_keyfile")
YAML_NULLS = ("", "~", "null", "Null", "NULL")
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
    words = vars(_parser(argv).parse_args(argv))
    return from_keywords(presets | {name: _from_text(name, text) for name, text in words.items()})


def from_keywords(keywords: Mapping[str, Any]) -> ServerArgs:
    """Takes the flags' names with underscores. None stands for a flag's default."""
    given = {ALIASES.get(name, name): value for name, value in keywords.items() if value is not None}
    _fold_file(given)
    refuse_lacking_features(given, os.environ)
    _fold_replay_switches(given)
    _fold_dp_attention(given)
    _fold_graph_backends(given)
    _fold_table_placement(given)
    _fold_variables(given)
    _fold_disaggregation(given)
    kinds = _kinds()
    others = [name for name in given if name not in kinds and name not in LACKING_FLAGS]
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


@functools.cache
def _kinds() -> dict[str, schema.Type]:
    """Each setting's type, less None."""
    kinds = {setting.name: schema.type_info(setting.type) for setting in fields(ServerArgs)}
    return {name: kind.types[0] if isinstance(kind, schema.UnionType) else kind for name, kind in kinds.items()}


def _from_text(name: str, text: Any) -> Any:
    """argparse only finds each flag's text, so that a file's values are converted in the same way."""
    if not isinstance(text, str):
        return text
    kind = (_kinds() | SGLANG_KINDS).get(name)
    if isinstance(kind, schema.BoolType):
        return read_switch({flag_name(name): text}, flag_name(name))
    if isinstance(kind, schema.IntType | schema.FloatType):
        number, noun = (int, "an integer") if isinstance(kind, schema.IntType) else (float, "a number")
        try:
            return number(text)
        except ValueError:
            raise StartupError(f"{flag_name(name)} must be {noun}, not {text[:100]!r}.") from None
    return text


def _normalize(name: str, value: Any, kind: schema.Type) -> Any:
    if isinstance(kind, schema.LiteralType):
        choice = VALUE_ALIASES.get(str(value).lower(), str(value).lower())
        if choice not in kind.values:
            raise StartupError(f"{flag_name(name)} cannot be {value!r}: choose from {_choices(kind)}.")
        return choice
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _choices(kind: schema.LiteralType) -> str:
    return "{" + ",".join(map(str, kind.values)) + "}"


def _fold_file(given: dict[str, Any]) -> None:
    if (file := given.pop("config", None)) is None:
        return
    if not isinstance(file, str | os.PathLike):
        raise StartupError(f"--config must name a file, not {file!r}.")
    overridden = set(given).union(*(names for names in SYNONYMS if names & given.keys()))
    entries = read_flag_file(typed_path(file))
    parser = _parser([flag for flag, _ in entries], _FileParser)
    saved: dict[str, Any] = {}
    try:
        for flag, value in entries:
            (name,) = vars(parser.parse_args([f"{flag}="]))
            if name == "config":
                raise StartupError("--config cannot name another file.")
            if name in PROTECTIONS and name not in overridden:
                _refuse_blank(name, value)
            value = _from_yaml(name, value)
            if saved.setdefault(name, value) != value:
                raise StartupError(f"{flag_name(name)} has two values.")
    except StartupError as error:
        raise StartupError(f"{file}: {error}") from None
    given |= {name: value for name, value in saved.items() if value is not None and name not in overridden}


def _refuse_blank(name: str, value: Any) -> None:
    if value in YAML_NULLS:
        raise StartupError(
            f"{flag_name(name)} has no value. Quote one that starts with #, & or !, or remove the line to go without."
        )
    if isinstance(value, str) and re.fullmatch(r"\$\{.*\}|\{\{.*\}\}", value):
        raise StartupError(f"{flag_name(name)} is a placeholder. Variables are not expanded in this file.")


def _from_yaml(name: str, value: Any) -> Any:
    if isinstance(value, dict) and name.endswith(("_config", "_kwargs")):
        return json.dumps(value, default=str)
    if isinstance(value, list) and ("allowed_" in name or is_hint(name)) and all(type(each) is str for each in value):
        value = ",".join(value)
    if not isinstance(value, str):
        raise StartupError(f"{flag_name(name)} takes a single value.")
    return None if value in YAML_NULLS else _from_text(name, value.rstrip("\n"))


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


def _spellings(name: str) -> list[str]:
    return [flag_name(spelling) for spelling in (name, *(alias for alias in ALIASES if ALIASES[alias] == name))]


class _FileParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message[:500].replace('=', '')}.")


def _parser(
    argv: Sequence[str], kind: type[argparse.ArgumentParser] = argparse.ArgumentParser
) -> argparse.ArgumentParser:
    parser = kind(
        prog="sgl-engram serve",
        usage="%(prog)s [--model-path DIR] [flags]",
        description="Serve a model over HTTP. Any unambiguous prefix of a flag works; --no-FLAG turns one off.",
        argument_default=argparse.SUPPRESS,
    )
    descriptions = {setting.name: _describe(setting) for setting in fields(ServerArgs)}
    for name, value in (_kinds() | SGLANG_KINDS).items():
        parser.add_argument(*_spellings(name), help=descriptions.get(name, argparse.SUPPRESS), **_options(value))
        if isinstance(value, schema.BoolType):
            parser.add_argument(flag_name(f"no_{name}"), dest=name, action="store_false", help=argparse.SUPPRESS)
    parser.add_argument("--config", metavar="FILE", help="A YAML file of flags. The command line overrides it.")
    for name in LACKING_FLAGS:
        parser.add_argument(*_spellings(name), nargs="?", const=True, help=argparse.SUPPRESS)
    for name in sorted(_hints(argv)):
        parser.add_argument(flag_name(name), nargs="*", help=argparse.SUPPRESS)
    return parser


def _describe(setting: Field[Any]) -> str:
    default = "" if setting.default is None or setting.default is False else f" [{setting.default}]"
    return f"{setting.metadata['help']}{default}"


def _options(kind: schema.Type) -> dict[str, Any]:
    match kind:
        case schema.BoolType():
            return {"nargs": "?", "const": True, "metavar": "BOOL"}
        case schema.LiteralType():
            return {"metavar": _choices(kind)}
        case schema.IntType():
            return {"metavar": "N"}
        case schema.FloatType():
            return {"metavar": "X"}
    return {"metavar": "TEXT"}


def _hints(argv: Sequence[str]) -> set[str]:
    """Those that have a name of their own, and those in `argv` that match a pattern and abbreviate no other flag."""
    named = {hint for hint in HINTS if "*" not in hint}
    known = [*_kinds(), *SGLANG_KINDS, *ALIASES, *named]
    known += [f"no_{name}" for name in known]
    words = {word[2:].partition("=")[0].replace("-", "_") for word in argv if word.startswith("--")}
    return named | {word for word in words if is_hint(word) and not any(name.startswith(word) for name in known)}
