import json
import math
import random
from uuid import uuid4

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepstore._util.sql_copy import LARGEST_COPY, LONGEST_STRING, copy_for_sql
from stepstore._util.text import escape_id, unescape_id
from stepstore.errors import ClaimError
from stepstore.storage_driver import chains, diff
from stepstore.storage_driver.claims import Claim

any_text = st.text(st.characters() | st.sampled_from("\x00\ud83d\\u0x\x1b"))
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | any_text,
    lambda children: st.lists(children) | st.dictionaries(any_text, children),
    max_leaves=12,
)


@given(st.lists(st.binary(), max_size=4), st.binary(), st.data())
def test_a_delta_decodes_to_its_content(bases, new, data):
    pieces = data.draw(st.lists(st.sampled_from([*bases, new]), max_size=6))
    content = b"".join(pieces)
    assert diff.decode(diff.encode(content, bases), bases, len(content)) == content


LARGE_BASE = random.Random(0).randbytes(700_000)


@given(st.integers(0, 700_000), st.integers(0, 700_000), st.binary(), st.binary(max_size=70))
def test_an_edit_anywhere_in_a_large_value_decodes(start, removed, new, head):
    content = LARGE_BASE[:start] + new + LARGE_BASE[start + removed :]
    content = head + content[len(head) :]
    body = diff.encode(content, [LARGE_BASE, b"a part"])
    assert diff.decode(body, [LARGE_BASE, b"a part"], len(content)) == content
    assert len(body) < len(new) + 2000


@pytest.mark.parametrize("bases", [[], [LARGE_BASE[:300_000]]], ids=["no base", "short base"])
def test_a_body_that_shares_more_than_its_base_holds_is_refused(bases):
    with pytest.raises(ValueError, match="shares more"):
        diff.decode(diff.encode(LARGE_BASE, [LARGE_BASE]), bases, len(LARGE_BASE))


@given(st.binary(), st.lists(st.binary(), max_size=2), st.integers(0, 100))
def test_any_bytes_decode_to_the_stated_size_or_raise(body, bases, size):
    try:
        content = diff.decode(b"\x28\xb5\x2f\xfd" + body, bases, size)
    except ValueError:
        return
    assert len(content) == size


@given(st.lists(st.tuples(st.integers(1, 10**7), st.integers(0, 10**6)), max_size=200))
def test_no_line_of_versions_is_too_much_work_to_read(steps):
    previous = None
    for size, part_size in steps:
        parts = [chains.DiffChain(uuid4(), part_size)] if part_size else []
        previous = chains.plan(uuid4(), size, previous, parts)
        assert previous.cost <= 32 * size + 2**20


def test_the_depth_of_a_line_grows_with_its_logarithm():
    shape = None
    for _ in range(5000):
        shape = chains.plan(uuid4(), 1000, shape, [])
        digits = math.ceil(math.log(5000, chains.RADIX))
        assert len(list(shape.versions())) <= 1 + digits * (chains.RADIX - 1)


@given(st.from_regex("[0-9a-f]{8}", fullmatch=True), st.uuids(), st.booleans())
def test_a_claim_survives_its_stored_form(store, blob, encoded):
    claim = Claim(store, blob, encoded)
    assert Claim.from_data(claim.to_data()) == claim


@given(st.sampled_from(["v", "store", "blob", "encoded"]), st.none() | any_text)
def test_a_changed_claim_is_read_exactly_or_refused(key, value):
    data = {**Claim("0123abcd", uuid4(), True).to_data(), key: value}
    data = {name: text for name, text in data.items() if text is not None}
    try:
        claim = Claim.from_data(data)
    except ClaimError:
        return
    assert claim.to_data() == data


@given(json_values)
def test_the_sql_copy_is_valid_jsonb_and_says_whether_it_differs(value):
    copy = copy_for_sql(value)
    text = json.dumps(copy.value, allow_nan=False, ensure_ascii=False)
    text.encode()  # Fails on a lone surrogate.
    assert "\\u0000" not in text.replace("\\\\", "")
    assert copy.complete == (json.dumps(copy.value) == json.dumps(value))


@pytest.mark.parametrize(
    "value", [["x" * (LONGEST_STRING + 1)], ["é" * LONGEST_STRING], ["x" * 1000] * 10_000]
)
def test_the_sql_copy_of_a_large_value_is_small(value):
    copy = copy_for_sql(value)
    assert not copy.complete
    assert len(json.dumps(copy.value)) < min(2 * LARGEST_COPY, len(json.dumps(value)) / 10)


@given(any_text)
def test_a_listed_id_is_printable_and_reads_back(name):
    assert escape_id(name).isprintable()
    assert unescape_id(escape_id(name)) == name
