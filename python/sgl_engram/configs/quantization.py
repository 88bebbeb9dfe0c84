"""Refusing a checkpoint in another number format from its config, before any weights are fetched."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.text_files import read_json

# NVIDIA's NVFP4 releases keep the original's fields, and add these.
_MODELOPT_FIELDS = {"moe_quant_algo": None, "quant_algo": None}


def check_quantization(folder: Path, config: Mapping[str, Any], served: Mapping[str, Any]) -> None:
    """`served` is the family's own `quantization_config`. A field that a checkpoint leaves out counts as equal."""
    text, sidecar = config.get("text_config"), folder / "hf_quant_config.json"
    declarations = [
        (folder / "config.json", config.get("quantization_config")),
        (folder / "config.json", text.get("quantization_config") if isinstance(text, dict) else None),
        (sidecar, read_json(sidecar).get("quantization") if sidecar.exists() else None),
    ]
    for file, declared in declarations:
        if not declared:
            continue
        if not isinstance(declared, dict):
            raise StartupError(f"{file}: quantization_config must be an object.")
        expected = {"quant_method": None, **served, **_MODELOPT_FIELDS}
        differing = {key: declared[key] for key, value in expected.items() if not _agrees(declared.get(key), value)}
        if differing or (not served and file != sidecar):
            wanted = f"as {json.dumps(dict(served))}" if served else "with unquantised weights"
            raise StartupError(
                f"{file}: quantization_config {json.dumps(differing or declared)[:300]} is not supported. "
                f"This architecture is served only {wanted}."
            )


def _agrees(declared: object, served: object) -> bool:
    return declared is None or (served is not None and str(declared).lower() == str(served))
