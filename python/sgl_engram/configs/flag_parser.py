"""The parser of command lines and of a file's keys, made from the fields of `ServerArgs`."""

import argparse
import functools
import re
from collections.abc import Sequence
from dataclasses import Field, fields
from typing import Any, NoReturn

import msgspec.inspect as schema

from sgl_engram.configs.environment import read_switch
from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.server_args import ServerArgs, flag_name
from sgl_engram.configs.sglang_flags import (
    HINTS,
    LACKING_FLAGS,
    check_hint_values,
    is_hint,
)

ALIASES = {
    "model": "model_path",
    "language_model_only": "language_only",
    "cuda_graph_max_bs_decode": "cuda_graph_max_bs",
    "tensor_parallel_size": "tp_size",
    "expert_parallel_size": "ep_size",
    "pipeline_parallel_size": "pp_size",
    "data_parallel_size": "dp_size",
}
# SGLang's switches for `decoder_replay`, each with the value that asks for bounded replay.
BOUNDED_REPLAY_SWITCHES = {"enable_decoder_swa_bounded_replay": True, "disable_decoder_bounded_replay": False}
# SGLang's flags that are folded into settings of ours.
SGLANG_KINDS: dict[str, schema.Type] = {
    "dp_size": schema.IntType(),
    **dict.fromkeys([*BOUNDED_REPLAY_SWITCHES, "enable_dp_attention"], schema.BoolType()),
}


@functools.cache
def setting_kinds() -> dict[str, schema.Type]:
    """Each setting's type, less None."""
    kinds = {setting.name: schema.type_info(setting.type) for setting in fields(ServerArgs)}
    return {name: kind.types[0] if isinstance(kind, schema.UnionType) else kind for name, kind in kinds.items()}


def read_words(parser: argparse.ArgumentParser, argv: Sequence[str]) -> dict[str, Any]:
    found, rest = parser.parse_known_args(argv)
    if rest:  # a misspelt flag's value is not shown, since it may be a key
        flags = [flag[0] for word in rest if (flag := re.match(r"\s*[-\u2010-\u2015]+[\w-]+", word))]
        parser.error(f"unrecognized arguments: {' '.join(flags or map(repr, rest))}")
    for name, values in vars(found).items():
        if isinstance(values, list):
            check_hint_values(name, values)
    return vars(found)


def from_text(name: str, text: Any) -> Any:
    """argparse only finds each flag's text, so that a file's values are converted in the same way."""
    if not isinstance(text, str) or (name, text) == ("paged_experts_num_resident", "auto"):
        return text
    kind = (setting_kinds() | SGLANG_KINDS).get(name)
    if isinstance(kind, schema.BoolType):
        if (switch := read_switch({flag_name(name): text}, flag_name(name))) is None:
            raise StartupError(f"{flag_name(name)} is followed by a blank word. Look for a space after a backslash.")
        return switch
    if isinstance(kind, schema.IntType | schema.FloatType):
        number, noun = (int, "an integer") if isinstance(kind, schema.IntType) else (float, "a number")
        try:
            return number(text)
        except ValueError:
            raise StartupError(f"{flag_name(name)} must be {noun}, not {text[:100]!r}.") from None
    return text


def positive_flag(flag: str) -> str:
    """The switch that `--no-SWITCH` undoes. Any other flag stays."""
    name = flag.removeprefix("--no-").replace("-", "_")
    return flag_name(name) if isinstance((setting_kinds() | SGLANG_KINDS).get(name), schema.BoolType) else flag


def show_choices(kind: schema.LiteralType) -> str:
    return "{" + ",".join(map(str, kind.values)) + "}"


def _spellings(name: str) -> list[str]:
    return [flag_name(spelling) for spelling in (name, *(alias for alias in ALIASES if ALIASES[alias] == name))]


class FileParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message[:500].replace('=', '')}.")


def build_parser(
    argv: Sequence[str], kind: type[argparse.ArgumentParser] = argparse.ArgumentParser
) -> argparse.ArgumentParser:
    parser = kind(
        prog="sgl-engram serve",
        usage="%(prog)s [--model-path DIR] [flags]",
        description="Serve a model over HTTP. Any unambiguous prefix of a flag works; --no-FLAG turns one off.",
        argument_default=argparse.SUPPRESS,
    )
    descriptions = {setting.name: _describe(setting) for setting in fields(ServerArgs)}
    for name, value in (setting_kinds() | SGLANG_KINDS).items():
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
            return {"metavar": show_choices(kind)}
        case schema.IntType():
            return {"metavar": "N"}
        case schema.FloatType():
            return {"metavar": "X"}
    return {"metavar": "TEXT"}


def _hints(argv: Sequence[str]) -> set[str]:
    """Those that have a name of their own, and those in `argv` that match a pattern and abbreviate no other flag."""
    named = {hint for hint in HINTS if "*" not in hint}
    known = [*setting_kinds(), *SGLANG_KINDS, *ALIASES, *LACKING_FLAGS, *named]
    known += [f"no_{name}" for name in known]
    words = {word[2:].partition("=")[0].replace("-", "_") for word in argv if word.startswith("--")}
    return named | {word for word in words if is_hint(word) and not any(name.startswith(word) for name in known)}
