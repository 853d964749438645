"""Which of the models that an engine, or a router before it, lists is ours."""

from msgspec import Struct

from tokenlane.engine.remote.client import EngineFault, UpstreamClient
from tokenlane.pipeline.errors import ConfigError

_MOST_SHOWN = 8


class ModelCard(Struct, frozen=True):
    id: str | None = None
    root: str | None = None  # where it was loaded from, the same for all its aliases
    parent: str | None = None  # of an adapter
    max_model_len: int | None = None


class _Cards(Struct):
    data: list[ModelCard]


async def find_card(client: UpstreamClient, name: str | None, source: str) -> ModelCard:
    """A `name` is taken on trust, since routers have aliases that they do not list."""
    listed = await client.ask("/v1/models", _Cards)
    if listed is None:
        return ModelCard(name)
    if not listed.data:
        raise EngineFault(503, "it has no model yet")
    if name:
        return next((card for card in listed.data if card.id == name), ModelCard(name))
    bases = [card for card in listed.data if not card.parent] or listed.data
    for cards in (
        [card for card in bases if card.id == source],
        [card for card in bases if card.root == source],
        bases,
    ):
        if len({card.root or card.id for card in cards}) == 1:
            return cards[0]
    names = ", ".join(f"`{card.id}`" for card in bases[:_MOST_SHOWN])
    raise ConfigError(f"it has several models ({names}), so the executor needs a `model`")
