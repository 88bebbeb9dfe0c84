"""Writing a grammar in llguidance's dialect of Lark."""

import itertools
from collections.abc import Callable

from sgl_engram.grammar.limits import check_characters

PERMUTATION_BITS = 64  # of the value that a parametric rule carries


class Definitions:
    """Names rules and terminals. Equal ones share a name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.has_intersection = False
        self._names: dict[tuple[str, str], str] = {}
        self._numbers = itertools.count()
        self._characters = 0

    def rule(self, body: str) -> str:
        return self._name("r", body, lambda name: f"{name}: {body}")

    def terminal(self, body: str) -> str:
        self.has_intersection |= " & " in body
        return self._name("T", body, lambda name: f"{name}: {body}")

    def new_name(self, prefix: str = "r") -> str:
        """For a rule that may refer to itself. `add` its line later."""
        return f"{prefix}{next(self._numbers)}"

    def add(self, line: str) -> None:
        self.lines.append(line)
        self.charge(len(line))

    def charge(self, characters: int) -> None:
        """Before work that takes as long as compiling so many characters would."""
        self._characters += characters
        check_characters(self._characters)

    def permutation(
        self, required: list[str], optional: list[str], repeatable: list[str], separator: str, may_be_empty: bool
    ) -> str | None:
        """The rules in any order. Each has a bit that says whether it has come.

        Optional rules past the last bit may repeat, and required ones past it come together, in order.
        """
        if len(required) > PERMUTATION_BITS:
            last = PERMUTATION_BITS - 1
            required = [*required[:last], self.rule(f" {separator} ".join(required[last:]))]
        once = (required + optional)[:PERMUTATION_BITS]
        repeatable = (required + optional)[PERMUTATION_BITS:] + repeatable
        repeated = self.rule(" | ".join(repeatable)) if repeatable else ""
        more = repeated and self.rule(f"({separator} {repeated})*")  # a loop, since the parser limits right recursion

        def line(name: str) -> str:
            done = f'"" %if is_ones([0:{len(required)}])' if required else '""'
            steps = [
                f"{separator} {rule} {more} {name}::set_bit({bit}) %if bit_clear({bit})"
                for bit, rule in enumerate(once)
            ]
            return f"{name}::_: " + "\n | ".join([done, *steps])

        rest = self._name("p", line(""), line) if once else ""
        firsts = [(rule, 1 << bit) for bit, rule in enumerate(once)] + [(repeated, 0)] * bool(repeated)
        starts = [f"{rule} {more} {rest and f'{rest}::{bits:#x}'}" for rule, bits in firsts]
        starts += ['""'] * (may_be_empty and not required)
        return self.rule(" | ".join(starts)) if starts else None

    def _name(self, prefix: str, body: str, line: Callable[[str], str]) -> str:
        if (prefix, body) not in self._names:
            name = self._names[prefix, body] = self.new_name(prefix)
            self.add(line(name))
        return self._names[prefix, body]
