"""The places that requests hold in the queue, or sockets among the open ones."""

from collections import Counter
from collections.abc import Iterator

from tokenlane.apis.http.context import RequestContext


class Places:
    """Once all are taken, only a tenant that holds less than its share by weight gets in."""

    def __init__(self) -> None:
        self._holds: dict[RequestContext, set[object]] = {}
        self._held = Counter[str]()  # by owner
        self._weights: dict[str, float] = {}

    def __iter__(self) -> Iterator[RequestContext]:
        return iter(self._holds)

    def held_by(self, owner: str) -> int:
        return self._held[owner]

    def has_room(self, context: RequestContext, most: int) -> bool:
        if len(self._holds) < most:
            return True
        weights = self._weights | {context.owner: (weight := context.tenant.weight)}
        return self._held[context.owner] < most * weight / sum(weights.values())

    def hold(self, context: RequestContext, work: object = None) -> None:
        """For the request itself, or for `work` that outlasts it. Both have one place."""
        self._held[context.owner] += context not in self._holds
        self._holds.setdefault(context, set()).add(work)
        self._weights[context.owner] = context.tenant.weight

    def release(self, context: RequestContext, work: object = None) -> None:
        """It does nothing a second time."""
        if (holders := self._holds.get(context)) is None:
            return
        holders.discard(work)
        if holders:
            return
        del self._holds[context]
        self._held[context.owner] -= 1
        if not self._held[context.owner]:
            del self._held[context.owner], self._weights[context.owner]
