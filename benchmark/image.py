"""A 1080p image's time to the first token, on flash-slice with its vision tower, behind the real HTTP server.

python benchmark/image.py [--output FILE]
"""

import asyncio
import base64
import io
import statistics
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image

from benchmark.load_client import time_request
from benchmark.record import parser, record
from benchmark.slice_config import write_config
from benchmark.slice_server import FLAGS
from testkit.server import launch_server

IMAGE_TOKEN, TEXT_TOKENS, RUNS = 129264, 20, 5
FULL_HD, OTHER_SIZES = (1920, 1080), [(640, 480), (1000, 1000), (1080, 1920), (1280, 720)]


def photo(size: tuple[int, int], kind: str, seed: int) -> str:
    """Smooth colours with grain. At 1080p that makes a JPEG of 0.5 MB and a PNG of 3.5 MB, like a real photo."""
    draw, file = np.random.default_rng(seed), io.BytesIO()
    coarse = PIL.Image.fromarray(draw.integers(256, size=(size[1] // 16, size[0] // 16, 3), dtype=np.uint8))
    values = np.asarray(coarse.resize(size)) + draw.integers(-4, 5, (*size[::-1], 3))
    PIL.Image.fromarray(values.clip(0, 255).astype(np.uint8)).save(file, kind, quality=90)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def make_images() -> dict[str, list[str]]:
    """All differ, so that no cache has any."""
    plan = {
        "first_1080p_jpeg": [(FULL_HD, "JPEG")],
        "1080p_jpeg": [(FULL_HD, "JPEG")] * RUNS,
        "1080p_png": [(FULL_HD, "PNG")] * RUNS,
    } | {f"first_{width}x{height}_jpeg": [((width, height), "JPEG")] for width, height in OTHER_SIZES}
    return {
        name: [photo(size, kind, RUNS * group + run) for run, (size, kind) in enumerate(cases)]
        for group, (name, cases) in enumerate(plan.items())
    }


async def measure(url: str, images: dict[str, list[str]]) -> dict[str, float]:
    ids, figures = [IMAGE_TOKEN, *range(TEXT_TOKENS)], {}
    for name, sources in images.items():
        timings = [await time_request(url, ids, 1, image_data=source) for source in sources]
        figures[f"image_{name}_first_token_ms"] = 1e3 * statistics.median(each.first_token for each in timings)
    return figures


def main() -> None:
    options, images = parser(__doc__).parse_args(), make_images()
    flags = [flag for flag in FLAGS if flag != "--language-only"]
    with tempfile.TemporaryDirectory() as folder, launch_server(*flags, model=write_config(Path(folder))) as server:
        record(options.output, asyncio.run(measure(server.url, images)))


if __name__ == "__main__":
    main()
