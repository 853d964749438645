"""Whose work it is, for whatever must choose between several callers' work."""

from msgspec import Struct


class Share(Struct, frozen=True):
    """Tenants that want more than there is are served tokens in proportion to their weights."""

    tenant: str = ""  # stands for an API key, or for those of one name
    weight: float = 1.0
    priority: int = 0  # among one tenant's work; as in vLLM, the lowest goes first
    background: bool = False  # Nobody waits for it, so it stands behind all other work.
