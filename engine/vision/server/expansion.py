"""The server's side of images: placeholders become the model's tokens, and pixels are sent once."""

from collections.abc import Callable, Sequence
from threading import Lock
from typing import NamedTuple

from cachetools import LRUCache
from msgspec import Struct

from tokenlane.engine.local.messages import Array, ForgetImage, NewImage, Placement
from tokenlane.engine.vision.families import family_of
from tokenlane.engine.vision.preprocessing import Preprocessor, pack_arrays
from tokenlane.pipeline.image import Image
from tokenlane.pipeline.model import ModelInfo

_CACHE_BYTES = 256 << 20  # for pixels on their way, and again for the worker's encodings


class Prepared(NamedTuple):
    text: str
    arrays: dict[str, Array]  # empty if the worker has it already


class PlaceholderExpander:
    """Expands image placeholders, and knows which images the worker holds."""

    def __init__(self, model: ModelInfo) -> None:
        from transformers import AutoConfig  # late, as in `Preprocessor`

        self._model = model
        self._config = config = AutoConfig.from_pretrained(
            model.folder, trust_remote_code=model.trust_remote_code
        )
        self._family, self._preprocess = family_of(config), Preprocessor(model.folder)
        layers = 1 + len(getattr(config.vision_config, "deepstack_visual_indexes", ()))
        self._feature_bytes = 4 * config.get_text_config().hidden_size * layers
        self._lock = Lock()
        self._prepared: LRUCache[bytes, Prepared] = LRUCache(
            _CACHE_BYTES, lambda x: min(sum(len(a.data) for a in x.arrays.values()), _CACHE_BYTES)
        )
        # What the worker holds, least recently used first. Deciding that here spares a round trip.
        self._resident: dict[bytes, str] = {}

    def prepare(self, image: Image) -> Prepared:
        """Slow: call it in a thread."""
        with self._lock:
            if (text := self._resident.get(image.key)) is not None:
                return Prepared(text, {})
            prepared = self._prepared.get(image.key)
        if prepared is None:
            inputs, text = self._family.expand(self._config, self._preprocess, image, self._spell)
            prepared = Prepared(text, pack_arrays(inputs))
            with self._lock:
                self._prepared[image.key] = prepared
        return prepared

    def expand(
        self, token_ids: Sequence[int], images: Sequence[Image]
    ) -> tuple[list[int], list[Placement], list[Prepared]]:
        """The same ids as if the placeholders had been replaced before tokenizing."""
        prepared, model = list(map(self.prepare, images)), self._model
        ids: list[int] = []
        placements: list[Placement] = []
        pending, layout = iter(zip(images, prepared, strict=True)), ""
        for token_id in token_ids:
            if token_id == model.image_token_id:
                image, (text, _) = next(pending)
                body = text.strip("\n")
                before, _, after = text.partition(body)
                while before and ids and self._is_layout(ids[-1]):  # Newlines merge into one token.
                    layout = self._spell(ids.pop()) + layout
                ids += self._encode(layout + before)
                start, layout = len(ids), after
                ids += self._encode(body)
                rows = [
                    at for at in range(start, len(ids)) if ids[at] == self._config.image_token_id
                ]
                placements.append(Placement(image.key, rows))
            elif layout and self._is_layout(token_id):
                layout += self._spell(token_id)
            else:
                ids += [*self._encode_before(layout, token_id), token_id]
                layout = ""
        return ids + self._encode(layout), placements, prepared

    def deliver(
        self, keys: Sequence[bytes], prepared: Sequence[Prepared], send: Callable[[Struct], None]
    ) -> bool:
        """Sends what the worker lacks. False if one was forgotten since: `prepare` again."""
        with self._lock:
            for key, (text, arrays) in zip(keys, prepared, strict=True):
                if self._resident.pop(key, None) is None:
                    if not arrays:
                        return False
                    send(NewImage(key, arrays))
                    self._prepared.pop(key, None)
                self._resident[key] = text
        return True

    def forget(self, send: Callable[[Struct], None], abandoned: Sequence[bytes] = ()) -> None:
        """Those that may never be encoded, and the oldest if the rest are too many."""
        token = self._spell(self._config.image_token_id)
        with self._lock:
            size = 0
            for key, text in reversed(list(self._resident.items())):
                size += text.count(token) * self._feature_bytes
                if key in abandoned or size > _CACHE_BYTES:
                    del self._resident[key]
                    send(ForgetImage(key))

    def forget_all(self) -> None:
        """For a new worker."""
        with self._lock:
            self._resident.clear()

    def _spell(self, token_id: int) -> str:
        return self._model.vocabulary.token_text(token_id)

    def _is_layout(self, token_id: int) -> bool:
        return set(self._spell(token_id)) == {"\n"}

    def _encode_before(self, layout: str, token_id: int) -> list[int]:
        """How newlines are split can depend on what follows them."""
        together = self._encode(layout and layout + self._spell(token_id))
        return together[:-1] if together[-1:] == [token_id] else self._encode(layout)

    def _encode(self, text: str) -> list[int]:
        return (
            list(self._model.tokenizer.encode(text, add_special_tokens=False).ids) if text else []
        )
