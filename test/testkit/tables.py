"""Engram placements as flags, and checkpoints that are mostly holes."""

import json
import math

CONFIGS = {
    "gpu": '{"placement": "gpu"}',
    "shared": '{"placement": "cpu"}',
    "per_rank": '{"placement": "cpu", "replication": "none"}',
    "file": '{"placement": "disk"}',
}


def stored_bytes(dtype, shape):
    return math.prod(shape) * {"I64": 8, "F32": 4, "BF16": 2}.get(dtype, 1)


def write_sparse(file, tensors):
    """A safetensors file of zeros that takes no room, from name -> (dtype, shape). Returns each tensor's offset."""
    entries, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        begin, end = end, end + stored_bytes(dtype, shape)
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
    header = json.dumps(entries).encode()
    with file.open("wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        stream.truncate(8 + len(header) + end)
    return {name: 8 + len(header) + entry["data_offsets"][0] for name, entry in entries.items()}
