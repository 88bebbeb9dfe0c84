"""Where the Engram tables live, from `--engram-config` or SGLang's older variables."""

from collections.abc import Mapping
from typing import Literal

import msgspec

from sgl_engram.configs.environment import read_switch
from sgl_engram.configs.errors import StartupError

Placement = Literal["gpu", "shared", "per_rank", "file"]

HOST_TABLE = "SGLANG_ENABLE_DSV41_ENGRAM_HOST_TABLE"
HOST_LAYOUT = "SGLANG_DSV41_ENGRAM_HOST_TABLE_LAYOUT"

_AUTO = '{"placement": "auto"}'
_CONFIGS: dict[Placement, str] = {
    "gpu": '{"placement": "gpu", "replication": "none"}',
    "shared": '{"placement": "cpu", "replication": "per_node"}',
    "per_rank": '{"placement": "cpu", "replication": "none"}',
    "file": '{"placement": "disk", "replication": "per_node"}',
}


class _EngramConfig(msgspec.Struct, forbid_unknown_fields=True):
    placement: str | None = None
    replication: str | None = None


def parse_placement(engram_config: str | None) -> Placement | None:
    """None leaves it to the memory plan."""
    choices = f"Choose from {_AUTO}, {', '.join(_CONFIGS.values())}."
    try:
        asked = msgspec.json.decode((engram_config or "{}").lower(), type=_EngramConfig)
    except msgspec.DecodeError as error:
        raise StartupError(f"--engram-config: {error}. {choices}") from None
    if asked.placement in (None, "auto") and asked.replication is None:
        return None
    for placement, text in _CONFIGS.items():
        known = msgspec.json.decode(text, type=_EngramConfig)
        if (asked.placement or "gpu") == known.placement and asked.replication in (None, known.replication):
            return placement
    raise StartupError(f"--engram-config cannot be {engram_config}. {choices}")


def fold_variables(engram_config: str | None, environment: Mapping[str, str]) -> str | None:
    """The `--engram-config` that the flag and the variables ask for together."""
    on_host, layout = read_switch(environment, HOST_TABLE), environment.get(HOST_LAYOUT, "").strip().lower()
    layouts = {str(placement): text for placement, text in _CONFIGS.items() if placement != "gpu"}
    if layout and layout not in layouts:
        raise StartupError(f"{HOST_LAYOUT} cannot be {layout!r}: choose from {', '.join(layouts)}.")
    if not on_host:
        if layout not in ("", "shared", parse_placement(engram_config)):
            raise StartupError(f"{HOST_LAYOUT}={layout} needs {HOST_TABLE}=1.")
        return engram_config
    asked = layouts[layout or "shared"]
    if parse_placement(engram_config) not in (None, parse_placement(asked)):
        raise StartupError(f"--engram-config {engram_config} contradicts {HOST_TABLE}=1, which asks for {asked}.")
    return asked
