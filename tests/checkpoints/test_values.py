"""What the serializer writes and reads."""

import enum
import json
import re
import subprocess
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import ormsgpack
import pydantic
import pydantic_core
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Command, Interrupt, Overwrite, Send
from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    RootModel,
    SecretStr,
    computed_field,
    create_model,
    field_serializer,
    field_validator,
    v1,
)

from stepstore.errors import StepstoreError, UnlistedTypeError
from stepstore.values.plain import pack_writes, typed_value, unpack_writes
from stepstore.values.serializer import StrictSerializer
from tests.checkpoints.sandboxed_types import Remembers
from tests.checkpoints.scenarios import Log
from tests.support.agents import IN_WORKFLOW, chain, serving
from tests.support.commands import ROOT

T = TypeVar("T")
OLD = JsonPlusSerializer()
PARIS = ZoneInfo("Europe/Paris")
hooks = []


class Colour(enum.Enum):
    RED = "red"
    PAIR = (1, 2)

    @classmethod
    def _missing_(cls, value):
        hooks.append("missing")


class Level(enum.StrEnum):
    LOW = "low"


class Rights(enum.IntFlag):
    READ = 1
    WRITE = 2


class Span(NamedTuple):
    start: int
    end: int = 0


@dataclass(frozen=True, slots=True)
class Point:
    x: int

    def __post_init__(self):
        hooks.append("post_init")


@dataclass
class Holder(Generic[T]):
    item: T

    def __setattr__(self, name, value):
        hooks.append("setattr")
        super().__setattr__(name, value)

    def __setstate__(self, state):
        hooks.append("setstate")


@attrs.frozen
class Tag:
    name: str


class Note(BaseModel):
    text: str = Field(alias="body")
    seen: bool = False

    @field_validator("text")
    @classmethod
    def shout(cls, text):
        hooks.append("validator")
        return f"{text}!"

    class Kind(enum.Enum):
        MEMO = 1


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Folder(BaseModel):
    notes: list[Note]
    pets: dict[str, Cat | Dog]
    corner: Point | None
    span: Span
    size: tuple[int, Cat]
    colour: Colour


class Box(BaseModel, Generic[T]):
    item: T


class Names(RootModel[list[Cat]]): ...


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    _count: int = PrivateAttr(0)


class Login(Cat):
    password: str


class Account(BaseModel):
    card: str
    owner: Cat
    key: str = Field("", exclude=True)

    @field_serializer("card")
    def mask(self, card):
        return "****"

    @computed_field
    def digits(self) -> int:
        return len(self.card)


class Older(v1.BaseModel):
    name: str


def local_values():
    @dataclass(slots=True)
    class Inner:
        n: int

    class Outer(BaseModel):
        inner: Inner

    return [Outer(inner=Inner(1)), Inner(2)]


NOTE = Note(body="a")
FOLDER = Folder(
    notes=[NOTE],
    pets={"a": Dog(), "b": Cat()},
    corner=Point(1),
    span=Span(1, 2),
    size=(1, Cat()),
    colour=Colour.RED,
)
IN_BOTH_FORMATS = [
    *(Colour.RED, Colour.PAIR, Note.Kind.MEMO, Span(1), Point(1), Holder(Point(2)), NOTE, FOLDER),
    *(Box[Cat](item=Cat()), Names([Cat()]), Open(more=1), Older(name="a"), *local_values()),
    *(UUID(int=1), Decimal("1.50"), Path("/a/b"), re.compile("a"), ip_address("127.0.0.1")),
    *(date(2020, 1, 2), time(1, tzinfo=PARIS), timedelta(1), datetime(2020, 1, 2, tzinfo=UTC)),
    *({"a", "b", "c"}, frozenset([Point(1)]), SecretStr("s"), None, b"a", {1: {2: "a"}}),
    *(HumanMessage("a", id="1"), RemoveMessage("1"), Document("a", metadata={"b": 1})),
    AIMessage("", tool_calls=[{"name": "t", "args": {}, "id": "1"}], custom=1),
    *(Send("a", NOTE), Send("a", 1, timeout=3), Interrupt(NOTE, "id"), Overwrite([NOTE])),
]
ONLY_IN_THE_NEW = [
    *((1, (2, [3])), Level.LOW, Rights.READ | Rights.WRITE, Command(update={"a": (1,)})),
    *(deque([Point(1)], 3), OrderedDict(a=1), Counter("aab"), defaultdict(list, a=[1])),
    {Colour.RED: 1, UUID(int=1): 2, (1, 2): 3, date(2020, 1, 2): {Level.LOW: NOTE}},
    datetime(2020, 10, 25, 2, 30, tzinfo=PARIS, fold=1),
    ToolMessage("a", tool_call_id="1", artifact=[NOTE, Point(1)]),
    Box(item=NOTE),
    Box[Cat](item=Login(password="p")),
    Account(card="1234", owner=Login(password="p"), key="k"),
]


def dumps(value):
    return StrictSerializer(()).dumps_typed(value)


def loads(stored, *allowed):
    return StrictSerializer(allowed).loads_typed(stored)


def assert_same(found, value):
    assert (type(found), found) == (type(value), value)
    assert isinstance(value, set) or repr(found) == repr(value)


@pytest.mark.parametrize(
    "value",
    [*IN_BOTH_FORMATS, *ONLY_IN_THE_NEW, Tag("a"), {Point(1): 2}],
    ids=lambda v: type(v).__name__,
)
def test_a_value_comes_back_as_it_was_and_no_hook_runs(value):
    stored = dumps(value)
    hooks.clear()
    found = loads(stored)
    assert hooks == []
    assert_same(found, value)
    assert isinstance(value, set) or dumps(found) == stored


@pytest.mark.parametrize("value", IN_BOTH_FORMATS, ids=lambda v: type(v).__name__)
def test_langgraphs_format_is_read_by_the_same_rules(value):
    stored = OLD.dumps_typed(value)
    hooks.clear()
    found = loads(stored)
    assert hooks == []
    assert_same(found, value)


@pytest.mark.parametrize("value", IN_BOTH_FORMATS + ONLY_IN_THE_NEW, ids=lambda v: type(v).__name__)
def test_plain_data_is_the_same_in_both_formats(value):
    assert typed_value(dumps(value)) == typed_value(OLD.dumps_typed(value))


KEYS = st.text() | st.integers(-9, 9) | st.uuids() | st.sampled_from([Colour.RED, Level.LOW, None])
VALUES = st.recursive(
    KEYS | st.binary() | st.datetimes() | st.sampled_from([NOTE, Point(1), Span(1)]),
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner) | inner.map(Holder)
    ),
    max_leaves=8,
)


@given(VALUES)
def test_any_nesting_comes_back(value):
    assert_same(loads(dumps(value)), value)
    assert typed_value(dumps(value)) == typed_value(OLD.dumps_typed(value))


class OwnUrl(pydantic.AnyUrl):
    def __init__(self, url):
        hooks.append("init")
        super().__init__(url)


class OwnSecret(SecretStr):
    def __init__(self, value):
        hooks.append("init")
        super().__init__(value)


class Site(BaseModel):
    home: pydantic.HttpUrl
    mirrors: dict[pydantic.AnyUrl, set[pydantic.FtpUrl]]
    bare: Annotated[pydantic.AnyUrl, pydantic.UrlConstraints(preserve_empty_path=True)]
    database: pydantic.PostgresDsn
    key: SecretStr
    seed: pydantic.SecretBytes
    birthday: pydantic.Secret[date]


@pytest.mark.parametrize(
    "value",
    [
        pydantic.HttpUrl("https://user:word@bücher.test:8443/a b?c=1#d"),
        pydantic.FileUrl("file:///a/b"),
        pydantic.RedisDsn("redis://cache"),
        pydantic.MongoDsn("mongodb://a:1,b:2/db"),
        pydantic_core.Url("https://a.test"),
        pydantic_core.MultiHostUrl("postgres://a,b/db"),
        OwnUrl("own://a"),
        pydantic.NameEmail("Ada", "ada@a.test"),
        v1.NameEmail("Ada", "ada@a.test"),
        *(pydantic.SecretBytes(b"\xff"), OwnSecret("s"), pydantic.Secret((1, Point(1)))),
        *(v1.SecretStr("s"), v1.SecretBytes(b"s")),
        Site(
            home="https://a.test",
            mirrors={"s3://b/c": ["ftp://d.test"]},
            bare="https://a.test",
            database="postgresql://u:p@a:1,b:2/db",
            key="k",
            seed=b"s",
            birthday="2020-01-02",
        ),
    ],
    ids=lambda v: type(v).__name__,
)
def test_pydantics_urls_and_secrets_come_back(value):
    stored = dumps(value)
    hooks.clear()
    assert_same(loads(stored), value)
    assert hooks == []
    assert_same(loads(stored, type(value)), value)


@pytest.mark.parametrize("kind", [SecretStr, OwnSecret, v1.SecretStr, pydantic.Secret[str]])
def test_a_secret_is_masked_in_plain_data(kind):
    assert typed_value(dumps({"key": kind("hunter2")})) == {"key": "**********"}


def test_a_url_is_text_in_plain_data():
    page = Box[pydantic.HttpUrl](item="https://a.test/b")
    assert typed_value(dumps(page)) == {"item": "https://a.test/b"}


def test_a_model_keeps_its_private_attributes_and_which_fields_were_given():
    model = Open()
    model._count = 3
    assert loads(dumps(model))._count == 3
    assert loads(dumps(NOTE)).model_dump(exclude_unset=True) == {"text": "a!"}


@dataclass
class Guarded:
    n: int

    def __post_init__(self):
        self.double, self.lock, self.itself = self.n * 2, threading.Lock(), self


def test_an_attribute_that_cannot_be_stored_is_made_again_only_by_a_listed_class():
    stored = dumps(Guarded(2))
    assert vars(loads(stored)) == {"n": 2, "double": 4}
    assert not loads(stored, Guarded).lock.locked()


@pytest.mark.parametrize("write", [dumps, OLD.dumps_typed])
@pytest.mark.parametrize("kind", ["model", "dataclass"])
def test_a_class_that_has_gained_or_lost_a_field(monkeypatch, write, kind):
    def define(**defaults):
        if kind == "model":
            cls = create_model("Changing", **{k: (Any, v) for k, v in defaults.items()})
        else:
            given = {k: field() if v is ... else field(default=v) for k, v in defaults.items()}
            cls = make_dataclass("Changing", [(k, Any, v) for k, v in given.items()])
        cls.__module__ = __name__
        monkeypatch.setitem(globals(), "Changing", cls)
        return cls

    stored = write(define(kept=..., lost=...)(kept=1, lost=2))
    define(kept=..., gained=3)
    assert vars(loads(stored)) == {"kept": 1, "gained": 3}
    define(kept=..., needed=...)
    with pytest.raises(UnlistedTypeError, match=r"'needed'.*default"):
        loads(stored)


def test_each_call_of_a_function_gets_its_own_class_back():
    def made_anew():  # Its classes would take the place of any others with their names.
        @dataclass(slots=True)
        class Part:
            n: int

        class Whole(BaseModel):
            part: Part

        return [Whole(part=Part(1)), Part(2)]

    first, second = made_anew(), made_anew()
    serde = StrictSerializer(())
    assert serde.loads_typed(serde.dumps_typed(first)) == first
    assert loads(dumps(first)) == second
    assert loads(dumps(first), *map(type, first)) == first


def test_a_scripts_own_class_comes_back():
    script = """if True:
        import dataclasses
        from stepstore.values.serializer import StrictSerializer as S
        @dataclasses.dataclass
        class Own: n: int
        assert S(()).loads_typed(S(()).dumps_typed(Own(1))) == Own(1)"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


class Service:
    def __init__(self, **settings):
        hooks.append("init")
        self.settings = settings

    def _asdict(self):
        return self.settings


@dataclass
class Temporary:
    path: str

    def __del__(self):
        hooks.append("del")


def named(code, *parts):
    return "fields", ormsgpack.packb(ormsgpack.Ext(code, ormsgpack.packb(parts)))


@pytest.mark.parametrize("code", [*range(6), 16])
@pytest.mark.parametrize("name", ["Service", "Temporary", "local_values", "Absent"])
def test_only_data_classes_are_revived(code, name):
    hooks.clear()
    with pytest.raises(UnlistedTypeError, match=rf"{name}.*allowed_types"):
        loads(named(code, __name__, name, {"path": "a"}))
    assert hooks == []


def test_a_listed_class_is_called():
    stored = dumps(Service(a=1))
    for listed in (Service, (__name__, "Service")):
        assert loads(stored, listed).settings == {"a": 1}


class Renamed(BaseModel):
    title: str = Field("", validation_alias=AliasChoices("name"))
    body: str = Field("", alias="text")


def test_a_listed_model_converts_its_older_form():
    stored = named(16, __name__, "Renamed", {"name": "a", "body": "b"})
    assert loads(stored, Renamed) == Renamed(name="a", text="b")


def test_a_member_that_an_enum_has_lost_is_an_error():
    hooks.clear()
    with pytest.raises(UnlistedTypeError, match="no member"):
        loads(named(0, __name__, "Colour", "green"))
    assert hooks == []


def test_an_old_dump_that_only_validators_can_read_is_an_error():
    with pytest.raises(UnlistedTypeError, match=r"own serializers.*allowed_types"):
        loads(OLD.dumps_typed(Account(card="1", owner=Cat())))


def test_the_json_format_revives_data_classes():
    envelope = {"lc": 2, "type": "constructor", "id": [*__name__.split("."), "Point"]}
    assert loads(("json", json.dumps([envelope | {"kwargs": {"x": 1}}]).encode())) == [Point(1)]


def test_what_cannot_be_stored_is_named():
    with pytest.raises(TypeError, match="lock"):
        dumps({1: Holder([threading.Lock()])})
    loop = Holder(None)
    loop.item = [loop]
    with pytest.raises(TypeError, match="contains itself"):
        dumps(loop)


def test_later_formats_are_refused():
    writes = ormsgpack.unpackb(pack_writes("task", "", []))
    with pytest.raises(StepstoreError, match=r"unknown format 2.*Upgrade"):
        unpack_writes(ormsgpack.packb([2, *writes[1:]]))
    with pytest.raises(StepstoreError, match=r"unknown code 99.*Upgrade"):
        loads(named(99))


async def adds_a_point(state):
    return {"log": [Point(1)]}


async def test_the_sandboxs_classes_and_the_workers_come_back(client):
    builder = chain((adds_a_point, IN_WORKFLOW), state=Log)
    async with serving(client, builder, workflows=[Remembers]) as queue:
        for write in (True, False):
            found = await client.execute_workflow(Remembers.run, write, id="w", task_queue=queue)
            assert found == [True, "Point(x=1)"]
