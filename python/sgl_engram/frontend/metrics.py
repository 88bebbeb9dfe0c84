"""Prometheus metrics, under the names that SGLang's dashboards and routers read."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.frontend.sample import Sample
from sgl_engram.protocol.messages import Load, Ready

THROUGHPUT_SECONDS = 1.0  # the shortest span that a rate is taken over
_BUCKETS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2, 3, 5, 7)]

_COUNTERS = {
    "prompt_tokens": "Prompt tokens of the requests that have ended.",
    "generation_tokens": "Tokens generated.",
    "cached_tokens": "Prompt tokens that were found in the prefix cache.",
    "num_requests": "Requests that have ended, counting each sample.",
    "num_aborted_requests": "Those of them that were aborted or failed.",
}
_TOTALS = {  # counters that the scheduler keeps: the name, then the field of `Load` and the meaning
    "num_retractions": ("num_retractions", "Times that a request gave up its memory to resume later."),
    "engram_lookups": ("num_table_lookups", "Rows fetched from Engram and other n-gram tables."),
    "prefill_tokens": ("num_prefilled_tokens", "Tokens that prefills have run and that were not cached."),
    "host_cached_tokens": ("num_host_hit_tokens", "Cached prompt tokens that were loaded from the host cache."),
    "replayed_tokens": ("num_replayed_tokens", "Cached tokens that prefills have run again."),
    "prefill_layer_rows": ("num_layer_rows", "Rows that prefills have run, counting each layer."),
    "prefill_skipped_layer_rows": ("num_skipped_layer_rows", "Rows of uncached tokens that layers have skipped."),
    "expert_cache_hits": ("num_expert_hits", "Experts that a layer needed in a step, and found on the device."),
    "expert_cache_misses": ("num_expert_misses", "Experts that were copied to the device."),
    "expert_host_bytes": ("expert_host_bytes", "Experts moved between host memory and the device, either way."),
    "expert_disk_bytes": ("expert_disk_bytes", "Experts read from the checkpoint."),
    "num_transfer_finished_reqs": ("num_finished_handoffs", "Hand-offs that succeeded."),
    "num_transfer_failed_reqs": ("num_failed_handoffs", "Hand-offs that failed."),
    "transfer_bytes": ("handoff_bytes", "State that hand-offs have moved."),
    "transfer_seconds": ("handoff_seconds", "Time that the successful hand-offs took once both halves had met."),
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From checking a request to its first token.",
    "inter_token_latency_seconds": "Between two tokens of a reply. Tokens that come together share the wait.",
    "e2e_request_latency_seconds": "From checking a request to its end.",
    "queue_time_seconds": "In the scheduler's queue, until the first admission.",
}
_GAUGES = {
    "num_running_reqs": "Requests that hold memory.",
    "num_queue_reqs": "Requests that wait for memory, or for their other half.",
    "num_used_tokens": "Tokens of the KV pool that running requests hold.",
    "token_usage": "Their share of the pool.",
    "num_cached_tokens": "Tokens of the KV pool that only the prefix cache holds.",
    "hicache_host_used_tokens": "Tokens in the host cache.",
    "hicache_host_total_tokens": "Tokens that it has room for.",
    "num_stored_windows": "Attention windows kept to spare prefix hits a replay.",
    "cache_hit_rate": "The share of all prompt tokens so far that were cached.",
    "expert_cache_hit_rate": "The share of all experts needed so far that were on the device.",
    "gen_throughput": "Tokens generated a second, since the scrape before.",
    "spec_accept_length": "Tokens that a verify step has given on average.",
    "num_prefill_bootstrap_queue_reqs": "Open hand-offs on a prefill server.",
    "num_decode_transfer_queue_reqs": "Open hand-offs on a decode server.",
}


class Metrics:
    def __init__(self, args: ServerArgs, ready: Ready) -> None:
        self._mode, self._capacity = args.disaggregation_mode, ready.max_total_tokens * args.attn_dp_size
        self._registry = registry = CollectorRegistry()
        labels = {"model_name": args.model_name, "engine_type": "unified" if self._mode == "null" else self._mode}
        self._counters = {
            name: Counter(f"sglang:{name}", text, labels, registry=registry).labels(**labels)
            for name, text in (_COUNTERS | {name: text for name, (_, text) in _TOTALS.items()}).items()
        }
        self._histograms = {
            name: Histogram(f"sglang:{name}", text, labels, registry=registry, buckets=_BUCKETS).labels(**labels)
            for name, text in _HISTOGRAMS.items()
        }
        self._gauges = {
            name: Gauge(f"sglang:{name}", text, labels, registry=registry).labels(**labels)
            for name, text in _GAUGES.items()
        }
        self._prompt_tokens = self._cached_tokens = 0
        self._counted = dict.fromkeys(_TOTALS, 0.0)
        self._recent_tokens, self._recent_since = 0, time.monotonic()

    def count_tokens(self, sample: Sample, before: int) -> None:
        """`sample` had `before` tokens, and has just gained more."""
        now, count = time.monotonic(), sample.completion_tokens - before
        waited, sample.token_time = now - sample.token_time, now
        if not before:
            self._histograms["time_to_first_token_seconds"].observe(waited)
        else:
            for _ in range(count):
                self._histograms["inter_token_latency_seconds"].observe(waited / count)
        self._counters["generation_tokens"].inc(count)
        self._recent_tokens += count

    def count_ending(self, sample: Sample) -> None:
        self._counters["num_requests"].inc()
        self._counters["num_aborted_requests"].inc(not sample.ending or sample.ending.reason in ("abort", "error"))
        self._counters["prompt_tokens"].inc(len(sample.prepared.input_ids))
        self._counters["cached_tokens"].inc(sample.cached_tokens)
        self._prompt_tokens += len(sample.prepared.input_ids)
        self._cached_tokens += sample.cached_tokens
        self._histograms["e2e_request_latency_seconds"].observe(time.monotonic() - sample.began)
        if sample.queue_seconds:
            self._histograms["queue_time_seconds"].observe(sample.queue_seconds)

    def render(self, load: Load) -> bytes:
        figures = {
            "num_running_reqs": load.num_running_reqs,
            "num_queue_reqs": load.num_waiting_reqs,
            "num_used_tokens": load.num_used_tokens,
            "token_usage": load.num_used_tokens / self._capacity,
            "num_cached_tokens": load.num_cached_tokens,
            "hicache_host_used_tokens": load.num_host_tokens,
            "hicache_host_total_tokens": load.host_capacity_tokens,
            "num_stored_windows": load.num_stored_windows,
            "cache_hit_rate": self._cached_tokens / max(self._prompt_tokens, 1),
            "expert_cache_hit_rate": 1 - load.num_expert_misses / max(load.num_expert_hits + load.num_expert_misses, 1),
            "spec_accept_length": load.num_verified_tokens / max(load.num_verifies, 1),
            "num_prefill_bootstrap_queue_reqs": load.num_handoffs * (self._mode == "prefill"),
            "num_decode_transfer_queue_reqs": load.num_handoffs * (self._mode == "decode"),
        }
        if (seconds := time.monotonic() - self._recent_since) >= THROUGHPUT_SECONDS:
            figures["gen_throughput"] = self._recent_tokens / seconds
            self._recent_tokens, self._recent_since = 0, self._recent_since + seconds
        for name, value in figures.items():
            self._gauges[name].set(value)
        for name, (field, _) in _TOTALS.items():
            if (total := getattr(load, field)) > self._counted[name]:
                self._counters[name].inc(total - self._counted[name])
                self._counted[name] = total
        return generate_latest(self._registry)
