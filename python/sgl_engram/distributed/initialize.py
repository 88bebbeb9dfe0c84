"""Choosing a rank's device and creating its process groups."""

import datetime
import ipaddress
import logging
import os
import socket

import torch
import torch.distributed as dist

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.ranks import Rendezvous
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.distributed.consistency import check_settings
from sgl_engram.distributed.groups import ONE_SHOT_BYTES, Group, HostGroup, Parallel

logger = logging.getLogger(__name__)


def pick_device(args: ServerArgs, rank: int) -> torch.device:
    """A machine's ranks take its GPUs in turn, from `base_gpu_id` on, and share them if there are too few."""
    local = args.layout(rank).machine
    if args.device == "cpu" or (args.device == "auto" and not torch.cuda.is_available()):
        torch.set_num_threads(max(1, torch.get_num_threads() // local.count))
        return torch.device("cpu")
    if args.base_gpu_id >= (count := torch.cuda.device_count()):
        raise StartupError(f"GPU {args.base_gpu_id} was asked for, but torch {torch.__version__} sees {count} GPUs.")
    device = torch.device("cuda", args.base_gpu_id + local.index % (count - args.base_gpu_id))
    torch.cuda.set_device(device)
    return device


def init_distributed(args: ServerArgs, rendezvous: Rendezvous, device: torch.device) -> tuple[Parallel, int]:
    """Returns the groups, and how many ranks share this one's device."""
    layout = args.layout(rendezvous.rank)
    if layout.tp_size == 1:
        return Parallel(layout), 1
    timeout = datetime.timedelta(seconds=args.dist_timeout)
    _connect(rendezvous, layout.tp_size, timeout)
    host = HostGroup(dist.group.WORLD)
    check_settings(args, host)

    where = str(torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else args.node_rank).encode()
    places = host.all_gather(where)
    # NCCL refuses two ranks on one GPU, unless it is told that they are on different hosts.
    nccl_places = host.all_gather(where + os.environb.get(b"NCCL_HOSTID", b""))
    backend = "nccl" if device.type == "cuda" and len(set(nccl_places)) == len(nccl_places) else "gloo"
    if device.type == "cuda" and backend == "gloo":
        logger.warning("Ranks share a GPU, so they talk through gloo and run without CUDA graphs. This is slow.")

    def split(sets: list[range], backend: str) -> dist.ProcessGroup | None:
        if len(sets[0]) == 1:
            return None
        group: dist.ProcessGroup = dist.new_subgroups_by_enumeration(list(map(list, sets)), timeout, backend)[0]
        return group

    def consecutive(length: int) -> list[range]:
        return [range(first, first + length) for first in range(0, layout.tp_size, length)]

    heads = layout.attention.count
    world = Group(split(consecutive(layout.tp_size), backend))
    attention = world if layout.dp_size == 1 else Group(split(consecutive(heads), backend))
    dp = world if heads == 1 else Group(split([range(i, layout.tp_size, heads) for i in range(heads)], backend))
    for group in (world, attention, dp):  # NCCL connects on first use, which must precede the memory plan and graphs
        if group.handle:
            group.reduce_scatter(group.all_gather(torch.zeros(ONE_SHOT_BYTES, device=device)))
    peers = host if layout.dp_size == 1 else HostGroup(split(consecutive(heads), "gloo"))
    machine = HostGroup(split(consecutive(layout.machine.count), "gloo"))
    return Parallel(layout, world, attention, dp, host, peers, machine), places.count(where)


def choose_interface(host: str, port: int) -> None:
    """Gloo and NCCL would listen on the network even for a rendezvous on loopback."""
    if ipaddress.ip_address(socket.getaddrinfo(host, port)[0][4][0]).is_loopback:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def _connect(rendezvous: Rendezvous, ranks: int, timeout: datetime.timedelta) -> None:
    try:
        choose_interface(rendezvous.host, rendezvous.port)
        first = rendezvous.rank == 0
        store = dist.TCPStore(  # type: ignore[attr-defined]
            rendezvous.host, rendezvous.port, ranks, first, timeout, master_listen_fd=rendezvous.listener
        )
        dist.init_process_group("gloo", store=store, rank=rendezvous.rank, world_size=ranks, timeout=timeout)
    except (OSError, RuntimeError) as error:
        raise StartupError(f"The {ranks} ranks did not meet at {rendezvous.host}:{rendezvous.port}: {error}") from None
