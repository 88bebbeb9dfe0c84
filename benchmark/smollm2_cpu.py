"""SmolLM2 on the CPU in float32, behind this server, `transformers serve` and llama.cpp in turn.

python -m benchmark.smollm2_cpu [--llama-server FILE] [--output FILE]

It needs `pip install 'transformers[serving]' gguf`, and llama.cpp's `llama-server`.
"""

import contextlib
import functools
import importlib.metadata
import itertools
import os
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
from openai.types import Completion

from benchmark.llama_gguf import write_gguf
from benchmark.record import parser, record
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs

MODEL, HOST = "HuggingFaceTB/SmolLM2-135M-Instruct", "127.0.0.1"
STREAMS, NEW_TOKENS = (1, 8), 64
_PATIENCE = 120  # seconds

# No two prompts start alike, so that no server's prefix cache has anything to offer.
_SUBJECTS = """Rivers Volcanoes Bees Libraries Glaciers Bridges Comets Forests Telescopes Deserts Railways Oceans Clocks
Castles Whales Magnets Orchards Storms Violins Harbours Maps Caves Engines Islands Mirrors Owls Canals Lighthouses"""
PROMPTS = [
    f"{subject} are the subject of this long essay, which was written for curious readers who know nothing about them "
    "yet. It describes their history, explains how they work, and gives many examples. To begin with,"
    for subject in _SUBJECTS.split()
]


def commands(folder: Path, gguf_file: Path, llama_server: str) -> dict[str, list[str]]:
    """Each has room for 8 requests and 8192 tokens, and chooses its own number of threads."""
    ours = [sys.executable, "-m", "sgl_engram.launch_server", "--model-path", str(folder), "--device", "cpu"]
    ours += ["--max-running-requests", "8", "--max-total-tokens", "8192"]
    batching = "--continuous-batching --cb-block-size 32 --cb-num-blocks 256 --cb-max-batch-tokens 512"
    theirs = [str(Path(sys.executable).with_name("transformers")), "serve", str(folder), "--device", "cpu"]
    return {
        "sgl_engram": [*ours, "--dtype", "float32"],
        "transformers": [*theirs, "--dtype", "float32", *batching.split()],
        "llama_cpp": [llama_server, "-m", str(gguf_file), "-np", "8", "-c", "8192", "-ctk", "f32", "-ctv", "f32"],
        "sgl_engram_bfloat16": [*ours, "--dtype", "bfloat16"],
    }


@contextlib.contextmanager
def serving(command: Sequence[str]) -> Iterator[openai.OpenAI]:
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    direct = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"http://{HOST}:{port}/v1", api_key="none", max_retries=0, http_client=direct)
    with tempfile.TemporaryFile("w+") as log, client:
        process = subprocess.Popen([*command, "--host", HOST, "--port", str(port)], stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + _PATIENCE
            while not _is_healthy(client, f"http://{HOST}:{port}/health"):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read()}")
                time.sleep(0.2)
            yield client
        finally:
            process.terminate()
            process.wait(_PATIENCE)


def _is_healthy(client: openai.OpenAI, url: str) -> bool:
    with contextlib.suppress(openai.APIError):
        client.get(url, cast_to=bytes)
        return True
    return False


def complete(client: openai.OpenAI, model: str, prompt: str, new_tokens: int = NEW_TOKENS) -> tuple[str, int]:
    """A streamed greedy reply, and its length by the server's count."""
    body = {"model": model, "prompt": prompt, "max_tokens": new_tokens, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    events = openai.Stream[Completion]
    chunks = list(client.post("/completions", body=body, cast_to=Completion, stream=True, stream_cls=events))
    assert chunks[-1].usage
    return "".join(choice.text for chunk in chunks for choice in chunk.choices), chunks[-1].usage.completion_tokens


def measure(client: openai.OpenAI, model: str, rounds: int) -> tuple[dict[int, list[float]], list[str]]:
    """Each round's output tokens a second for each number of streams, prefill included, and all the replies."""
    prompts, ask = iter(PROMPTS), functools.partial(complete, client, model)
    ask(next(prompts), 8)
    replies: list[str] = []
    rates: dict[int, list[float]] = {streams: [] for streams in STREAMS}
    for _, streams in itertools.product(range(rounds), STREAMS):
        with ThreadPoolExecutor(streams) as pool:
            began = time.perf_counter()
            texts, counts = zip(*pool.map(ask, itertools.islice(prompts, streams)), strict=True)
            rates[streams].append(round(sum(counts) / (time.perf_counter() - began), 2))
        replies += texts
    return rates, replies


def setting(llama_server: str) -> dict[str, object]:
    said = subprocess.run([llama_server, "--version"], capture_output=True, text=True, check=True).stderr
    return {
        "cpu": re.findall(r"model name\s*: (.*)|$", Path("/proc/cpuinfo").read_text())[0],
        "cores": len(os.sched_getaffinity(0)),
        "llama_cpp_version": re.findall(r"version: (.*)|$", said)[0],
        **{f"{name}_version": importlib.metadata.version(name) for name in ("torch", "transformers")},
    }


def main() -> None:
    command = parser(__doc__, "smollm2", "cpu")
    command.add_argument("--llama-server", default="llama-server", metavar="FILE")
    command.add_argument("--rounds", type=int, choices=range(1, 4), default=3)
    options = command.parse_args()
    if not shutil.which(options.llama_server):
        command.error(f"{options.llama_server} cannot be run; name llama.cpp's server with --llama-server")
    config, expected = ModelConfig.load(ServerArgs(model_path=MODEL)), None
    record(options.output, setting(options.llama_server))
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(config, gguf_file := Path(folder, "f32.gguf"))
        for name, line in commands(config.path, gguf_file, options.llama_server).items():
            with serving(line) as client:
                rates, replies = measure(client, str(config.path), options.rounds)
            expected = expected or replies
            for streams, rounds in rates.items():
                key = f"{name}_{streams}_streams"
                record(options.output, {f"{key}_tokens_per_s": statistics.median(rounds), f"{key}_rounds": rounds})
            same = sum(reply == ours for reply, ours in zip(replies, expected, strict=True))
            record(options.output, {f"{name}_replies_equal_to_ours": f"{same} of {len(replies)}"})


if __name__ == "__main__":
    main()
