"""A shadow run: every op of a real forward is also computed by its reference, on the same inputs, and compared."""

import dataclasses
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sgl_kernel_ext.formats import Q4C, Q4I, Q8, RecordFormat
from sgl_kernel_ext.ops import CHAIN_NAMES, OP_NAMES, Ops
from sgl_kernel_ext.reference.expert_cache import NOWHERE, Arrivals
from sgl_kernel_ext.reference.indexer import seen_columns
from sgl_kernel_ext.reference.moe import NO_EXPERT, among, routing_scores
from sgl_kernel_ext.reference.plain_moe import SortedRoutes, routes_by_expert, softmax_scores
from sgl_kernel_ext.reference.sampling import gumbel_noise
from sgl_kernel_ext.rows import Paged
from sgl_kernel_ext.weights import Fp4Experts

_ERROR_RATIO, _LEAST_ERROR = 1.25, 1e-5
# Rounding an input to FP8 costs a few percent, which could hide a small bug or a skipped rounding. So a kernel must
# also stay near the reference: within half of that cost, or two steps of bfloat16.
_DRIFT_RATIO, _LEAST_DRIFT = 0.5, 2.0**-7
# A result that is always a little too small hides in those, so its projection on the exact one is bounded too.
_MAX_BIAS, _BIAS_DEVIATIONS = 2.0**-9, 4
_NEAR_TIE = 1e-4

_IN_PLACE = {"engram_advance", "store_recent", "mask_tokens", "admit_experts", "copy_experts"}
_IDENTICAL = {"pick_entries", "pick_blocks", "engram_hash", "engram_gather", "ngram_hash", *_IN_PLACE}
_STORES = {"store_compressed": Q4C, "store_index_keys": Q4I}


@dataclass
class Comparison:
    """Squared distances, summed over the calls of one op at one shape."""

    size: float = 0  # of the float32 result
    error: float = 0  # of the kernel from it
    rounding: float = 0  # of the reference from it
    drift: float = 0  # of the kernel from the reference
    lean: float = 0  # that drift times the float32 result
    lean_squares: float = 0  # which says how much of `lean` chance can explain
    mismatches: int = 0  # among results that must be equal

    def add(self, kernel: Tensor, reference: Tensor, exact: Tensor) -> None:
        def squared(a: Tensor, b: Tensor | int) -> float:
            return float((a.float() - b).square().sum(dtype=torch.float64))

        self.size += squared(exact, 0)
        self.error += squared(kernel, exact)
        self.rounding += squared(reference, exact)
        self.drift += squared(kernel, reference)
        lean = (kernel.float() - reference).double() * exact
        self.lean += float(lean.sum())
        self.lean_squares += float(lean.square().sum())

    @property
    def bias(self) -> float:
        """By how much of their size the kernel's results are larger than the reference's."""
        return self.lean / (self.size or 1)

    @property
    def relative(self) -> tuple[float, float, float]:
        error, rounding, drift = ((x / (self.size or 1)) ** 0.5 for x in (self.error, self.rounding, self.drift))
        return error, rounding, drift

    @property
    def passes(self) -> bool:
        error, rounding, drift = self.relative
        accurate = error <= max(_ERROR_RATIO * rounding, _LEAST_ERROR)
        unbiased = abs(self.lean) <= _MAX_BIAS * self.size + _BIAS_DEVIATIONS * self.lean_squares**0.5
        return accurate and unbiased and drift <= max(_DRIFT_RATIO * rounding, _LEAST_DRIFT) and not self.mismatches

    def __str__(self) -> str:
        distances = "error {:.2e}, rounding {:.2e}, drift {:.2e}".format(*self.relative)
        return f"{distances}, bias {self.bias:+.2e}, {self.mismatches} mismatches"


class Shadow:
    """Call it on some ops to get ops that give the same results and fill `comparisons`. They cannot be captured."""

    def __init__(self) -> None:
        self.comparisons: defaultdict[tuple[str, str], Comparison] = defaultdict(Comparison)  # by op and shape
        self._as_stored: dict[int, Any] = {}  # references read weights as loaded, never through a kernel's layout

    def __call__(self, ops: Ops) -> Ops:
        def watched(name: str) -> Callable[..., Any]:
            if name.startswith("prepare_"):
                return functools.partial(self._prepare, getattr(ops, name))
            return functools.partial(self._run, name, getattr(ops, name))

        links = {name: watched(name) for name in OP_NAMES if name in vars(ops)}
        fused = [name for name in CHAIN_NAMES if name in vars(ops)]
        chains = {name: functools.partial(self._run_chain, name, ops, Ops(links)) for name in fused}
        return Ops(links | chains, ops.providers)

    def failures(self) -> list[str]:
        return [
            f"{op} {shape}: {comparison}"
            for (op, shape), comparison in self.comparisons.items()
            if not comparison.passes
        ]

    def _prepare(self, prepare: Callable[[Any], Any], weight: Any) -> Any:
        stored = _map_tensors(weight, torch.clone)
        prepared = prepare(weight)
        self._as_stored[id(prepared)] = stored
        weakref.finalize(prepared, self._as_stored.pop, id(prepared), None)  # another may get its id
        return prepared

    def _run_chain(self, name: str, ops: Ops, links: Ops, *args: Any) -> Any:
        expected, result = getattr(links, name)(*args), getattr(ops, name)(*args)
        for found, due in zip(_tensors(result), _tensors(expected), strict=True):
            self.comparisons[name, str(list(found.shape))].mismatches += not torch.equal(_bits(found), _bits(due))
        return result

    def _run(self, name: str, kernel: Callable[..., Any], *args: Any, **options: Any) -> Any:
        kernel, reference = (functools.partial(op, **options) for op in (kernel, getattr(Ops, name)))
        given = [self._as_stored.get(id(arg), arg) for arg in args]
        first = _tensors(args)[0]
        comparison = self.comparisons[name, str(list(first.shape))]
        if name in _IDENTICAL:
            clone = functools.cache(torch.clone)  # a tensor that is given twice stays one
            copies = [_map_tensors(arg, clone) if name in _IN_PLACE else arg for arg in given]
            expected, result = reference(*copies), kernel(*args)
            pairs = zip(_tensors([result, args]), _tensors([expected, copies]), strict=True)
            comparison.mismatches += sum(not torch.equal(_bits(a), _bits(b)) for a, b in pairs if a is not b)
            return result
        if name in _STORES:
            return _compare_store(comparison, options.get("form", _STORES[name]), kernel, reference, args)
        if name == "store_experts":
            return _compare_stored_experts(comparison, kernel, *args)
        if name == "rotate_and_store":
            return _compare_rotation(comparison, kernel, args)
        if isinstance(args[-1], Arrivals):
            return _compare_arriving_experts(comparison, kernel, args)
        expected, exact = reference(*given), reference(*(_map_tensors(arg, _widen) for arg in given))
        result = kernel(*args)
        if name == "window_records":
            unpack = options.get("form", Q8).unpack
            comparison.add(unpack(result), unpack(expected), exact)
        elif name in _COMPARERS:
            _COMPARERS[name](comparison, args, result, expected, exact)
        else:
            for outputs in zip(*map(_tensors, (result, expected, exact)), strict=True):
                self.comparisons[name, f"{list(first.shape)} -> {list(outputs[0].shape)}"].add(*outputs)
        return result


def _compare_store(
    comparison: Comparison,
    form: RecordFormat,
    kernel: Callable[..., None],
    reference: Callable[..., None],
    args: tuple[Any, ...],
) -> None:
    *inputs, paged = args
    expected = Paged(paged.pool.clone(), paged.page_table, paged.ratio)
    unwritten = inputs[0].new_full((*paged.pool.shape[:2], inputs[0].shape[1]), torch.nan, dtype=torch.float32)
    reference(*inputs, expected)
    reference(*(_map_tensors(arg, _widen) for arg in inputs), Paged(unwritten, paged.page_table, paged.ratio))
    kernel(*args)
    written = ~unwritten[..., 0].isnan()
    comparison.add(form.unpack(paged.pool[written]), form.unpack(expected.pool[written]), unwritten[written])
    comparison.mismatches += not torch.equal(paged.pool[~written], expected.pool[~written])


def _compare_stored_experts(
    comparison: Comparison, kernel: Callable[..., None], stored: Fp4Experts, pool: Fp4Experts, slots: Tensor
) -> None:
    kernel(stored, pool, slots)
    for expert, slot in enumerate(slots[slots >= 0].tolist()):
        comparison.add(pool.values(slot), *[stored.values(expert)] * 2)


def _compare_arriving_experts(comparison: Comparison, kernel: Callable[..., Tensor], args: tuple[Any, ...]) -> Tensor:
    """The kernel goes first, since the reference would fill the slots for it."""
    x, chosen, weights, up, down, *rest, arrivals = args
    result, (slots, _, records) = kernel(*args), arrivals.copies[:, arrivals.copies[0] != NOWHERE]
    for held, recorded in zip(_tensors([up, down]), arrivals.records, strict=True):
        comparison.mismatches += not torch.equal(_bits(held[slots]), _bits(recorded[records]))
    expected = (Ops.experts(inputs, chosen, weights, up, down, *rest) for inputs in (x, _widen(x)))
    _compare_experts(comparison, args, result, *expected)
    return result


def _compare_rotation(comparison: Comparison, kernel: Callable[..., Tensor], args: tuple[Any, ...]) -> Tensor:
    *inputs, paged = args
    rounded = dataclasses.replace(paged, pool=paged.pool.clone())
    exact = dataclasses.replace(paged, pool=torch.full_like(paged.pool, torch.nan, dtype=torch.float32))
    widened = (_map_tensors(arg, _widen) for arg in inputs)
    queries = Ops.rotate_and_store(*inputs, rounded), Ops.rotate_and_store(*widened, exact)  # type: ignore[call-arg]
    result = kernel(*args)
    comparison.add(result, *queries)
    written = ~exact.pool[..., 0].isnan()
    comparison.add(paged.pool[written], rounded.pool[written], exact.pool[written])
    comparison.mismatches += not torch.equal(_bits(paged.pool[~written]), _bits(rounded.pool[~written]))
    return result


def _compare_scores(comparison: Comparison, args: Any, result: Tensor, expected: Tensor, exact: Tensor) -> None:
    _, _, rows, keys, columns, candidates = args
    seen = seen_columns(columns, keys.visible(rows), candidates)
    comparison.add(result[seen], expected[seen], exact[seen])


def _compare_routes(comparison: Comparison, args: Any, result: Any, expected: Any, exact: Any) -> None:
    *inputs, padding = args
    _compare_choices(comparison, routing_scores(*inputs)[1], padding.mask, result, expected, exact)


def _compare_hash_routes(comparison: Comparison, _args: Any, result: Any, expected: Any, exact: Any) -> None:
    comparison.mismatches += not torch.equal(result[0], expected[0])
    comparison.add(result[1], expected[1], exact[1])


def _compare_softmax_routes(comparison: Comparison, args: Any, result: Any, expected: Any, exact: Any) -> None:
    x, gate, bias, *_, padding = args
    _compare_choices(comparison, softmax_scores(x, gate) + bias, padding.mask, result, expected, exact)


def _compare_sorting(
    comparison: Comparison, args: Any, result: SortedRoutes, expected: SortedRoutes, _exact: Any
) -> None:
    found, due = (
        {expert: sorted(own.tolist()) for expert, own in routes_by_expert(routes, args[0].numel()).items()}
        for routes in (result, expected)
    )
    comparison.mismatches += found != due


def _compare_experts(comparison: Comparison, args: Any, *outputs: Tensor) -> None:
    _, chosen, _, up, _, _, first, _, *places = args
    present = among(chosen, range(first, first + len(places[0] if places else up.codes)))
    comparison.add(*(output[present] for output in outputs))


def _compare_plain_experts(comparison: Comparison, args: Any, *outputs: Tensor) -> None:
    _, routes, weights, *_ = args
    for present in routes_by_expert(routes, weights.numel()).values():
        comparison.add(*(output.flatten(0, 1)[present] for output in outputs))


def _compare_choices(comparison: Comparison, biased: Tensor, is_padding: Tensor, *outputs: Any) -> None:
    comparison.mismatches += int((outputs[0][0][is_padding] != NO_EXPERT).sum())
    result, expected, exact = ([part[~is_padding] for part in routes] for routes in outputs)
    worst, worst_expected = (biased[~is_padding].gather(1, chosen.long()).amin(1) for chosen, _ in (result, expected))
    comparison.mismatches += int((worst < worst_expected - _NEAR_TIE).sum() + (result[0].diff() <= 0).sum())
    agreed = (result[0] == expected[0]).all(1)
    comparison.add(result[1][agreed], expected[1][agreed], exact[1][agreed])


def _compare_draws(comparison: Comparison, args: Any, result: Tensor, expected: Tensor, _exact: Tensor) -> None:
    logits, draws = args
    noisy = logits + draws.temperatures[:, None] * gumbel_noise(draws.seeds, draws.positions, logits.shape[1])
    drawn, due = (noisy.gather(1, tokens.long()[:, None]) for tokens in (result, expected))
    comparison.mismatches += int(((drawn - due).abs() > _NEAR_TIE).sum())


def _compare_logprobs(comparison: Comparison, _args: Any, *outputs: tuple[Tensor, Tensor, Tensor]) -> None:
    comparison.add(*(torch.cat([named, top], 1).nan_to_num(neginf=0) for named, top, _ in outputs))
    comparison.mismatches += not torch.equal(outputs[0][2], outputs[1][2])


_COMPARERS: dict[str, Callable[..., None]] = {
    "index_scores": _compare_scores,
    "route": _compare_routes,
    "hash_route": _compare_hash_routes,
    "softmax_route": _compare_softmax_routes,
    "sort_routes": _compare_sorting,
    "experts": _compare_experts,
    "plain_experts": _compare_plain_experts,
    "sample": _compare_draws,
    "logprobs": _compare_logprobs,
}


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def _bits(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(torch.uint8)


def _map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        members = {field.name: _map_tensors(getattr(value, field.name), change) for field in dataclasses.fields(value)}
        return dataclasses.replace(value, **members)
    if isinstance(value, list):
        return [_map_tensors(member, change) for member in value]
    return change(value) if isinstance(value, Tensor) else value


def _tensors(value: Any) -> list[Tensor]:
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        return [tensor for member in value for tensor in _tensors(member)]
    return [value] if isinstance(value, Tensor) else []
