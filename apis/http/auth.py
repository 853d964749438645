"""API keys: finding them in headers, and telling whose they are."""

import base64
import hmac
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from tokenlane.apis.http.dialect import Headers
from tokenlane.apis.http.quotas import Quota
from tokenlane.apis.http.settings import KeyLimits, NamedKey


@dataclass(frozen=True)
class Tenant:
    """A plain key, or all the keys of one name. With no keys set, everybody is one tenant."""

    owner: str = ""  # a keyed hash, which can be stored without giving a key away
    name: str | None = None
    models: Sequence[str] | None = None  # None: all
    weight: float = 1.0
    limits: KeyLimits = field(default_factory=KeyLimits)
    quota: Quota = field(default_factory=Quota)

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models


class ApiKeys:
    """The tenants of one configuration."""

    def __init__(
        self, keys: Sequence[str | NamedKey], secret: bytes, earlier: "ApiKeys | None" = None
    ) -> None:
        """Those that were in `earlier` keep what they have used of their quotas."""
        self._secret = secret
        self.owners = key_owners(keys, secret)
        self.tenants = {owner: Tenant(owner) for owner in self.owners.values()}
        for key in (each for each in keys if isinstance(each, NamedKey)):
            owner = self.owners[_key_hash(key.key.encode(), secret)]
            quota = (earlier.tenants if earlier else {}).get(owner, self.tenants[owner]).quota
            quota.configure(key.limits)
            self.tenants[owner] = Tenant(owner, key.name, key.models, key.weight, key.limits, quota)

    def tenant(self, offered: Iterable[bytes]) -> Tenant | None:
        """None if the request offers no valid key. Only keyed hashes are compared."""
        if not self.owners:
            return Tenant()
        owners = (self.owners.get(_key_hash(key, self._secret)) for key in offered)
        return next((self.tenants[owner] for owner in owners if owner), None)


def key_owners(keys: Sequence[str | NamedKey], secret: bytes) -> dict[str, str]:
    """By each key's hash, which is also a plain key's owner. A name outlasts its keys."""
    owners = {x: x for x in (_key_hash(k.encode(), secret) for k in keys if isinstance(k, str))}
    for key in (each for each in keys if isinstance(each, NamedKey)):
        owners[_key_hash(key.key.encode(), secret)] = _hash(b"name:" + key.name.encode(), secret)
    return owners


def _key_hash(key: bytes, secret: bytes) -> str:
    return _hash(b"owner:" + key, secret)


def _hash(text: bytes, secret: bytes) -> str:
    return hmac.digest(secret, text, "sha256")[:16].hex()


def authorization_keys(method: str | None, headers: Headers) -> list[bytes]:
    """A bearer token, or the password of Basic authentication."""
    scheme, _, value = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        return [value.strip()]
    # A browser sends a password by itself once it has it, so other sites' pages must not profit.
    # Any page may open a socket, and its handshake need not say where it is from.
    own_page = method == "GET" or headers.get(b"sec-fetch-site", b"same-origin") == b"same-origin"
    if scheme.lower() == b"basic" and method and own_page:
        with suppress(ValueError):
            return [base64.b64decode(value).partition(b":")[2]]
    return []
