"""The levels of reasoning that a template knows, and the nearest to the one that is asked for."""

import re
from collections.abc import Callable
from typing import NamedTuple

VARIABLE = re.compile(r"(reasoning|thinking)_(effort|strength|level|mode)")

_OFF, _MEDIUM = 0, 3
_RANKS = {
    **dict.fromkeys(("none", "no_think", "off", "disabled"), _OFF),
    **{"minimal": 1, "low": 2, "medium": _MEDIUM, "enabled": _MEDIUM},
    **{"high": 4, "xhigh": 5, "max": 6},
}
_NO_LEVEL = "probe-level"


class Effort(NamedTuple):
    """One variable of a template."""

    variable: str
    levels: tuple[str, ...]
    off_by_default: bool

    def nearest(self, effort: str | None, thinking: bool | None) -> str | None:
        """None leaves the variable unset. A level of the template's own is passed on."""
        if thinking is False:
            effort = "none"
        elif thinking and (effort == "none" or (not effort and self.off_by_default)):
            effort = "medium"
        if effort not in _RANKS:
            return effort
        wanted = _RANKS[effort]
        # Only `none` turns thinking off, and of two as near, the higher wins.
        levels = [x for x in self.levels if _RANKS[x] != _OFF or wanted == _OFF]
        return min(levels, key=lambda x: (abs(_RANKS[x] - wanted), -_RANKS[x]), default=None)


def probe_effort(
    variable: str, source: str, render: Callable[[dict[str, str]], str]
) -> Effort | None:
    """`render` gives nothing where the template fails."""
    usual, unknown = render({}), render({variable: _NO_LEVEL})
    prompts = {level: render({variable: level}) for level in _RANKS}
    named = [x for x in _RANKS if prompts[x] and re.search(f"['\"]{x}['\"]", source)]
    if _NO_LEVEL in unknown:  # It prints whatever it is given.
        levels = [x for x in _RANKS if x in ("low", "medium", "high") or (x in named and _RANKS[x])]
    elif all(prompts[level] == usual for level in named):
        return None
    else:
        # What it does with a level that it does not name may be a level too.
        nameless = (
            _MEDIUM not in map(_RANKS.get, named)
            and unknown
            and unknown not in map(prompts.get, named)
        )
        # A word that changes nothing may be in its source by chance, so those come last.
        levels = [*sorted(named, key=lambda x: prompts[x] == unknown), *["medium"] * bool(nameless)]
    off = any(_RANKS[level] == _OFF and prompts[level] == usual for level in levels)
    return Effort(variable, tuple(levels), off)
