"""One line of the kernels' table: an op of ours, timed in turns with the third-party kernels for the same work."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ParamSpec

from torch import Tensor

from benchmark.timing import Call, Captured, medians_us

HEADER = f"{'op':44}{'rows':>6}{'ours':>10}{'floor':>10}{'peer':>10}{'ratio':>7}"
_MAX_DIFFERENCE = 0.2  # two ways of rounding to FP8 differ by 0.07, and unrelated results by 1.4

_P = ParamSpec("_P")
Agreement = Callable[[Any, Any], bool]  # of our result and the peer's


@dataclass(frozen=True)
class Peer:
    name: str
    prepare: Callable[[], Call]  # imports the library, and converts the inputs to its formats
    agrees: Agreement | None  # None if its formats or its random numbers make its result another


def adapter(name: str, agrees: Agreement | None) -> Callable[[Callable[_P, Call]], Callable[_P, Peer]]:
    """Put off a function that prepares a peer's call until `compare`, which can tell an absent library."""

    def decorate(prepare: Callable[_P, Call]) -> Callable[_P, Peer]:
        return lambda *args, **options: Peer(name, functools.partial(prepare, *args, **options), agrees)

    return decorate


def close(ours: Tensor, theirs: Tensor) -> bool:
    return bool((ours.float() - theirs.view(ours.shape).float()).norm() <= _MAX_DIFFERENCE * ours.float().norm())


@dataclass(frozen=True)
class Timing:
    name: str
    rows: int
    us: float
    floor_us: float
    peers_us: dict[str, float]
    untimed: dict[str, str]  # peer -> why

    def __str__(self) -> str:
        line = f"{self.name:44}{self.rows:6}{self.us:10.1f}{self.floor_us:10.1f}"
        ranked = sorted(self.peers_us.items(), key=lambda item: item[1])
        notes = [f"{name} {us:.1f}" for name, us in ranked[1:]]
        notes += [f"{name} {why}" for name, why in self.untimed.items()]
        if ranked:
            name, us = ranked[0]
            return f"{line}{us:10.1f}{us / self.us:7.2f}  {'; '.join([name, *notes])}"
        return f"{line:{len(HEADER)}}  {'; '.join(notes)}".rstrip()


@contextlib.contextmanager
def _excusing(peer: Peer, untimed: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        untimed[peer.name] = f"absent (no module {error.name})"
    except Exception as error:  # one library's trouble should not cost the rest of the table
        traceback.print_exc()
        untimed[peer.name] = f"failed ({type(error).__name__})"


def compare(
    name: str,
    rows: int,
    floor_us: float,
    ours: Call,
    *peers: Peer,
    calls: int = 20,
    refresh: Callable[[], object] = lambda: None,
) -> Timing:
    """`refresh` runs before each timed replay. A peer whose result should be ours, and is not, gets no time."""
    untimed: dict[str, str] = {}
    graphs: dict[Peer, Captured] = {}
    for peer in peers:  # first, so that they copy any state before our op changes it
        with _excusing(peer, untimed):
            graphs[peer] = Captured(peer.prepare(), calls)
    own = Captured(ours, calls)
    for peer, graph in list(graphs.items()):
        if peer.agrees and not peer.agrees(own.first_result, graph.first_result):
            untimed[peer.name] = "gives another result"
            del graphs[peer]
    us, *others = medians_us([own, *graphs.values()], refresh)
    return Timing(name, rows, us, floor_us, dict(zip((peer.name for peer in graphs), others, strict=True)), untimed)
