"""The caches of lists and messages notice a change in place that `==` does not."""

from decimal import Decimal
from enum import StrEnum

import pytest
from langchain_core.messages import AIMessage

from stepstore._util.message_memo import MessageMemo
from stepstore.graphs.runner.lists import RevivedLists
from stepstore.values.serializer import StrictSerializer


class Status(StrEnum):
    OPEN = "open"


def data():
    return {"a": 0, "b": 0, "zero": 0.0, "status": "open", "rows": [[1], [1]], "none": []}


CHANGES = {
    "decimal": lambda data: data.update(a=Decimal(0)),
    "bool": lambda data: data.update(a=False),
    "sign": lambda data: data.update(zero=-0.0),
    "enum": lambda data: data.update(status=Status.OPEN),
    "order": lambda data: data.update(a=data.pop("a")),
    "nested": lambda data: data["rows"][0].__setitem__(0, True),
    "alias": lambda data: data["rows"].__setitem__(0, data["rows"][1]),
    "moved": lambda data: data["rows"][0].append(data["rows"][1].pop()),
    "filled": lambda data: data["none"].append(1),
}
each_change = pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
serde = StrictSerializer(())


def borrow(lists, value):
    return lists.borrow("key", serde.dumps_typed(value), serde.loads_typed)


@each_change
@pytest.mark.parametrize("in_message", [False, True])
def test_a_changed_list_is_not_lent_again(change, in_message):
    lists, value = (
        RevivedLists(),
        [AIMessage("", additional_kwargs=data()) if in_message else data()],
    )
    borrowed = borrow(lists, value)
    (item,) = items = list(borrowed.items)
    assert borrowed.is_unchanged(items)
    change(item.additional_kwargs if in_message else item)
    assert not borrowed.is_unchanged(items)
    assert borrowed.dump_longer(items, serde.dumps_typed) is None
    lists.give_back("key", borrowed)
    assert repr(borrow(lists, value).items) == repr(value)


def test_an_item_that_is_replaced_by_an_equal_one_is_a_change():
    borrowed = borrow(RevivedLists(), ["open", 1])
    assert not borrowed.is_unchanged([Status.OPEN, 1])
    assert not borrowed.is_unchanged(borrowed.items[:1])


@each_change
def test_a_changed_message_is_converted_again(change):
    memo, message = MessageMemo(), AIMessage("", additional_kwargs=data())
    made = memo.get(lambda _: object(), message)
    assert memo.get(lambda _: object(), message) is made
    change(message.additional_kwargs)
    assert memo.get(lambda _: object(), message) is not made
