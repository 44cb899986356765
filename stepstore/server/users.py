"""The user whom an app's `Auth` has recognized."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from stepstore.errors import ConfigurationError

_USUAL = ("identity", "display_name", "is_authenticated", "permissions")


@dataclass(frozen=True, repr=False)
class User:
    """What `@auth.authenticate` returned, by attribute or by key. It may hold credentials."""

    fields: dict[str, Any]

    @classmethod
    def of(cls, returned: Any) -> Self:
        if isinstance(returned, str):
            fields = {"identity": returned}
        elif isinstance(returned, Mapping):
            fields = dict(returned)
        else:
            fields = {k: v for k, v in getattr(returned, "__dict__", {}).items() if k[:1] != "_"}
            fields |= {name: getattr(returned, name) for name in _USUAL if hasattr(returned, name)}
        if fields.get("identity") in (None, ""):
            raise ConfigurationError("@auth.authenticate must return an identity, or raise.")
        return cls(fields | {"identity": str(fields["identity"])})

    @property
    def identity(self) -> str:
        return str(self.fields["identity"])

    @property
    def display_name(self) -> str:
        return str(self.fields.get("display_name") or self.identity)

    @property
    def is_authenticated(self) -> bool:
        return bool(self.fields.get("is_authenticated", True))

    @property
    def permissions(self) -> Sequence[str]:
        return list(self.fields.get("permissions") or ())

    def without_credentials(self) -> dict[str, Any]:
        """What a cron may keep."""
        return {"identity": self.identity, "permissions": self.permissions}

    def get(self, key: str, default: Any = None) -> Any:
        return dict(self).get(key, default)

    def keys(self) -> list[str]:
        return list({**dict.fromkeys(_USUAL), **self.fields})

    def __getitem__(self, key: str) -> Any:
        return getattr(self, key) if key in _USUAL else self.fields[key]

    def __contains__(self, key: object) -> bool:
        return key in _USUAL or key in self.fields

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("fields", ()):
            return self.fields[name]
        raise AttributeError(name)

    def __repr__(self) -> str:
        return f"User({self.identity!r})"
