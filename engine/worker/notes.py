"""What loading a model has to tell the operator."""

from dataclasses import dataclass, field

from tokenlane.pipeline.executor import Fallback


@dataclass
class StartupNotes:
    """Lines for the start-up message. A fallback also shows in a metric."""

    lines: list[str] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)

    def add(self, line: str) -> None:
        self.lines.append(line)

    def fall_back(self, without: Fallback, line: str) -> None:
        self.fallbacks.append(without)
        self.add(line)


def summary(error: BaseException) -> str:
    """One line. Triton's own errors quote pages of source, and leave the reason to their cause."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
