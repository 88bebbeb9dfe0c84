"""The other side of a weight update: changed weights, checkpoints of them, and a trainer that broadcasts them."""

import datetime
import os
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.distributed.distributed_c10d import _new_process_group_helper, _world

GROUP = "weight_update_group"
_PATIENCE = datetime.timedelta(seconds=120)


def read_tensors(folder):
    return {name: t for file in sorted(Path(folder).glob("*.safetensors")) for name, t in load_file(file).items()}


def retrained(tensors):
    """Other values of the same sizes in every tensor."""

    def shifted(tensor):
        raw = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
        return raw.flatten().roll(1).view(tensor.shape).view(tensor.dtype)

    return {name: shifted(tensor) for name, tensor in tensors.items()}


def write_checkpoint(folder, like, tensors):
    """The small files of the checkpoint `like`, and `tensors` in one shard."""
    shutil.copytree(like, folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    save_file(tensors, Path(folder) / "model.safetensors")
    return Path(folder)


def listed(tensors):
    """The fields by which a trainer announces them."""
    return {
        "group_name": GROUP,
        "names": list(tensors),
        "dtypes": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
        "shapes": [list(tensor.shape) for tensor in tensors.values()],
    }


def checksums(tensors):
    return [sum(raw := t.flatten().view(torch.uint8).numpy().tobytes()) + len(raw) for t in tensors.values()]


class Trainer:
    """Rank 0 of a group that is made as RL frameworks make theirs. `join` and `update` take the routes' fields."""

    def __init__(self, join, update, ranks=1, backend="gloo"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        self._update, self._beside = update, ThreadPoolExecutor(1)
        listener, size = socket.create_server(("127.0.0.1", 0)), 1 + ranks
        host, port = listener.getsockname()
        where = {"master_address": host, "master_port": port, "rank_offset": 1, "world_size": size}
        os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")  # as in the server
        joined = self._beside.submit(join, group_name=GROUP, backend=backend, **where)
        store = dist.TCPStore(host, port, size, True, _PATIENCE, master_listen_fd=listener.detach())
        keys = dist.PrefixStore(GROUP, store)
        self._group, _ = _new_process_group_helper(size, 0, [], dist.Backend(backend), keys, GROUP, timeout=_PATIENCE)
        _world.pg_group_ranks[self._group] = {rank: rank for rank in range(size)}
        self._device = "cuda" if backend == "nccl" else "cpu"
        joined.result()

    def send(self, tensors, dying_after=None, announced=None, pause=0, **fields):
        """One call's worth, and its reply. The trainer may leave after some of its broadcasts."""
        reply = self._beside.submit(self._update, **listed(announced or tensors), **fields)
        for tensor in list(tensors.values())[:dying_after]:
            time.sleep(pause)
            sendable = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor  # gloo has no 8-bit floats
            dist.broadcast(sendable.to(self._device), 0, self._group)
        if dying_after is not None:
            self.close()
        return reply.result()

    def broadcast_unannounced(self, tensor):
        dist.broadcast(tensor, 0, self._group, async_op=True)

    def close(self):
        if self._group is not None:
            dist.destroy_process_group(self._group)
            self._group = None


def trainer_of(server):
    """For an `InProcess`."""
    return Trainer(server.runner.updater.join_group, server.runner.updater.from_group)
