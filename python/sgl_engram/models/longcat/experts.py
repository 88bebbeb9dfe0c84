"""Routed experts beside zero experts, which give back their input and cost nothing."""

from collections.abc import Callable

from torch import Tensor

from sgl_engram.configs.longcat import LongcatConfig
from sgl_engram.layers.experts import Dispatch
from sgl_engram.layers.step import Step
from sgl_engram.layers.weights import Weights
from sgl_kernel_ext.reference.moe import Padding


class ShortcutExperts:
    def __init__(self, config: LongcatConfig, weights: Weights) -> None:
        self._ops, self._config, self._parallel, layout = weights.ops, config, weights.parallel, weights.parallel.layout
        count, hidden, inner = config.n_routed_experts, config.hidden_size, config.expert_ffn_hidden_size
        choices = count + config.zero_expert_num
        self._gate = weights.float32("router.classifier.weight", "matrix", choices, hidden)
        self._bias = weights.float32("router.e_score_correction_bias", "offset", choices)
        self._own = layout.experts.of(count)
        self._first_zero = choices if layout.rank else count  # the ranks' results are added up, so one has them all
        routed, width = weights / "experts", layout.expert_width
        self._up = routed.plain_experts(["gate_proj", "up_proj"], self._own, inner, hidden, rows=width)
        self._down = routed.plain_experts(["down_proj"], self._own, hidden, inner, columns=width)

    def start(self, x: Tensor, step: Step) -> tuple[Callable[[], Tensor], Tensor]:
        """[rows, hidden] -> a function that must be called and gives the same, and the choices, [rows, top_k]."""
        config, dispatch = self._config, Dispatch(x, self._parallel, step.common_rows)
        padding = Padding(step.rows.slots, step.pools.padding_slot)
        chosen, shares = self._ops.softmax_route(
            x, self._gate, self._bias, config.moe_topk, config.routed_scaling_factor, padding
        )
        rows = dispatch.routed(chosen, shares)
        # In a prompt's step, the plan counts on the experts reusing attention's memory, which a side stream cannot.
        partial = step.decode_streams.fork(lambda: self._run_own(*rows))
        return lambda: dispatch.combine(partial()), chosen

    def _run_own(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        ops, own = self._ops, self._own
        routes = ops.sort_routes(chosen - own.start if own.start else chosen, len(own))
        routed = ops.plain_experts(x, routes, shares, self._up, self._down)
        return ops.sum_experts(routed, chosen, own, ops.zero_experts(x, chosen, shares, self._first_zero))
