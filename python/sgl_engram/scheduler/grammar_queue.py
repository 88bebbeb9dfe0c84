"""Holding requests back while their grammars compile, so that no step waits for a compiler."""

from sgl_engram.distributed.completions import Completions
from sgl_engram.grammar.guide import Guide, Guides
from sgl_engram.protocol.messages import Cancel, Control, Generate, Pause, ToScheduler


class GrammarQueue:
    """The ranks of a group see the same messages, and let a request in only once all of them are ready for it."""

    def __init__(self, guides: Guides, completions: Completions) -> None:
        self._guides, self._completions = guides, completions
        self._held: dict[int, tuple[Generate, Guide]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._held)

    def sift(self, messages: list[ToScheduler]) -> list[tuple[ToScheduler, Guide | None]]:
        """What the scheduler is to handle now. A guided request comes with its guide."""
        passed: list[tuple[ToScheduler, Guide | None]] = []
        for message in messages:
            match message:
                case Generate(guidance=guidance) if guidance:
                    guide = self._guides(guidance, message.sampling.stop_token_ids)
                    self._held[message.id] = message, guide
                    if guide.compiled:
                        self._completions.watch(guide.compiled)
                    continue
                case Cancel():
                    for number in message.ids:
                        self._held.pop(number, None)
                case Control(command=Pause(mode="abort")):  # the scheduler has to end these too
                    passed += [self._held.pop(number) for number in list(self._held)]
            passed.append((message, None))
        ready = [number for number, (_, guide) in self._held.items() if self._is_ready(guide)]
        return passed + [self._held.pop(number) for number in ready]

    def _is_ready(self, guide: Guide) -> bool:
        return guide.compiled is None or self._completions.ended(guide.compiled)
