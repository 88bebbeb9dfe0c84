"""The host memory of the prefix cache: how much there is, which ranks share it, and mapping it."""

import logging
import math
import os
from collections.abc import Hashable

import torch

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.ranks import RankLayout
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.configs.state import StateSpec
from sgl_engram.distributed.completions import Completions
from sgl_engram.distributed.groups import Parallel
from sgl_engram.distributed.shared_memory import open_shared_memory
from sgl_engram.layers.engram.tables.pages import Pages, whole_pages
from sgl_engram.mem_cache.host_pools import HostPools, HostSizes, Indices
from sgl_engram.mem_cache.state_pools import PoolSizes, StatePools
from sgl_kernel_ext.host.driver import HostAccessError, pin

logger = logging.getLogger(__name__)

# The default size: 8 GiB, but 2 to 16 times the device's pool, and at most a share of the host's spare memory.
_DEFAULT_BYTES, _MIN_RATIO, _MAX_RATIO = 8 << 30, 2, 16
_DEFAULT_SHARE, _SHARE_IF_ENABLED = 0.25, 0.5
_WINDOW_SHARE = 0.1


def wants_host_cache(args: ServerArgs, device: str) -> bool:
    by_default = device == "cuda" and args.enable_hierarchical_cache is None and not args.disable_radix_cache
    return by_default or args.asks_for_host_cache


def plan_host_cache(
    args: ServerArgs, spec: StateSpec, sizes: PoolSizes, device: str, spare: int | None, routing_bytes: int
) -> HostSizes:
    """`spare` is what a machine has left, if that is known, and `routing_bytes` what it adds for each page."""
    page_bytes, window_bytes = spec.page_bytes(sizes.page_size), spec.stored_window_bytes
    asked = args.asks_for_host_cache
    if not wants_host_cache(args, device) or not page_bytes:
        return HostSizes()

    def of_size(size: float) -> HostSizes:
        windows = min(int(_WINDOW_SHARE * size) // max(window_bytes, 1), _MAX_RATIO * sizes.stored_windows)
        return HostSizes((int(size) - windows * window_bytes) // page_bytes, windows)

    if args.hicache_size:
        host = of_size(args.hicache_size * 1e9)
    elif ratio := args.hicache_ratio:
        host = HostSizes(math.ceil(ratio * sizes.pages), math.ceil(ratio * sizes.stored_windows))
    else:
        on_device = sizes.pages * page_bytes / (1 - _WINDOW_SHARE * bool(sizes.stored_windows))
        size = min(max(_DEFAULT_BYTES, _MIN_RATIO * on_device), _MAX_RATIO * on_device)
        if spare is not None:
            share = _SHARE_IF_ENABLED if asked else _DEFAULT_SHARE
            size = min(size, share * spare / (copies_per_machine(args, spec) + routing_bytes / page_bytes))
        host = of_size(size)
        if not asked and host.pages <= sizes.pages:
            return HostSizes()
    if not host.pages:
        raise StartupError(f"The host cache has no room for one page of {page_bytes} bytes. Raise --hicache-size.")
    return host


def log_small_host_cache(args: ServerArgs, spec: StateSpec, device: str, sizes: PoolSizes, host: HostSizes) -> None:
    if 0 < host.pages <= sizes.pages:
        logger.warning("The host cache will add few hits: it mirrors the device's pool, and is no larger than that.")
    elif not host.pages and wants_host_cache(args, device) and spec.page_bytes(sizes.page_size):
        tokens = sizes.pages * sizes.page_size
        logger.info(
            "The host cache is off: its share of the host's memory holds no more tokens than the KV pool %d.", tokens
        )


def host_cache_bytes(args: ServerArgs, spec: StateSpec, host: HostSizes, page_size: int) -> int:
    """On one machine."""
    return whole_pages(host.nbytes(spec, page_size)) * copies_per_machine(args, spec)


def copies_per_machine(args: ServerArgs, spec: StateSpec) -> int:
    ranks = args.layout(0).machine.count
    return max(len(set(_records_by_rank(args, spec, args.layout(first)))) for first in range(0, args.tp_size, ranks))


def open_host_pools(
    args: ServerArgs, pools: StatePools, sizes: HostSizes, parallel: Parallel, completions: Completions
) -> HostPools:
    """All ranks call this together."""
    spec, machine, copies = pools.spec, parallel.layout.machine, copies_per_machine(args, pools.spec)
    size = whole_pages(sizes.nbytes(spec, pools.sizes.page_size))
    descriptor = open_shared_memory("host-cache", size * copies, parallel) if copies < machine.count else None
    if descriptor is None:
        if (replicas := math.ceil(machine.count / copies)) > 1:
            logger.warning("Each rank keeps its own host cache, so that holds 1/%d of the planned tokens.", replicas)
            sizes = HostSizes(max(sizes.pages // replicas, 1), sizes.windows // replicas)
        mapping = Pages(sizes.nbytes(spec, pools.sizes.page_size))
        memory, writes, claims = mapping.memory, True, True
    else:
        mapping, records = Pages(size * copies, descriptor), _records_by_rank(args, spec, parallel.layout)
        os.close(descriptor)
        own = records[machine.index]
        memory = mapping.memory[list(dict.fromkeys(records)).index(own) * size :][:size]
        writes, claims = records.index(own) == machine.index, machine.index == 0
    if pools.device.type == "cuda":
        if claims:
            mapping.claim_huge_pages()  # which are pinned many times faster
        parallel.host.barrier()
        try:
            pin(memory)
        except HostAccessError as error:
            logger.warning("The host cache cannot be pinned, so its copies will be slower: %s", error)

    host_pools = HostPools(pools, sizes, torch.from_numpy(memory), writes, completions)
    # The first copies load kernels and allocate, which waits for the device. No page is in use yet.
    first_page, first_window = Indices([0], [0]), Indices([0], [0]) if sizes.windows else Indices()
    for copy in (host_pools.write, host_pools.load):
        copy(first_page, first_window, host_pools.fence()).result()
    return host_pools


def _records_by_rank(args: ServerArgs, spec: StateSpec, layout: RankLayout) -> list[Hashable]:
    """For each rank on the machine of `layout`'s, what tells its KV from that of another."""
    first = layout.rank - layout.machine.index
    ranks = map(args.layout, range(first, first + layout.machine.count))
    return [(rank.requests.index, *(pool.columns(rank.attention) for pool in spec.pools)) for rank in ranks]
