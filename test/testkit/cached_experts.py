"""Servers whose experts are cached."""

import json

from sgl_kernel_ext.transfer import mark


def from_host(slots):
    return json.dumps({"placement": "cpu", "gpu_experts": slots})


def from_disk(slots, records):
    return json.dumps({"placement": "disk", "gpu_experts": slots, "host_experts": records})


def cache_of(server):
    """For an `InProcess`."""
    return server.runner.updater._expert_cache


def counts_of(server):
    """Once its work is done."""
    read = cache_of(server).counts()
    mark()()
    return read()
