"""Which servers give a request the same bits whatever else they do."""

from collections.abc import Collection

from sgl_engram.configs.model_config import ModelConfig


def why_bits_vary(config: ModelConfig, device: str, providers: Collection[str]) -> str | None:
    """None if they do not. `providers` are those of the chosen kernels."""
    if not config.family.batch_invariant:
        return f"the kernels of {config.architectures[0]} round differently in different batches"
    if device == "cpu":
        return "a CPU runs torch's ops, which round differently in different batches"
    if set(providers) == {"reference"}:
        return "--dtype float32, --kernels reference or a missing Triton leaves torch's ops to run"
    if libraries := set(providers) - {"hopper", "portable", "reference"}:
        return f"the kernels of {', '.join(sorted(libraries))} round differently in different batches"
    return None
