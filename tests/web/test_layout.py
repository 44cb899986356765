import re
from datetime import UTC, datetime, timedelta

import pytest
from langchain_core.load import dumpd
from langchain_core.messages import AIMessage

from stepstore.web.outline import outline
from stepstore.web.rendering import templates
from stepstore.web.timeline import Axis

USE = {"type": "tool_use", "id": "c1", "name": "add", "input": {"a": 1}}
FUNCTION = {"id": "c1", "function": {"name": "add", "arguments": '{"a": 1}'}}
LANGCHAIN = AIMessage(
    [{"type": "text", "text": "Hm"}, USE],
    tool_calls=[{"id": "c1", "name": "add", "args": {"a": 1}}],
)


def rendered(value):
    return templates().get_template("outline.html").module.show(outline(value), "download")


def words_of(value):
    return " ".join(re.sub("<[^>]*>", " ", rendered(value)).split())


@pytest.mark.parametrize(
    "form",
    [
        LANGCHAIN.model_dump(),
        dumpd(LANGCHAIN),
        {"role": "assistant", "content": [{"type": "text", "text": "Hm"}, USE]},
        {"role": "assistant", "content": "Hm", "tool_calls": [FUNCTION]},
    ],
)
def test_each_form_of_a_message_reads_alike(form):
    assert words_of(form).startswith("assistant Hm Calls add c1 a 1")


@pytest.mark.parametrize(
    "form",
    [
        {"role": "tool", "tool_call_id": "c1", "content": '{"sum": 2}'},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c1", "content": '{"sum": 2}'}],
        },
        {"type": "function_call_output", "call_id": "c1", "output": '{"sum": 2}'},
    ],
)
def test_each_form_of_a_result_reads_as_a_tools_and_is_formatted(form):
    call = {"type": "function_call", "call_id": "c1", "name": "add", "arguments": '{"a": 1}'}
    assert re.match("assistant Calls add c1 a 1 .*tool answers c1 sum 2", words_of([call, form]))


def test_an_ordinary_answer_is_not_folded():
    text = "A line of an answer.\n" * 300
    assert "<details" not in rendered({"role": "assistant", "content": text})
    assert "<details" in rendered({"role": "tool", "content": text})


def test_values_of_every_shape_give_a_bounded_page():
    deep = "core"
    for _ in range(2000):
        deep = {"role": "user", "content": [deep]}
    wide = [[[["word" * 500] * 200] * 200] * 200] * 200
    talk = [{"role": "user", "content": f"turn {n}."} for n in range(50_000)]
    calls = {"role": "ai", "tool_calls": [None, {"function": 3, "arguments": "{"}] * 5000}
    for value in (deep, wide, talk, calls, {"k" * 10**6: b"\0" * 10**6, "n": 10**9000}):
        assert len(page := rendered(value)) < 1_500_000
        assert "Download all" in page
    assert "turn 49999." in rendered(talk)


def test_control_characters_are_spelled_out():
    assert "a\\x1b[2J\\ud800\\u202e\nb" in rendered("a\x1b[2J\ud800\u202e\nb")


def test_a_long_wait_leaves_room_for_the_steps():
    start = datetime(2026, 1, 1, tzinfo=UTC)
    seconds = [(0, 2), (1, 2), (86_400, 86_402)]
    spans = [tuple(start + timedelta(seconds=s) for s in pair) for pair in seconds]

    first, beside, last = (Axis(spans).bar(span, "completed") for span in spans)

    assert first.width == pytest.approx(last.width, abs=0.02)
    assert first.width > 40
    assert beside.left == pytest.approx(first.width / 2, abs=0.02)
    assert last.left + last.width == pytest.approx(100, abs=0.02)
