"""JSON that is read and written in parts is the same as in one call."""

import json
import random

import msgspec
import pytest

from tokenlane.apis.http import long_decoding
from tokenlane.apis.http.long_json import LongArray, json_pieces, mapped
from tokenlane.apis.http.sse import json_line, sse, sse_pieces
from tokenlane.apis.http.surrogates import decode_json

TEXTS = ["", "a", '"', "\\", '\\"', "[{,", "}]", ":", "é\u2028", "\0", "\\\\,"]


def value(chance, depth=0):
    size = chance.randrange(7)
    match chance.randrange(2 if depth == 0 else 4) if depth < 4 else 3:
        case 0:
            return [value(chance, depth + 1) for _ in range(size)]
        case 1:
            return {chance.choice(TEXTS): value(chance, depth + 1) for _ in range(size)}
    return chance.choice([*TEXTS, 1, -2.5, None, True])


@pytest.fixture
def tiny_parts(monkeypatch):
    for name, size in (("_MARKS_AT_ONCE", 4), ("_SURELY_SHORT", 0), ("_SCANNED_AT_ONCE", 13)):
        monkeypatch.setattr(long_decoding, name, size)


def test_decoding_in_parts_gives_the_same_value_in_the_same_order(tiny_parts):
    chance = random.Random(0)
    for _ in range(150):
        text = json.dumps(value(chance), indent=chance.choice([None, 1]))
        assert json.dumps(decode_json(f" {text}\n")) == json.dumps(json.loads(text))
    assert decode_json('{"a":[1,2,3,4,5,6],"b":"\\ud83d","a":0}') == {"a": 0, "b": "\ufffd"}
    assert decode_json('",,,,,,,["') == ",,,,,,,["


@pytest.mark.parametrize(
    "text", ["[1,2,3,4,5,6,]", "[1,2,3,4,5,6}", "[1,2,3,4,5,6] 7", '[1,2,3,4,5,"']
)
def test_a_fault_in_long_json_is_found_at_the_same_byte(tiny_parts, text):
    with pytest.raises(msgspec.DecodeError) as whole:
        msgspec.json.decode(text)
    with pytest.raises(msgspec.DecodeError) as in_parts:
        decode_json(text)
    assert str(in_parts.value) == str(whole.value)


def test_no_one_call_builds_much_of_a_long_body(monkeypatch):
    sizes, decode = [], msgspec.json.decode

    def counting(data, **options):
        if not options:
            sizes.append(len(data))
        return decode(data, **options)

    monkeypatch.setattr(msgspec.json, "decode", counting)
    body = {"a": {"b": [[1]] * 200_000}}
    assert decode_json(data := msgspec.json.encode(body)) == body
    assert max(sizes) < len(data) / 20


def test_long_arrays_are_written_as_arrays(monkeypatch):
    monkeypatch.setattr("tokenlane.apis.http.sse._ESCAPED_AT_ONCE", 1)
    inner = LongArray(lambda: [[], [1, "\0\u2028"], [], [[2]]])
    long = {"a": mapped([1, 2], lambda x: {"x": x, "inner": inner}), "b": LongArray(list)}
    plain = {"a": [{"x": x, "inner": [1, "\0\u2028", [2]]} for x in (1, 2)], "b": []}
    assert b"".join(json_pieces(long)) == msgspec.json.encode(plain)
    assert b"".join(sse_pieces(long)) == sse(plain) == b"data: %b\n\n" % json_line(plain)
    assert len(json_line(plain).decode().splitlines()) == 1
