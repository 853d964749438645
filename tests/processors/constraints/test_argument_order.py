"""A call's arguments come in any order, with the required ones present and none twice."""

import json
import random
import re
from itertools import permutations
from types import SimpleNamespace

import jsonschema
import pytest
import xgrammar

from support.conversations import tool
from support.models import constrained, served
from support.walks import Walker, accepts_deferred
from tokenlane.commands.parse import replay
from tokenlane.engine.grammar.compilation.lowering import Refused
from tokenlane.pipeline import registry
from tokenlane.pipeline.constraint import Constraint
from tokenlane.pipeline.request import ToolCall
from tokenlane.processors.constraints.argument_order import in_any_order
from tokenlane.processors.formats.detection import find_format
from tokenlane.processors.formats.grammar import sequence
from tokenlane.processors.formats.parameters import parameter_list
from tokenlane.processors.formats.tool_format import ToolFormat

FORMATS = [name for name in registry.installed(registry.FORMATS) if "think" not in name]
NOTATIONS = ["hermes", "gemma4", "pythonic", "qwen3_coder"]
DIGIT = {"enum": [1]}


def record(keys, required=(), **more):
    properties = dict.fromkeys(keys, DIGIT) if isinstance(keys, list) else keys
    return {"type": "object", "properties": properties, "required": [*required], **more}


def numbered(count):
    return [f"k{number:03}" for number in range(count)]


def asking(smol, name, schema, *others, strict=False, **fields):
    reasoning = {"format": "harmony" if name == "harmony" else "none"}
    chain = ["detokenize", {"split_reasoning": reasoning}, {"parse_tools": {"format": name}}]
    function = {"name": "f", "parameters": schema, "strict": strict}
    tools = [{"type": "function", "function": function}, *others]
    fields = {"tool_choice": "required", "parallel_tool_calls": False} | fields
    return constrained(served(smol, output=chain), tools=tools, **fields)


def walking(grammar):
    constraint = Constraint(grammars=(json.dumps(grammar).encode(),), param="")
    return Walker(SimpleNamespace(constraint=constraint))


def written(name, arguments, keys=()):
    """`keys` replace `slot0` and so on, since a writer may sort keys and cannot repeat one."""
    call = ToolCall(id="a1B2c3D4e", name="f", arguments=arguments)
    text = str(find_format(name, ToolFormat).layouts[0].write([call]))
    text = re.sub(r"slot(\d+)", lambda slot: keys[int(slot[1])], text)
    return text.replace("'", '"')  # Objects among Python's keywords are JSON.


def slots(keys):
    return {f"slot{place:03}": 1 for place in range(len(keys))}


def call_of(name, keys):
    return written(name, slots(keys), keys)


def without_repeats(pairs):
    assert len(dict(pairs)) == len(pairs), pairs
    return dict(pairs)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_every_order_is_allowed_but_no_missing_or_repeated_key(smol, name, strict):
    keys = ["path", "offset", "limit", "path_2"]
    walker = Walker(asking(smol, name, record(keys, ["path", "limit"]), strict=strict))
    for length in range(5):
        for order in permutations(keys, length):
            assert walker.accepts(call_of(name, order)) == ({"path", "limit"} <= {*order}), order
            assert not any(walker.accepts(call_of(name, [*order, key])) for key in order)


@pytest.mark.parametrize("name", FORMATS)
def test_nested_objects_take_any_order(smol, name):
    row = {"$ref": "#/$defs/Row"}
    schema = record({"one": row, "rows": {"type": "array", "items": row}})
    walker = Walker(asking(smol, name, schema | {"$defs": {"Row": record([*"abc"], "b")}}))
    for keys in ["cba", "bca", "b", "ca", "bab", ""]:
        for arguments in ({"one": slots(keys)}, {"rows": [slots(keys)] * 2}):
            assert walker.accepts(written(name, arguments, keys)) == (keys in ("cba", "bca", "b"))


@pytest.mark.parametrize(("count", "required"), [(6, 0), (10, 3), (20, 2), (30, 9), (14, 14)])
@pytest.mark.parametrize("name", NOTATIONS)
def test_random_walks_are_valid_and_repeat_no_key(smol, name, count, required):
    keys, rng = numbered(count), random.Random(count)
    inner = record([*"abc"], "b")
    schema = record(dict.fromkeys(keys, DIGIT) | {keys[1]: inner}, rng.sample(keys, required))
    request, orders = asking(smol, name, schema), []
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    for text in Walker(request).walks(rng, 30):
        (call,) = replay({"output": text, "tool_format": name, "tools": tools})["tool_calls"]
        arguments = json.loads(call["arguments"], object_pairs_hook=without_repeats)
        jsonschema.validate(arguments, schema)
        orders.append(list(arguments))
    assert any(order != sorted(order) for order in orders)


@pytest.mark.parametrize("name", NOTATIONS)
def test_ten_keys_take_every_order(smol, name):
    keys, rng = numbered(10), random.Random(0)
    walker = Walker(asking(smol, name, record(keys, keys[::3])))
    assert all(walker.accepts(call_of(name, rng.sample(keys, 10))) for _ in range(50))


@pytest.mark.parametrize(
    ("count", "required", "free"), [(11, 0, 4), (27, 2, 4), (32, 7, 4), (50, 5, 3), (100, 1, 3)]
)
@pytest.mark.parametrize("name", NOTATIONS)
def test_of_many_keys_a_few_optional_ones_take_every_order(smol, name, count, required, free):
    keys, rng = numbered(count), random.Random(0)
    needed = rng.sample(keys, required)
    others = [key for key in keys if key not in needed]
    walker = Walker(asking(smol, name, record(keys, needed)))
    assert walker.accepts(call_of(name, keys))
    for _ in range(100):
        first, some = rng.sample(needed, required), rng.sample(others, free)
        assert walker.accepts(call_of(name, first + some))
        assert walker.accepts(call_of(name, some + first))
        assert not walker.accepts(call_of(name, first + some + [rng.choice(first + some)]))
        assert not (first and walker.accepts(call_of(name, first[1:] + some)))


@pytest.mark.parametrize("name", ["hermes", "gemma4"])
@pytest.mark.parametrize(
    ("more", "allowed", "barred"),
    [
        ({"additionalProperties": True}, ["", "x", "xbyaz", "cxya"], ["axa", "bb"]),
        ({"additionalProperties": True, "required": ["b"]}, ["xcyb", "bx"], ["", "x", "xa"]),
        ({"minProperties": 1}, ["c", "cba"], [""]),
        ({"minProperties": 2}, ["ca", "cba"], ["", "c"]),
        ({"maxProperties": 2, "required": ["a"]}, ["a", "ca"], ["cb", "cba"]),
        ({"maxProperties": 2, "additionalProperties": True}, ["ab", "cx"], ["abx"]),
        ({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, ["ca", "cb"], ["c", "aba"]),
    ],
)
def test_an_objects_other_rules_still_hold(smol, name, more, allowed, barred):
    walker = Walker(asking(smol, name, record([*"abc"]) | more))
    assert [x for x in allowed + barred if walker.accepts(call_of(name, x))] == allowed


def test_keys_may_look_like_a_grammars_own_text(smol):
    keys = ["~0", 'a") | ("b', "x-any-order", "properties", "é\\", "root ::= x"]
    walker = Walker(asking(smol, "hermes", record(keys, keys)))
    assert walker.accepts(written("hermes", dict.fromkeys(reversed(keys), 1)))
    assert not walker.accepts(written("hermes", dict.fromkeys(keys[1:], 1)))


def test_a_class_that_begins_with_a_caret_is_not_negated(smol):
    schema = record({"a": {"type": "string", "pattern": "^[_^]$"}, "b": DIGIT})
    walker = Walker(asking(smol, "gemma4", schema))
    assert [walker.accepts(written("gemma4", {"a": x})) for x in "^_x"] == [True, True, False]


def test_an_object_may_hold_itself_but_not_for_ever(smol):
    node = {"a": DIGIT, "next": {"$ref": "#"}}
    walker = Walker(asking(smol, "hermes", record(node, "a")))
    assert walker.accepts(written("hermes", {"next": {"next": {"a": 1}, "a": 1}, "a": 1}))
    assert not walker.accepts(written("hermes", {"next": {}, "a": 1}))
    with pytest.raises(Refused, match="can never end"):
        Walker(asking(smol, "hermes", record(node, node)))


def test_compact_json_takes_any_order(smol):
    options = {"json": {"const": 1}, "disable_any_whitespace": True}
    walker = Walker(asking(smol, "hermes", record([*"ab"], "a"), structured_outputs=options))
    call = '<tool_call>\n{"name": "f", "arguments": %s}\n</tool_call>'
    assert walker.accepts(call % '{"b":1,"a":1}')
    assert not any(walker.accepts(call % x) for x in ("{}", '{"b":1, "a":1}'))


@pytest.mark.parametrize("name", NOTATIONS)
def test_a_long_list_narrows_only_a_grammar_that_takes_all_tools_at_once(smol, name):
    keys = numbered(8)
    others = [tool(f"g{n}", **dict.fromkeys(keys, DIGIT)) for n in range(30)]
    request = asking(smol, name, record(keys, keys), *others)
    whole, mixed = Walker(request), call_of(name, keys[::2] + keys[1::2])
    assert accepts_deferred(request, mixed)[0] and not whole.accepts(mixed)
    assert whole.accepts(call_of(name, keys)) and whole.accepts(call_of(name, keys[::-1]))


def test_a_list_inside_a_list_has_its_own_order():
    def member(name, values):
        inner = parameter_list(values[0], member, ",") if "properties" in values[0] else None
        return sequence(name, "(", inner, ")")

    (schema,) = in_any_order([record({"a": record([*"xy"], "x"), "b": DIGIT}, "a")])
    grammar = parameter_list(schema, member, ",")
    walker = walking(grammar)
    assert walker.accepts("b(),a(y(),x())") and not walker.accepts("b(),a(y())")
    # To an executor that does not know the notes, it is a grammar in the schema's order.
    plain = xgrammar.Grammar.from_structural_tag({"type": "structural_tag", "format": grammar})
    walker = walking({"type": "grammar", "grammar": str(plain)})
    assert walker.accepts("a(x(),y()),b()") and not walker.accepts("b(),a(x())")


def test_a_response_format_keeps_the_schemas_order(smol):
    wanted = {"type": "json_schema", "json_schema": {"name": "r", "schema": record([*"ab"])}}
    walker = Walker(
        asking(smol, "hermes", record([*"ab"]), tool_choice="auto", response_format=wanted)
    )
    assert walker.accepts('{"a": 1, "b": 1}') and not walker.accepts('{"b": 1, "a": 1}')
