"""pydantic's URLs, secrets and `NameEmail`, which are not models. A subclass's code never runs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from pydantic_core import MultiHostUrl, Url

from stepstore.values.classes import name_of
from stepstore.values.plain import KEYWORDS, ONE_ARGUMENT, SECRET_MARK


@dataclass(frozen=True, slots=True)
class Form:
    """How a value is stored: as what its class is called with, so that a listed class can be."""

    code: int
    argument: Callable[[Any], Any]
    build: Callable[[type, Any], Any]
    marks: tuple[str, ...] = ()
    """Stored after the argument, for readers that do not have the class."""


def _new(cls: type, **attributes: Any) -> Any:
    value: Any = object.__new__(cls)
    for name, item in attributes.items():
        object.__setattr__(value, name, item)
    return value


def _parse(core: Any, cls: type, text: str) -> Any:
    url = core.__new__(cls, text)
    # By default, parsing adds a slash to "https://host".
    return url if core.__str__(url) == text else core.__new__(cls, text, preserve_empty_path=True)


def _url(core: type) -> Form:
    return Form(
        ONE_ARGUMENT,
        lambda url: str(url._url),
        lambda cls, text: _new(cls, _url=_parse(core, core, text)),
    )


_SECRET = Form(
    ONE_ARGUMENT,
    lambda secret: secret.get_secret_value(),
    lambda cls, value: _new(cls, _secret_value=value),
    (SECRET_MARK,),
)
_NAME_EMAIL = Form(
    KEYWORDS,
    lambda address: {"name": address.name, "email": address.email},
    lambda cls, given: _new(cls, name=given["name"], email=given["email"]),
)
# By name, because importing pydantic.v1 warns on newer Pythons.
_FORMS = {
    name_of(Url): Form(ONE_ARGUMENT, Url.__str__, partial(_parse, Url)),
    name_of(MultiHostUrl): Form(ONE_ARGUMENT, MultiHostUrl.__str__, partial(_parse, MultiHostUrl)),
    ("pydantic.networks", "_BaseUrl"): _url(Url),
    ("pydantic.networks", "_BaseMultiHostUrl"): _url(MultiHostUrl),
    ("pydantic.networks", "NameEmail"): _NAME_EMAIL,
    ("pydantic.v1.networks", "NameEmail"): _NAME_EMAIL,
    ("pydantic.types", "Secret"): _SECRET,
    **{
        (module, name): _SECRET
        for module in ("pydantic.types", "pydantic.v1.types")
        for name in ("SecretStr", "SecretBytes")
    },
}


@lru_cache(512)
def form_of(cls: type) -> Form | None:
    return next(filter(None, (_FORMS.get(name_of(base)) for base in cls.__mro__)), None)
