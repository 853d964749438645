"""Libraries' kernels in the place of ours, for steps that are too large for a graph."""

from collections.abc import Callable
from dataclasses import replace

import torch

from tokenlane.engine.backends.cuda import graphs
from tokenlane.engine.backends.cuda.kernels.grouped import suits_torch
from tokenlane.engine.backends.cuda.launches import Launch, MixExperts, Recur
from tokenlane.engine.backends.cuda.selfcheck import SelfCheck
from tokenlane.engine.worker.notes import StartupNotes, summary
from tokenlane.pipeline.executor import Fallback

_NAMES: dict[Fallback, str] = {
    "chunkwise_recurrence": "flash-linear-attention (the `fla` extra)",
    "grouped_product": "torch's grouped product",
}


class Libraries:
    """One that is missing, fails or differs leaves our own kernel in its place, and a note."""

    def __init__(
        self,
        check: SelfCheck,
        notes: StartupNotes,
        step_tokens: int,
        raise_if_fatal: Callable[[Exception], None],
    ) -> None:
        self._check, self._notes, self._raise_if_fatal = check, notes, raise_if_fatal
        self._usable = set(_NAMES) if step_tokens > graphs.MOST_ROWS else set()

    def applied_to(self, launch: Launch) -> Launch:
        if not isinstance(launch, Recur | MixExperts):
            return launch
        if (library := _library_for(launch)) is None or library not in self._usable:
            return launch
        try:
            self._check.require(faster := replace(launch, most_own_rows=graphs.MOST_ROWS))
        except Exception as error:
            self._raise_if_fatal(error)
            self._usable.remove(library)
            line = f"long prompts are slower without {_NAMES[library]}: {summary(error)}"
            self._notes.fall_back(library, line)
            return launch
        return faster


def _library_for(launch: Recur | MixExperts) -> Fallback | None:
    if isinstance(launch, Recur):
        return None if launch.out.dtype == torch.float32 else "chunkwise_recurrence"
    matrices = (*launch.experts.inputs, launch.experts.output)
    return "grouped_product" if all(map(suits_torch, matrices)) else None
