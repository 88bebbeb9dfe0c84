"""Flash-slice behind the real HTTP server, and the front and scheduler without a model.

python benchmark/serving.py [--million] [--output FILE]
"""

import asyncio
import statistics
import subprocess
import time

from benchmark.load_client import random_prompts, run_load, time_request
from benchmark.record import parser, record
from benchmark.slice_server import slice_server
from testkit.server import launch_server

VOCABULARY = 100_000


def _gpu(field: str) -> float:
    query = ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return float(subprocess.check_output(query))


async def one_stream(url: str) -> dict[str, float]:
    report = await run_load(url, random_prompts(1, 4096, VOCABULARY), 129, concurrency=1, temperature=1)
    prefills = await run_load(url, random_prompts(3, 8192, VOCABULARY, seed=5), 1, concurrency=1)
    return {
        "http_1_4k_per_token_ms": report.median_per_token_ms or 0,
        "http_8k_first_token_ms": prefills.median_first_token_ms,
    }


async def many_streams(url: str) -> dict[str, float]:
    load = asyncio.create_task(run_load(url, random_prompts(64, 256, VOCABULARY, seed=1), 256, 64, temperature=1))
    await asyncio.sleep(1.5)  # the driver averages over its last second
    busy = []
    while not load.done():
        busy.append(await asyncio.to_thread(_gpu, "utilization.gpu"))
    report = load.result()
    return {
        "http_64_first_token_ms": report.median_first_token_ms,
        "http_64_per_token_ms": report.median_per_token_ms or 0,
        "http_64_tokens_per_s": report.output_tokens_per_second,
        "http_64_gpu_busy_percent": statistics.mean(busy),
    }


async def second_turns(url: str) -> dict[str, float]:
    (prompt,) = random_prompts(1, 100_000, VOCABULARY, seed=2)
    first, later = await time_request(url, prompt, 1), []
    for turn in random_prompts(3, 200, VOCABULARY, seed=3):
        later.append(await time_request(url, prompt + turn, 1))
    assert all(turn.cached_tokens > 99_900 for turn in later)
    return {
        "http_100k_first_token_ms": 1e3 * first.first_token,
        "http_100k_second_turn_ms": 1e3 * statistics.median(turn.first_token for turn in later),
    }


async def million(url: str) -> dict[str, float]:
    timing = await time_request(url, random_prompts(1, 2**20 - 8, VOCABULARY, seed=4)[0], 8)
    return {"http_1m_first_token_s": timing.first_token, "http_1m_gpu_used_gib": _gpu("memory.used") / 1024}


def host_only() -> dict[str, float]:
    """With the test checkpoint's tokenizer, so that every token is turned into text."""
    environment = {"_SGL_ENGRAM_SCHEDULER": "benchmark.instant_scheduler"}
    with launch_server("--incremental-streaming-output", env=environment) as server:
        report = asyncio.run(run_load(server.url, random_prompts(256, 64, 1000), 1000, concurrency=256))
    return {"host_only_256_tokens_per_s": report.output_tokens_per_second}


def main() -> None:
    command = parser(__doc__)
    command.add_argument("--million", action="store_true", help="also prefill the longest prompt there can be")
    options = command.parse_args()
    start = time.perf_counter()
    with slice_server() as url:
        record(options.output, {"startup_s": time.perf_counter() - start})
        for load in [one_stream, many_streams, second_turns, *[million] * options.million]:
            record(options.output, asyncio.run(load(url)))
    record(options.output, host_only())


if __name__ == "__main__":
    main()
