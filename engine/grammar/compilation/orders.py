"""Rules for a list of members in any order, with each at most once and the required ones present.

A group needs a rule for each subset of its parts, so a long list is split into nested groups. The
parts of a group come in any order, but a group that has been left cannot be entered again. Several
groupings stand side by side, so that an order which one of them bars is likely allowed by another.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

# A member's place in the list, or a group.
Part = int | tuple["Part", ...]

_WIDEST, _INNER_WIDTH = 7, 3  # of the groups of a list that is split
_CLASSES = 5  # a prime


@dataclass(frozen=True)
class Orders:
    """The most orders that fit in `budget`, which counts the choices of all rules."""

    count: int
    required: frozenset[int]
    budget: int
    least: int = 0
    most: int | None = None

    @cached_property
    def groupings(self) -> list[Part]:
        """Each allows the list's own order or stands beside one that does. Empty if none fits."""
        return next((x for x in self._candidates() if _cost(x) <= self.budget), [])

    @property
    def counts_members(self) -> bool:
        return self.least > 1 or self.most is not None

    def rules(self, name: str, members: Sequence[str], separator: str) -> str:
        """EBNF in which `name` is one member or more. The arguments are sequences of atoms.

        A part's name with an `s` is that part after a separator.
        """
        groups = _groups(self.groupings)
        names: dict[Part, str] = {x: f"{name}_g{number}" for number, x in enumerate(groups)}
        names |= {self.groupings[0]: name} if len(self.groupings) == 1 else {}
        names |= {place: f"{name}_m{place}" for place in range(self.count)}
        rules = {names[place]: [member] for place, member in enumerate(members)}
        rules[name] = [names[x] for x in self.groupings]
        rules[f"{name}_sep"] = [separator]
        rules |= {f"{names[x]}s": [f"{name}_sep {names[x]}"] for group in groups for x in group}
        for group in groups:
            rules |= self._subsets(names[group], group, [names[part] for part in group])
        return "".join(f"{own} ::= {' | '.join(choices)}\n" for own, choices in rules.items())

    def _candidates(self) -> Iterator[list[Part]]:
        places = range(self.count)
        yield [tuple(places)]
        if self.counts_members:  # Only a single group knows how many there have been.
            return
        optional = [place for place in places if place not in self.required]
        for width in (_WIDEST, _CLASSES + 1):
            crossed = (self._crossed(optional, slope, width) for slope in range(_CLASSES))
            yield list(dict.fromkeys([_grouped(places, width), *crossed]))
        for width in range(_WIDEST, 1, -1):
            yield [_grouped(places, width)]

    def _crossed(self, optional: list[int], slope: int, width: int) -> Part:
        """Optional members by their digits in base five, read as a polynomial in `slope`.

        Two of 25 share a class at one slope at most, and two of 125 at two. So at some slope, any
        four or three of them are apart wherever they are not neighbours in the reply.
        """
        classes: dict[int, list[int]] = {}
        for number, place in enumerate(optional):
            value = sum(number // _CLASSES**power * slope**power for power in range(3))
            classes.setdefault(value % _CLASSES, []).append(place)
        required: list[Part] = [*sorted(self.required)]
        if len(required) + len(classes) > width:
            required = [_grouped(sorted(self.required), width)]
        parts = (*required, *(_grouped(each, _INNER_WIDTH) for each in classes.values()))
        return parts if len(parts) > 1 else parts[0]

    def _subsets(
        self, name: str, group: tuple[Part, ...], parts: list[str]
    ) -> dict[str, list[str]]:
        """`name_N` is what may follow once the parts in the bits of N have been written."""
        needed = sum(1 << bit for bit, part in enumerate(group) if self._is_needed(part))
        most = len(group) if self.most is None else self.most
        rules: dict[str, list[str]] = {}

        def after(used: int) -> list[str]:
            # Each mask's first use takes time by the grammar's rules, so small ones are inlined.
            if len(group) <= _INNER_WIDTH or used.bit_count() >= len(group) - 1:
                return choices(used)
            if (own := f"{name}_{used}") not in rules:
                rules[own] = [choice or '""' for choice in choices(used)]
            return [own]

        def choices(used: int) -> list[str]:
            may_end = used & needed == needed and used.bit_count() >= max(self.least, 1)
            return [""] * may_end + [
                f"{part}{'s' if used else ''} {rest}"
                for bit, part in enumerate(parts)
                if not used >> bit & 1 and (used | needed | 1 << bit).bit_count() <= most
                for rest in after(used | 1 << bit)
            ]

        rules[name] = choices(0)
        return dict(reversed(rules.items()))

    def _is_needed(self, part: Part) -> bool:
        return part in self.required if isinstance(part, int) else any(map(self._is_needed, part))


def _grouped(places: Sequence[int], width: int) -> Part:
    """Neighbours stay together."""
    if len(places) <= width:
        return tuple(places) if len(places) > 1 else places[0]
    cuts = [len(places) * index // width for index in range(width + 1)]
    inner = min(width, _INNER_WIDTH)
    return tuple(_grouped(places[cuts[x] : cuts[x + 1]], inner) for x in range(width))


def _groups(groupings: list[Part]) -> list[tuple[Part, ...]]:
    found = [part for part in groupings if isinstance(part, tuple)]
    for group in found:
        found += [part for part in group if isinstance(part, tuple)]
    return list(dict.fromkeys(found))


def _cost(groupings: list[Part]) -> int:
    return sum(len(group) << len(group) - 1 for group in _groups(groupings))
