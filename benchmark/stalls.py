"""How long one body or reply can stall other streams, and what logprobs and routing cost the hosts. It needs no GPU.

python -m benchmark.stalls --tokenizer FOLDER [--only WORD ...] [--output FILE]

The real front and scheduler serve V4.1-Flash's shapes without a model. Times are CPU time, so a busy machine changes
them little. The exit status is 1 if a stall is over 100 ms.
"""

import contextlib
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmark.record import parser, record
from benchmark.slice_config import write_config
from benchmark.stall_meter import FOLDER_VARIABLE, StallMeter
from testkit.server import HOST, Server, launch_command

LIMIT_MS, CONTEXT, BODY = 100, 1_000_000, 2**25 - 4096
ROLLOUTS, ROLLOUT_TOKENS = 256, 110
CHAT, ONE_TOKEN = "/v1/chat/completions", {"sampling_params": {"max_new_tokens": 1}}
SCORED = {"return_logprob": True, "logprob_start_len": 0}
FLOOD = {"input_ids": [[5, 6, 7]] * 16, "rid": "flood"}
Json = dict[str, Any]


def ids(count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(1000, 100_000), k=count)


def prose(tokens: int) -> str:
    return "the cat sat on 12 mats. " * (tokens // 8)


def repeated(start: str, item: str, end: str) -> bytes:
    """A body of the largest size."""
    return start.encode() + item.encode() * (BODY // len(item.encode())) + end.encode()


def user(text: str) -> Json:
    return {"role": "user", "content": text}


# The name, then the route, the body and the status of its reply.
CASES: dict[str, tuple[str, Callable[[], Json | bytes], int]] = {
    "16m_ids": ("/generate", lambda: repeated('{"input_ids":[', "1,", "1]}"), 400),
    "16m_ids_in_16_prompts": ("/generate", lambda: {"input_ids": [[1] * CONTEXT] * 16} | ONE_TOKEN, 200),
    "5m_ids_in_16k_prompts": ("/generate", lambda: {"input_ids": [ids(320, n) for n in range(2**14)]} | ONE_TOKEN, 200),
    "8m_floats": ("/generate", lambda: repeated('{"input_ids":[', "1.5,", "1]}"), 413),
    "broken_at_the_end": ("/generate", lambda: repeated('{"input_ids":[', "999,", "}"), 400),
    "4m_ignored_floats": ("/generate", lambda: {"x": [1.5] * 4_000_000, "text": "a"}, 200),
    "4m_zeros_for_lora": ("/generate", lambda: {"lora_path": [0] * 4_000_000, "text": "a"}, 200),
    "2m_keys": ("/generate", lambda: {"text": "a", "x": [dict.fromkeys(map(str, range(500_000)), 0)] * 4}, 200),
    "500k_objects": ("/generate", lambda: {"x": [{"ab": "cd", "ef": "gh"}] * 500_000, "text": "a"}, 200),
    "200k_biases": (
        "/generate",
        lambda: {"text": "a", "sampling_params": {"logit_bias": dict.fromkeys(range(10**5), 1), "n": 2}},
        200,
    ),
    "32mb_text": ("/generate", lambda: repeated('{"text":"', "fifteen letters🦜", '"}'), 413),
    "8m_wide_characters": ("/generate", lambda: {"text": "a", "x": "a" * (2**23 - 1) + "🦜"}, 200),
    "16m_characters_of_chat": (CHAT, lambda: {"messages": [user("a b " * (2**22 - 1) + "漢")]}, 400),
    "32mb_escapes": ("/generate", lambda: repeated('{"text":"a","x":"', '\\"\\\\', '"}'), 200),
    "1m_tokens_of_text": ("/generate", lambda: {"text": prose(CONTEXT)}, 200),
    "1m_tokens_of_chat": (
        CHAT,
        lambda: {"messages": [user(prose(CONTEXT))], "max_tokens": 1, "return_token_ids": True},
        200,
    ),
    "65k_messages": (CHAT, lambda: {"messages": [user(str(n)) for n in range(65_000)], "max_tokens": 1}, 200),
    "tokenize_2m": ("/tokenize", lambda: {"prompt": prose(2_000_000)}, 200),
    "detokenize_2m": ("/detokenize", lambda: {"tokens": ids(2_000_000)}, 200),
    "16k_samples": ("/generate", lambda: FLOOD | {"sampling_params": {"n": 1024, "max_new_tokens": 4}}, 200),
    "16k_samples_with_logprobs": (
        "/generate",
        lambda: FLOOD | SCORED | {"sampling_params": {"n": 1024, "max_new_tokens": 2}},
        200,
    ),
    "16k_samples_streamed_with_logprobs": (
        "/generate",
        lambda: FLOOD | SCORED | {"sampling_params": {"n": 1024, "max_new_tokens": 2}, "stream": True},
        200,
    ),
    "1k_samples_of_16k_tokens": (
        "/v1/completions",
        lambda: {"prompt": ids(16_000), "n": 1024, "max_tokens": 1, "echo": True, "return_token_ids": True},
        200,
    ),
    "1m_prompt_logprobs": (
        "/generate",
        lambda: {"input_ids": ids(CONTEXT, 1), "stream": True} | SCORED | ONE_TOKEN,
        200,
    ),
    "1m_echoed_logprobs": (
        "/v1/completions",
        lambda: {"prompt": ids(CONTEXT, 2), "echo": True, "logprobs": 0, "stream": True},
        200,
    ),
    "8m_top_logprobs": (
        "/generate",
        lambda: {"input_ids": ids(4000), "top_logprobs_num": 2048} | SCORED | ONE_TOKEN,
        200,
    ),
    "routing_of_1m": ("/generate", lambda: {"input_ids": ids(CONTEXT, 3), "return_routed_experts": True}, 200),
    "cached_routing_of_1m": ("/generate", lambda: {"input_ids": ids(CONTEXT, 3), "return_routed_experts": True}, 200),
}


def send(server: Server, path: str, body: Json | bytes, status: int) -> None:
    data = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode()
    response = server.request("POST", path, data)
    assert response.status == status, f"{response.status}: {response.body[:300]!r}\n{server.log()[-3000:]}"


@contextlib.contextmanager
def queued(server: Server, bodies: list[Json], samples: int) -> Iterator[None]:
    """Within this, generation is paused and the scheduler has all the bodies' samples."""
    with ThreadPoolExecutor(len(bodies)) as threads:
        server.post("/pause_generation", {"mode": "in_place"})
        replies = [threads.submit(send, server, "/generate", body, 200) for body in bodies]
        while server.load()["num_waiting_reqs"] < samples:
            time.sleep(0.1)
        time.sleep(1)
        yield
        server.post("/continue_generation")
        for reply in replies:
            reply.result()


def abort_16k_samples(server: Server) -> None:
    with queued(server, [FLOOD | {"sampling_params": {"n": 1024}}], 2**14):
        server.post("/abort_request", {"rid": "flood"})


def shared_prefix_of_640k(server: Server) -> None:
    body = json.dumps({"input_ids": ids(640_000, 4), "sampling_params": {"n": 16, "max_new_tokens": 2}}).encode()
    server.post_together("/generate", [body] * 8)


def rollouts(server: Server, **fields: bool) -> None:
    sampling = {"max_new_tokens": ROLLOUT_TOKENS, "ignore_eos": True}
    bodies = [{"input_ids": ids(8, seed), "sampling_params": sampling} | fields for seed in range(ROLLOUTS)]
    with queued(server, bodies, ROLLOUTS):
        pass  # so every step has them all


@contextlib.contextmanager
def metered_server(tokenizer: Path) -> Iterator[tuple[Server, dict[str, StallMeter]]]:
    with tempfile.TemporaryDirectory() as folder:
        meters = {name: StallMeter(folder, name) for name in ("front", "scheduler")}
        flags = f"--host {HOST} --port 0 --load-format dummy --language-only --schedule-policy lpm --enable-metrics"
        command = [sys.executable, "-m", "benchmark.stall_meter", write_config(Path(folder)), *flags.split()]
        command += ["--enable-return-routed-experts", "--incremental-streaming-output", "--tokenizer-path", tokenizer]
        environment = {"_SGL_ENGRAM_SCHEDULER": "benchmark.instant_scheduler", FOLDER_VARIABLE: folder}
        with launch_command(command, environment) as server:
            yield server, meters


def main() -> None:
    command = parser(__doc__, "stalls", "cpu")
    command.add_argument("--tokenizer", type=Path, required=True, help="a folder with the published tokenizer.json")
    command.add_argument("--only", nargs="+", default=[""], help="the cases whose names contain one of these")
    options, worst = command.parse_args(), 0.0
    loads: dict[str, Callable[[Server], None]] = {
        name: lambda server, case=case: send(server, case[0], case[1](), case[2]) for name, case in CASES.items()
    } | {load.__name__: load for load in (abort_16k_samples, shared_prefix_of_640k)}
    with metered_server(options.tokenizer) as (server, meters):

        def measure(load: Callable[[Server], None]) -> dict[str, tuple[float, float]]:
            for meter in meters.values():
                meter.take()
            load(server)
            while (state := server.load())["num_running_reqs"] or state["num_waiting_reqs"]:
                time.sleep(0.1)
            time.sleep(0.3)  # what the request held is freed after its reply
            return {name: meter.take() for name, meter in meters.items()}

        for name, load in loads.items():
            if any(word in name for word in options.only):
                stalls = {process: round(longest) for process, (longest, _) in measure(load).items()}
                record(options.output, {f"stall_{name}_ms": stalls})
                worst = max(worst, *stalls.values())
        for run in range(3 * any(word in "rollouts" for word in options.only)):
            plain, full = (
                measure(rollouts),
                measure(lambda s: rollouts(s, return_logprob=True, return_routed_experts=True)),
            )
            figures = {name: [round(each[name][1] / ROLLOUT_TOKENS, 2) for each in (plain, full)] for name in meters}
            record(options.output, {f"rollouts_{run}_ms_a_step_without_and_with_logprobs_and_routing": figures})
    sys.exit(worst > LIMIT_MS)


if __name__ == "__main__":
    main()
