"""Asking a server what the model says, and holding its replies against goldens."""

import base64
import collections
import dataclasses
import uuid

import numpy as np
import torch

from testkit.fixtures import EXACT_TOLERANCE, TINY_CHECKPOINT, tolerances
from testkit.server import launch_server

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPT_LOGPROBS = {"logprob_start_len": 0}
ROUTING = {"return_routed_experts": True}


def small_server(dtype="float32", tokens=4096, slots=16):
    """The flags of a server on the GPU if there is one. Its pools are small, so that many can share that GPU."""
    return "--device", DEVICE, "--dtype", dtype, "--max-total-tokens", tokens, "--max-running-requests", slots


def serve(*flags, model=TINY_CHECKPOINT, env=None, **sizes):
    return launch_server(*small_server(**sizes), *flags, model=model, env=env)


def fresh_salt():
    """Fields that keep a request, or a group of them, from hitting what others have cached."""
    return {"cache_salt": uuid.uuid4().hex}


def greedy(input_ids, new_tokens, **fields):
    """A `/generate` body. It asks for output logprobs only, so the server may skip rows and use its cache."""
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    return {"input_ids": input_ids, "sampling_params": sampling, "return_logprob": True, **fields}


def request_for(golden, **fields):
    return greedy(golden.input_ids, len(golden.greedy_ids), **fields)


def shortened(golden, new_tokens):
    """The same prompt with a shorter reply."""
    return continued(golden, 0, new_tokens)


def continued(golden, taken, new_tokens):
    """The golden of a prompt that ends with the first `taken` tokens of the reply."""
    reply = slice(taken, taken + new_tokens)
    return dataclasses.replace(
        golden,
        input_ids=golden.input_ids + golden.greedy_ids[:taken],
        next_logprobs=golden.next_logprobs + golden.greedy_logprobs[:taken],
        greedy_ids=golden.greedy_ids[reply],
        greedy_logprobs=golden.greedy_logprobs[reply],
        greedy_margins=golden.greedy_margins[reply],
        routed_experts=golden.routed_experts[: len(golden.input_ids) + reply.stop - 1],
    )


def output_logprobs(reply):
    entries = reply["meta_info"]["output_token_logprobs"]
    assert [entry[1] for entry in entries] == reply["output_ids"]
    return np.array([entry[0] for entry in entries])


def prompt_logprobs(reply, input_ids):
    """The scores of all but the first of `input_ids`, which is the prompt from `logprob_start_len` on."""
    entries = reply["meta_info"]["input_token_logprobs"]
    assert [entry[1] for entry in entries] == input_ids
    assert entries[0][0] is None
    return np.array([entry[0] for entry in entries[1:]], dtype=float)


def routed_experts(reply, golden):
    """[rows, layers, experts per token], ascending like the golden's."""
    flat = np.frombuffer(base64.b64decode(reply["meta_info"]["routed_experts"]), dtype="<i4")
    return np.sort(flat.reshape(-1, *np.shape(golden.routed_experts[0])), axis=-1)


def assert_close(actual, expected, what=""):
    """Within the exact tier's tolerance, and of one shape."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert np.isfinite(actual).all(), f"{what}: {actual}"
    np.testing.assert_allclose(actual, expected, rtol=0, atol=EXACT_TOLERANCE, err_msg=what, strict=True)


def assert_exact(reply, request, golden):
    """The reply has everything that `request` asked for, and all of it meets the exact tier."""
    if (start := request.get("logprob_start_len")) is not None:
        scores = prompt_logprobs(reply, golden.input_ids[start:])
        assert_close(scores, golden.next_logprobs[start:], f"prompt logprobs of {golden.name}")
    assert reply["output_ids"] == golden.greedy_ids, f"{golden.name}: {reply['output_ids']} != {golden.greedy_ids}"
    assert_close(output_logprobs(reply), golden.greedy_logprobs, f"output logprobs of {golden.name}")
    if request.get("return_routed_experts"):
        expected = golden.routed_experts[request.get("routed_experts_start_len", 0) :]
        np.testing.assert_array_equal(routed_experts(reply, golden), expected, f"routing of {golden.name}")


def check_alone(server, golden, **fields):
    """Send the golden's prompt, assert the exact tier, and return the reply's `meta_info`."""
    request = request_for(golden, **fields)
    reply = server.post("/generate", request)
    assert_exact(reply, request, golden)
    return reply["meta_info"]


def check_together(server, goldens, **fields):
    """Like `check_alone`, with all the prompts in flight at once."""
    requests = [request_for(golden, **fields) for golden in goldens]
    replies = server.post_together("/generate", requests)
    for reply, request, golden in zip(replies, requests, goldens, strict=True):
        assert_exact(reply, request, golden)
    return [reply["meta_info"] for reply in replies]


def generate_with_retraction(server, request, flush):
    """The last event of a stream that is retracted as soon as it has begun.

    With `flush` it has to start again from nothing; without, it finds its own pages in the cache.
    """
    events = server.stream("/generate", request)
    next(events)
    server.post("/pause_generation", {"mode": "retract"})
    try:
        if flush:
            server.post("/flush_cache")
    finally:
        server.post("/continue_generation", {})
    *_, reply = events
    assert reply["meta_info"]["num_retractions"] == 1
    return reply


def check_until_fork(reply, golden):
    """Assert that a reply leaves its golden path only at a narrow margin. Returns its logprobs' errors until then."""
    same = [ours == theirs for ours, theirs in zip(reply["output_ids"], golden.greedy_ids, strict=True)]
    fork = [*same, False].index(False)
    if fork < len(same):
        margin = golden.greedy_margins[fork]
        assert margin <= tolerances("released")["greedy_fork_margin"], f"{golden.name} forks at a lead of {margin}"
    return np.abs(output_logprobs(reply)[:fork] - golden.greedy_logprobs[:fork])


def assert_prompt_scores(case, goldens, replies):
    """In the released tier, each group of prompts has a limit on the mean error of its logprobs."""
    errors = collections.defaultdict(list)
    for golden, reply in zip(goldens, replies, strict=True):
        errors[golden.group].extend(prompt_logprobs(reply, golden.input_ids) - golden.next_logprobs)
    for group, values in errors.items():
        case.assertLessEqual(np.abs(values).mean(), tolerances("released")[group], group)


def assert_greedy_paths(case, goldens, replies):
    """In the released tier, replies keep to their golden paths, and score alike on them."""
    errors = [check_until_fork(reply, golden) for golden, reply in zip(goldens, replies, strict=True)]
    case.assertLessEqual(np.concatenate(errors).mean(), tolerances("released")["long"])
