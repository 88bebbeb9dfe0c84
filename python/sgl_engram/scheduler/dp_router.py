"""Making the data-parallel groups' schedulers look like one: a group for each request, one reply to each command."""

import bisect
from collections import OrderedDict, defaultdict

import msgspec
from msgspec.structs import replace

from sgl_engram.protocol import messages
from sgl_engram.protocol.messages import Control, ControlReply, Generate, Load, Outputs, ToFront, ToScheduler

# A group is overloaded if it has more open requests than the least busy one by this factor, plus this many.
_OVERLOAD_FACTOR, _OVERLOAD_MARGIN = 1.25, 4
_MIN_BLOCK_TOKENS, _MAX_BLOCKS = 64, 1 << 18  # the second bounds a group's index to about 40 MB


class DataParallelRouter:
    """On rank 0. It guesses each group's prefix cache from the prompts that it has sent there."""

    def __init__(self, groups: int, page_size: int, cached_tokens: int) -> None:
        """`cached_tokens` is how many a group's cache can hold."""
        self._block = max(page_size, _MIN_BLOCK_TOKENS)
        self._capacity = min(cached_tokens // self._block, _MAX_BLOCKS)
        self._prefixes = [OrderedDict[int, None]() for _ in range(groups)]  # hashes, the least recently used first
        self._open = [0] * groups
        self._group_of: dict[int, int] = {}  # by open request
        self._weight_epoch = 0

    def route(self, message: ToScheduler) -> ToScheduler:
        match message:
            case Generate():
                prefixes = self._prefix_hashes(message)
                group = self._choose(prefixes) if message.dp_rank is None else message.dp_rank
                self._remember(self._prefixes[group], prefixes)
                self._group_of[message.id] = group
                self._open[group] += 1
                return replace(message, dp_rank=group)
            case messages.Cancel():
                self._close(message.ids)
            case Control(command=messages.FlushCache()):
                self._forget_prefixes()
            case Control(command=messages.SetWeightVersion(weight_epoch=epoch)) if epoch != self._weight_epoch:
                self._weight_epoch = epoch
                self._forget_prefixes()
        return message

    def merge(self, sent: list[ToFront]) -> list[ToFront]:
        """Every group answers a command in the same round."""
        outputs = [output for message in sent if isinstance(message, Outputs) for output in message.outputs]
        self._close([output.id for output in outputs if output.finish])
        answers = defaultdict(list)
        for message in sent:
            if isinstance(message, ControlReply):
                answers[message.id].append(message)
        return [*([Outputs(outputs)] if outputs else []), *map(_merged, answers.values())]

    def _choose(self, prefixes: list[int]) -> int:
        def rank(group: int) -> tuple[int, int]:
            matched = bisect.bisect(prefixes, False, key=lambda prefix: prefix not in self._prefixes[group])
            return -matched, self._open[group]

        limit = _OVERLOAD_FACTOR * min(self._open) + _OVERLOAD_MARGIN
        return min((group for group, count in enumerate(self._open) if count < limit), key=rank)

    def _prefix_hashes(self, request: Generate) -> list[int]:
        """One for each whole block, which covers all before it too."""
        size = 4 * self._block
        tokens = request.input_ids.data[: self._capacity * size]
        hashes, running = [], hash(request.cache_salt)
        for end in range(size, len(tokens) + 1, size):
            hashes.append(running := hash((running, tokens[end - size : end])))
        return hashes

    def _remember(self, known: OrderedDict[int, None], prefixes: list[int]) -> None:
        for prefix in reversed(prefixes):  # so that a prompt is forgotten from its end, as the cache evicts it
            known[prefix] = None
            known.move_to_end(prefix)
        while len(known) > self._capacity:
            known.popitem(last=False)

    def _forget_prefixes(self) -> None:
        for known in self._prefixes:
            known.clear()

    def _close(self, ids: list[int]) -> None:
        for number in filter(self._group_of.__contains__, ids):
            self._open[self._group_of.pop(number)] -= 1


def _merged(replies: list[ControlReply]) -> ControlReply:
    loads = [reply.load for reply in replies]
    totals = {name: sum(getattr(load, name) for load in loads) for name in Load.__struct_fields__}
    error = next((reply.error for reply in replies if reply.error), None)
    total = msgspec.convert(totals | {"paused": loads[0].paused}, Load)
    return replace(replies[0], load=total, error=error, group_loads=loads)
