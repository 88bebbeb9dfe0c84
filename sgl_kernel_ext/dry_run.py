"""Running GPU code on meta tensors, which have shapes and no values, to compile the Triton kernels that it launches.

Triton compiles a kernel at its first launch, for that launch's types, constants and alignments, and one after another.
A dry run makes the same launches in seconds, without weights, and compiles them side by side into Triton's cache.
"""

import contextlib
import dataclasses
import json
import multiprocessing
import multiprocessing.connection
import os
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Self
from unittest import mock

import torch
import triton
from torch import Tensor
from torch.fx.experimental import _config as fx_config
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher
from triton.runtime.cache import triton_key

from sgl_kernel_ext.gpu import Gpu
from sgl_kernel_ext.hopper.launch import Library
from sgl_kernel_ext.ops import OP_NAMES, Ops

META = torch.device("meta")


class TritonCompiler:
    """Stands in for Triton's driver. It compiles each new launch in a process of its own, and runs none."""

    def __init__(self, gpu: Gpu) -> None:
        self._target = GPUTarget("cuda", 10 * gpu.major + gpu.minor, 32)
        self.jobs: dict[tuple[Any, str], multiprocessing.process.BaseProcess] = {}
        triton_key()  # it hashes the whole compiler, which every fork would do again

    def get_current_target(self) -> GPUTarget:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def on_launch(self, key: str, fn: Any, compile: dict[str, Any], **_: Any) -> bool:
        """Triton's `jit_cache_hook`. True skips the launch."""
        if (fn.jit_function, key) not in self.jobs:
            running = [job.sentinel for job in self.jobs.values() if job.is_alive()]
            if len(running) >= len(os.sched_getaffinity(0)):
                multiprocessing.connection.wait(running)
            # A fork inherits the kernel and its constants, which cannot all be pickled.
            job = multiprocessing.get_context("fork").Process(target=self._cache, args=(fn.jit_function, compile))
            job.start()
            self.jobs[fn.jit_function, key] = job
        return True

    def wait(self) -> list[str]:
        """The kernels that did not compile."""
        for job in self.jobs.values():
            job.join()
        return [kernel.__name__ for (kernel, _), job in self.jobs.items() if job.exitcode]

    def compile(self, kernel: Any, launch: dict[str, Any]) -> Any:
        options = json.loads(launch["specialization_data"])["options"]
        options = {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}
        source = triton.compiler.ASTSource(kernel, launch["signature"], launch["constants"], launch["configs"][0])
        return triton.compile(source, self._target, options)

    def _cache(self, kernel: Any, launch: dict[str, Any]) -> None:
        compiled = self.compile(kernel, launch)
        with contextlib.suppress(AssertionError, OSError):  # the launcher links to the driver, which may be absent
            CudaLauncher(compiled.src, compiled.metadata)


@contextlib.contextmanager
def dry_run(gpu: Gpu) -> Iterator[TritonCompiler]:
    """Triton's kernels remember the stand-in driver, so the process can run no real ones afterwards."""
    compiler = TritonCompiler(gpu)
    triton.runtime.driver.set_active(compiler)
    triton.knobs.runtime.jit_cache_hook = compiler.on_launch
    cuda: dict[str, Any] = {
        "is_available": lambda: True,
        "get_device_properties": lambda *_: gpu,
        "get_device_name": lambda *_: gpu.name,
        "get_device_capability": lambda *_: (gpu.major, gpu.minor),
        **dict.fromkeys(("Stream", "stream", "current_stream", "Event", "CUDAGraph", "graph_pool_handle"), _Nothing()),
    }
    collectives: dict[str, Any] = {
        "get_backend": lambda _: "nccl",
        "all_gather_into_tensor": lambda gathered, own, **_: gathered.copy_(own),
        **dict.fromkeys(("all_reduce", "all_to_all_single", "broadcast"), _Nothing()),
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.multiple(torch.distributed, **collectives),
        mock.patch.object(Library, "launch", _Nothing()),
        fx_config.patch(meta_nonzero_assume_all_nonzero=True),  # type: ignore[attr-defined]
        _HostValues(),
    ):
        yield compiler


def process_group(size: int) -> Any:
    """In a dry run, all its ranks say the same. A single rank has none."""
    return mock.Mock(size=lambda: size, rank=lambda: 0) if size > 1 else None


def memoized(ops: Ops) -> Ops:
    """On meta tensors, equal shapes give equal launches and results. So only one layer of each kind costs time."""

    def once(op: Callable[..., Any]) -> Callable[..., Any]:
        results: dict[Hashable, Any] = {}

        def call(*args: Any, **keywords: Any) -> Any:
            if (key := _shapes((args, list(keywords.items())))) not in results:
                results[key] = op(*args, **keywords)
            return results[key]

        return call

    return Ops(vars(ops) | {name: once(getattr(ops, name)) for name in OP_NAMES}, ops.providers)


def _shapes(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.data_ptr() % 16
    if isinstance(value, tuple | list):
        return tuple(map(_shapes, value))
    if dataclasses.is_dataclass(value):
        return tuple(_shapes(getattr(value, name)) for name in value.__dataclass_fields__)
    return value if isinstance(value, Hashable) else object()


class _HostValues(TorchFunctionMode):
    """What the host reads of a meta tensor is all ones, so that checks pass and each step yields a token."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.pin_memory:
            return args[0]
        if func is Tensor.__bool__ and args[0].is_meta:
            return True
        if func is Tensor.to and args[0].is_meta and args[1:2] == ("cpu",):
            return torch.ones(args[0].shape, dtype=args[0].dtype)
        return func(*args, **kwargs or {})


class _Nothing(contextlib.nullcontext[None]):
    """A stream, an event or a graph whose every method does nothing."""

    def __call__(self, *_: Any, **__: Any) -> Self:
        return self

    def __getattr__(self, name: str) -> Self:
        return self
