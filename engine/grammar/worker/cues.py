"""Notices when a reply names a tool that its grammar still lacks."""

from collections.abc import Mapping, Sequence


class ToolCues:
    """Reads a sequence's tokens. Each tool is wanted once."""

    def __init__(self, cues: Mapping[str, Sequence[str]], spellings: Sequence[bytes]) -> None:
        """`cues`: for each tool, the texts after which its grammar is needed."""
        self.wanted: list[str] = []  # after the last token
        self._spellings, self._tail = spellings, b""
        self._lacking = set(cues)
        self._tools: dict[bytes, list[str]] = {}
        for name, texts in cues.items():
            for text in texts:
                self._tools.setdefault(text.encode(), []).append(name)
        self._longest = max(map(len, self._tools))
        by_last_byte: dict[int, list[bytes]] = {}
        for cue in self._tools:
            by_last_byte.setdefault(cue[-1], []).append(cue)
        self._ending_in = {byte: tuple(found) for byte, found in by_last_byte.items()}

    def feed(self, token_id: int) -> bool:
        """Whether any cue ends in this token."""
        text, self.wanted = self._tail + self._spellings[token_id], []
        for end in range(len(self._tail) + 1, len(text) + 1):
            if text.endswith(candidates := self._ending_in.get(text[end - 1], ()), 0, end):
                names = {n for x in candidates if text.endswith(x, 0, end) for n in self._tools[x]}
                self.wanted += sorted(names & self._lacking)
                self._lacking -= names
        self._tail = text[-self._longest :]
        return bool(self.wanted)
