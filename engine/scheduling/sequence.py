"""The engine's state for one request."""

import random
import time
from collections.abc import Sequence as Tokens
from hashlib import blake2b
from typing import TYPE_CHECKING

from tokenlane.engine.scheduling.blocks import BLOCK_TOKENS, prefix_key
from tokenlane.engine.speculation.lookup import PromptLookup
from tokenlane.engine.vision.worker.placed import PlacedImage
from tokenlane.pipeline.events import Token
from tokenlane.pipeline.executor import GenerationRequest

if TYPE_CHECKING:
    from tokenlane.engine.grammar.worker.cues import ToolCues
    from tokenlane.engine.grammar.worker.matching import Matcher


class Sequence:
    """One choice of a request: its tokens so far, and what the cache and the device hold of it."""

    def __init__(
        self,
        sequence_id: int,
        request: GenerationRequest,
        matcher: "Matcher | None" = None,
        images: list[PlacedImage] | None = None,
    ) -> None:
        self.id = sequence_id
        self.request = request
        self.share = request.share
        self.arrived = time.monotonic()
        self.matcher = matcher
        self.cues: ToolCues | None = None
        self.awaits_grammar = False  # Until it has its next matcher, no step takes it.
        self.images = images or []
        self.tokens = list(request.token_ids)
        self.generated = 0
        self.ended = False
        # The most tokens that the step in flight may add: one, and those of its draft.
        self.pending = 0
        self.pending_draft: Tokens[int] = ()
        self.index = 0  # its row in a device's persistent arrays, while it runs
        self.admission = 0  # a number that no other stay among the running sequences has
        self.computed = 0  # how many tokens the cache holds
        self.reached = 0  # the most that it has held, for which its tenant has been charged
        self.blocks: list[int] = []
        self.published = 0  # how many of those are offered to other sequences
        self.window_blocks: list[int] = []  # if layers with a window have a pool of their own
        self.window_start = 0  # the first of those that it still holds
        self.state = 0  # the slot of its recurrent state
        # Where to copy that state, the last first, and whether a later prompt is likely to want it.
        self.snapshots: list[tuple[int, bool]] = []
        self.snapshots_reply = False
        self.reply_snapshot = b""  # the key of the latest one
        self.long_rope = False
        self.lookup = PromptLookup(self.tokens)
        self.cached_tokens: int | None = None  # of the prompt, when first admitted
        self.output_counts: dict[int, int] = {}
        self.random = random.Random(request.seed)
        self.prompt_logprobs = [Token(self.tokens[0])]
        self._keys: list[bytes] = []
        self._quantiles: list[float] = []

    @property
    def decoding(self) -> bool:
        return self.pending > 0 or (self.generated > 0 and self.computed == len(self.tokens) - 1)

    @property
    def first_logit_position(self) -> int:
        """The first position whose logits are still needed. No cache can stand in from there on."""
        if self.request.prompt_logprobs is not None and not self.generated:
            return len(self.prompt_logprobs) - 1
        return len(self.tokens) - 1

    def append(self, token_id: int) -> None:
        self.lookup.observe(token_id)
        self.tokens.append(token_id)
        self.generated += 1
        self.output_counts[token_id] = self.output_counts.get(token_id, 0) + 1

    def quantile(self, ahead: int) -> float:
        """In (0, 1], to draw a coming token with: the same, however often that token is drawn."""
        while len(self._quantiles) <= self.generated + ahead:
            self._quantiles.append(1 - self.random.random())
        return self._quantiles[self.generated + ahead]

    def use_long_rope(self) -> None:
        if not self.long_rope:
            self.long_rope, self._keys = True, []

    def block_key(self, index: int) -> bytes:
        while (known := len(self._keys)) <= index:
            tokens = self.tokens[known * BLOCK_TOKENS : (known + 1) * BLOCK_TOKENS]
            # Images of one size have the same tokens.
            seen = b"".join(x.image.key for x in self.images if x.start // BLOCK_TOKENS == known)
            previous = self._keys[-1] if known else self._first_key()
            self._keys.append(prefix_key(previous + seen, tokens))
        return self._keys[index]

    def _first_key(self) -> bytes:
        """Of all but the tokens that keeps prefixes apart."""
        apart = (self.request.cache_salt, self.request.adapter, self.long_rope)
        return blake2b(ascii(apart).encode(), digest_size=20).digest()
