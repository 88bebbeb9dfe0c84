"""Reading `--config`: a YAML mapping of flags to their values."""

import re
from pathlib import Path
from typing import Any

import yaml

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.server_args import SECRETS, flag_name
from sgl_engram.configs.text_files import read_bytes

YAML_NULLS = ("", "~", "null", "Null", "NULL")
# If a slip in the file lost one of these, a server would start without its protection.
_PROTECTIONS = (*SECRETS, "ssl_certfile", "ssl_keyfile")
_PLACEHOLDER = re.compile(r"\$\{.*\}|\$\(.*\)|\$[A-Z_][A-Z0-9_]*|\{\{.*\}\}")


class _Loader(yaml.CBaseLoader):
    """Leaves every scalar a string, as on a command line, so that `0123`, `off` and `1.10` stay as written."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        for key, value in node.value:
            if mapping[key.value] != self.construct_object(value):
                raise yaml.MarkedYAMLError(problem=f"{key.value} has two values", problem_mark=key.start_mark)
        return mapping


def read_flag_file(file: Path) -> list[tuple[str, Any]]:
    """Each flag, spelt as on the command line, with a string, a list, or a mapping with YAML's usual types."""
    if not (data := read_bytes(file)).strip():
        raise StartupError(f"{file} is empty.")
    try:
        entries = yaml.load(data, _Loader) or {}
        if not isinstance(entries, dict):
            raise StartupError(f"{file} must map flags to values, in lines such as `tp-size: 4`.")
        entries |= {key: yaml.load(data, yaml.CSafeLoader)[key] for key in entries if isinstance(entries[key], dict)}
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "Indent with spaces, not tabs, and quote a value that starts with a symbol."
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise StartupError(f"{file}, line {line}: this is not valid YAML: {cause}. {hint}") from None
    except (yaml.YAMLError, ValueError, KeyError, RecursionError) as error:
        raise StartupError(f"{file} is not valid YAML: {str(error).splitlines()[0]}.") from None
    return [("--" + key.strip().lower().lstrip("-").replace("_", "-"), value) for key, value in entries.items()]


def refuse_lost_protection(name: str, value: Any) -> None:
    for key in value if isinstance(value, dict) else ():
        if str(key).replace("-", "_") in _PROTECTIONS:
            raise StartupError(f"{key} is indented, which makes it a part of {flag_name(name)}.")
    if name in _PROTECTIONS and value in YAML_NULLS:
        raise StartupError(
            f"{flag_name(name)} has no value. Quote one that starts with #, & or !, or remove the line to go without."
        )
    if name in _PROTECTIONS and isinstance(value, str) and _PLACEHOLDER.fullmatch(value):
        raise StartupError(f"{flag_name(name)} is a placeholder. Variables are not expanded in this file.")
