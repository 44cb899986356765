"""Converts a node's input under Temporal's plugin, with little work for the messages it had before."""

from functools import partial
from operator import methodcaller
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadConverter

from stepstore._util.message_memo import MessageMemo, is_message

_as_dict = partial(MessageMemo[Any]().get, methodcaller("model_dump"))


def to_payload(converter: PayloadConverter, given: Any, is_default: bool) -> Payload:
    """The same payload as the converter's own. The default one would deep-copy the whole state."""
    if is_default and not isinstance(given, dict):
        given = {**vars(given), "args": [_with_plain_messages(each) for each in given.args]}
    (payload,) = converter.to_payloads([given])
    return payload


def _with_plain_messages(state: Any) -> Any:
    if type(state) is list and state and is_message(state[0]):
        return [_as_dict(item) if is_message(item) else item for item in state]
    if type(state) is dict:
        return {k: _with_plain_messages(v) if type(v) is list else v for k, v in state.items()}
    return state
