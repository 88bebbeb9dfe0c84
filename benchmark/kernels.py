"""Time each op at the published widths, beside its floor and the fastest third-party kernel's recorded time.

python benchmark/kernels.py [--portable] [FAMILY ...]
"""

import argparse
import importlib
import json
import pkgutil

import msgspec
import torch

import benchmark.ops
from benchmark.slice_config import PUBLISHED
from sgl_engram.configs.deepseek_v41 import DeepseekV41Config
from sgl_engram.configs.ranks import RankLayout
from sgl_engram.models.deepseek_v41.sizes import kernel_shapes
from sgl_kernel_ext.selection import select_ops


def main() -> None:
    families = [module.name for module in pkgutil.iter_modules(benchmark.ops.__path__)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", nargs="*", help=f"some of {', '.join(families)}; by default all")
    parser.add_argument("--portable", action="store_true", help="time the Triton kernels alone")
    options = parser.parse_args()
    config = msgspec.convert(json.loads(PUBLISHED.read_text())["text_config"], DeepseekV41Config)
    shapes = kernel_shapes(config, 64, RankLayout())
    ops = select_ops("portable" if options.portable else "auto", torch.device("cuda"), torch.bfloat16, shapes)
    print(f"{torch.cuda.get_device_name()}, microseconds\n{'op':44}{'rows':>6}{'ours':>10}{'floor':>10}{'peer':>10}")
    for family in options.family or families:
        for timing in importlib.import_module(f"benchmark.ops.{family}").measure(ops):
            peer = f"{timing.peer_us:10.1f}  {timing.peer}" if timing.peer_us else ""
            print(f"{timing.name:44}{timing.rows:6}{timing.us:10.1f}{timing.floor_us:10.1f}{peer}", flush=True)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
