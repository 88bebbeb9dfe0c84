"""What start-up finds before the weights load. Stand-in programs play the driver's tool and the compilers."""

import os
import shutil
import socket
import sys
import tempfile
import unittest
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import testkit.kernels

import torch

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.distributed.groups import Parallel
from sgl_engram.entrypoints import rank_processes
from sgl_engram.model_executor import preflight, startup
from sgl_engram.model_executor.plan_command import plan_for
from sgl_kernel_ext import probe
from sgl_kernel_ext.hopper import build
from sgl_kernel_ext.hopper.launch import Library
from sgl_kernel_ext.ops import Ops
from testkit.fixtures import TINY_CHECKPOINT
from testkit.registry import register_cpu_ci

register_cpu_ci(est_time=8, suite="base-a-test-cpu")

CPU = torch.device("cpu")
NVCC = """if [ "$1" = --version ]; then echo "Cuda compilation tools, release {release}, V{release}.1"; exit; fi
for out; do :; done
echo "$out" >>{folder}/builds
{then}
echo {release} >"$out"
"""


class StandInCase(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(mock.patch.dict(os.environ, PATH=f"{self.folder}/bin", XDG_CACHE_HOME=str(self.folder)))
        for name in ("CUDA_HOME", "CC", "CUDA_VISIBLE_DEVICES"):
            os.environ.pop(name, None)
        which = shutil.which  # the machine's own tools are hidden

        def own(*args, **keywords):
            return found if (found := which(*args, **keywords) or "").startswith(str(self.folder)) else None

        self.enterContext(mock.patch("shutil.which", own))
        self.addCleanup(build._identify.cache_clear)

    def program(self, name, text):
        (file := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"#!/bin/sh\nPATH=/usr/bin:/bin\n{text}")
        file.chmod(0o755)
        return file

    def nvcc(self, release, place="bin", then=""):
        build._identify.cache_clear()
        return self.program(f"{place}/nvcc", NVCC.format(release=release, folder=self.folder, then=then))

    def builds(self):
        return len((self.folder / "builds").read_text().splitlines())


class CompilerTest(StandInCase):
    def test_the_wheels_nvcc_comes_before_the_systems_and_after_a_usable_cuda_home(self):
        self.assertIsNone(build.find_nvcc())
        self.assertEqual(self.nvcc("13.0"), build.find_nvcc().path)
        self.program("site/nvidia_cuda_nvcc-13.0.dist-info/METADATA", "")
        self.enterContext(mock.patch.object(sys, "path", [str(self.folder / "site"), *sys.path]))
        self.assertEqual(wheel := self.nvcc("13.0", "site/nvidia/cu13/bin"), build.find_nvcc().path)
        os.environ["CUDA_HOME"] = str(self.folder / "home")
        self.assertEqual(self.nvcc("13.1", "home/bin"), build.find_nvcc().path)
        self.nvcc("12.4", "home/bin")
        self.assertEqual(wheel, build.find_nvcc().path)
        with mock.patch("torch.version.cuda", "12.8"):
            self.assertEqual(self.nvcc("12.10"), build.find_nvcc().path)

    def test_each_release_has_its_own_libraries_and_without_one_any_will_do(self):
        for release in ("12.8", "13.0", "12.8"):
            nvcc = self.nvcc(release)
            self.assertEqual(build.build("probe.cu").read_text().strip(), release)
        self.assertEqual(self.builds(), 2)
        nvcc.unlink()
        self.assertEqual(build.build("probe.cu").read_text().strip(), "13.0")
        with self.assertRaisesRegex(build.KernelError, r"there is none.*\[gpu\]"):
            build.build("probe.cu", OTHER=1)

    def test_many_that_want_a_library_build_it_once(self):
        self.nvcc("13.0", then="sleep 0.2")
        with ThreadPoolExecutor(4) as pool:
            self.assertEqual(len(set(pool.map(build.build, ["probe.cu"] * 4))), 1)
        self.assertEqual(self.builds(), 1)

    def test_libraries_build_side_by_side_in_the_background(self):
        waits = f"for i in $(seq 3000); do [ -e {self.folder}/go -a $(wc -l <{self.folder}/builds) = 3 ] && break"
        self.nvcc("13.0", then=f"{waits}; sleep 0.01; done; [ $i != 3000 ] || exit 1")
        libraries = [Library.of("probe.cu", INDEX=index) for index in range(3)]
        with (
            mock.patch("sgl_kernel_ext.table.hopper_libraries", return_value=libraries),
            mock.patch("os.sched_getaffinity", return_value=range(3)),
        ):
            builds = preflight.start_cuda_builds(None)
        (self.folder / "go").touch()
        preflight.finish_cuda_builds(builds)
        self.assertEqual(len({each.result() for each in builds}), 3)

    def test_a_bad_nvcc_stops_the_start_before_any_weight_is_read(self):
        args, gpu = ServerArgs(model_path=str(TINY_CHECKPOINT)), torch.device("cuda")
        self.enterContext(mock.patch.object(startup, "pick_device", return_value=gpu))
        self.enterContext(mock.patch.object(startup, "select_ops", return_value=Ops(providers={"dense": "hopper"})))
        self.enterContext(mock.patch.object(startup, "start_cuda_builds", return_value=[]))
        self.enterContext(mock.patch.object(probe, "probe_triton"))
        loader = self.enterContext(mock.patch.object(startup, "ModelLoader"))
        for release, then, cause in (
            ("12.4", "", "12.5 or later.*is release 12.4"),
            ("13.0", "echo gcc: No such file >&2; exit 1", "needs g\\+\\+.*gcc: No such file"),
        ):
            self.nvcc(release, then=then)
            with self.assertRaisesRegex(StartupError, f"(?s){cause}.*--kernels portable"):
                startup.start_runner(args, ModelConfig.load(args))
        loader.assert_not_called()

    def test_triton_is_checked_before_the_ranks_first_sum(self):
        args = ServerArgs(model_path=str(TINY_CHECKPOINT), tp_size=2, kernels="reference")
        with (
            mock.patch.object(startup, "pick_device", return_value=torch.device("cuda")),
            mock.patch.object(startup, "init_distributed", side_effect=AssertionError),
            mock.patch.object(probe, "_increment", {}),
            self.assertRaisesRegex(StartupError, "needs a C compiler"),
        ):
            startup.start_runner(args, ModelConfig.load(args))

    def test_a_build_that_fails_meanwhile_ends_the_load(self):
        args, building = ServerArgs(model_path=str(TINY_CHECKPOINT), device="cpu"), Future()
        self.enterContext(mock.patch.object(startup, "select_ops", return_value=Ops(providers={"dense": "hopper"})))
        self.enterContext(mock.patch.object(startup, "start_cuda_builds", return_value=[building]))
        fill = self.enterContext(mock.patch("sgl_engram.model_loader.checkpoint.Checkpoint.fill"))
        fill.side_effect = lambda *_: building.set_exception(build.KernelError("The disk is full."))
        with self.assertRaisesRegex(StartupError, "disk is full"):
            startup.start_runner(args, ModelConfig.load(args))
        fill.assert_called_once()

    def test_a_cache_that_cannot_be_written_is_named(self):
        os.environ["XDG_CACHE_HOME"] = str(self.nvcc("13.0"))
        with self.assertRaisesRegex(build.KernelError, "XDG_CACHE_HOME"):
            build.build("probe.cu")

    def test_triton_says_what_it_lacks(self):
        preflight.check_kernels(torch.device(testkit.kernels.DEVICE), cuda=False, triton=True)
        self.enterContext(mock.patch.object(probe, "_increment", {}))
        with self.assertRaisesRegex(StartupError, "needs a C compiler"):
            preflight.check_kernels(CPU, cuda=False, triton=True)
        self.program("bin/gcc", "")
        with (
            mock.patch("sysconfig.get_config_var", return_value=str(self.folder)),
            self.assertRaisesRegex(StartupError, "Python.h.*python3-dev"),
        ):
            preflight.check_kernels(CPU, cuda=False, triton=True)


@unittest.skipIf(torch.cuda.is_available(), "needs a torch that cannot start CUDA")
class SilentCpuTest(StandInCase):
    def test_auto_refuses_the_cpu_beside_a_gpu(self):
        args = ServerArgs(model_path=str(TINY_CHECKPOINT))
        self.program("bin/nvidia-smi", "echo GPU 0: NVIDIA H100")
        with self.assertRaisesRegex(StartupError, "has an NVIDIA GPU.*cannot start CUDA.*--device cpu"):
            startup.start_runner(args, ModelConfig.load(args))
        preflight.refuse_silent_cpu(ServerArgs(device="cpu"))
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
            preflight.refuse_silent_cpu(args)

    def test_that_comes_before_a_download(self):
        self.program("bin/nvidia-smi", "echo GPU 0: NVIDIA H100")
        with self.assertRaisesRegex(StartupError, "cannot start CUDA"):
            rank_processes.check_machine(ServerArgs(model_path="owner/model"))


class GraphFlagsTest(unittest.TestCase):
    def test_decode_graphs_can_be_left_out_alone(self):
        for disabled in (False, True):
            args, runner = ServerArgs(model_path=str(TINY_CHECKPOINT), disable_decode_cuda_graph=disabled), mock.Mock()
            startup.capture_graphs(args, runner, plan_for(args, 1 << 36))
            self.assertEqual(list(map(bool, runner.capture_graphs.call_args.args)), [not disabled, True])


class NcclTest(unittest.TestCase):
    def test_defaults_give_way_to_the_user(self):
        with mock.patch.dict(os.environ, NCCL_CUMEM_ENABLE="1", clear=True):
            environment = rank_processes.child_environment()
        names = "NCCL_NVLS_ENABLE", "NCCL_CUMEM_ENABLE", "NCCL_RUNTIME_CONNECT"
        self.assertEqual([environment[name] for name in names], ["0", "1", "0"])

    def test_the_ranks_meet_at_the_port_that_is_asked_for(self):
        with socket.create_server(("127.0.0.1", 0)) as taken:
            args = ServerArgs(tp_size=2, nccl_port=taken.getsockname()[1])
            with self.assertRaisesRegex(StartupError, f"port {args.nccl_port}"), rank_processes.rank_processes(args):
                pass
        with mock.patch.object(rank_processes, "SchedulerProcess") as process, rank_processes.rank_processes(args):
            self.assertEqual([call.args[1].port for call in process.call_args_list], [args.nccl_port] * 2)

    def test_each_group_is_warmed_up_once_with_real_sizes(self):
        world, dp = mock.Mock(), mock.Mock()
        preflight.warm_up_collectives(Parallel(world=world, attention=world, dp=dp), CPU, 512, 8)
        for collective in (world.all_reduce, world.all_gather, dp.all_reduce, dp.all_gather):
            self.assertEqual([call.args[0].shape for call in collective.call_args_list], [(1, 8), (64, 8), (512, 8)])
        preflight.warm_up_collectives(Parallel(world=world), CPU, 10**6, 8)
        self.assertEqual(world.all_gather.call_args.args[0].shape, (16384, 8))


if __name__ == "__main__":
    unittest.main()
