"""A fuzzer's bytes as a series of choices, so that a small mutation makes a small change."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


class Fault(Exception):
    """The oracle disagrees. The first argument is the kind of fault, and the rest its details."""


class Choices:
    """Once the bytes run out it takes the first of everything, so put the simplest first."""

    def __init__(self, data: bytes) -> None:
        self._bytes = iter(data)
        self.subject: object = None  # what was built, for the report

    def below(self, limit: int) -> int:
        number = next(self._bytes, 0)
        return (number if limit <= 256 else number * 256 + next(self._bytes, 0)) % limit

    def pick(self, options: Sequence[T]) -> T:
        return options[self.below(len(options))]

    def several(self, make: Callable[[], T], most: int, least: int = 1) -> list[T]:
        return [make() for _ in range(least + self.below(most - least + 1))]

    def expand(self, rules: dict[str, list[str]], name: str, depth: int) -> str:
        """A text of a grammar in which `«name»` stands for a rule. First choices must end."""
        options = rules[name]
        leaves = [each for each in options if "«" not in each] or options[:1]
        first, *rest = self.pick(options if depth > 0 else leaves).split("«")
        for piece in rest:
            inner, _, after = piece.partition("»")
            first += self.expand(rules, inner, depth - 1) + after
        return first
