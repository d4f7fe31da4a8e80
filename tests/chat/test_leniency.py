"""What a grammar cannot enforce is passed over in a tool that is not strict."""

import re

import pytest

from tests.support.rig import Rig
from tests.support.talk import ask, send, user
from warmturn import RequestError

LOOK_AHEAD = {"type": "string", "pattern": "^(?!-)[a-z-]{1,8}$", "maxLength": 8}
UNENFORCEABLE = {
    "look-ahead": LOOK_AHEAD,
    "back-reference": {"type": "string", "pattern": r"^(a)\1$", "maxLength": 8},
    "nested": {"type": "array", "items": LOOK_AHEAD, "maxItems": 1},
    "unknown type": {"type": "int", "enum": [1, 2]},
    "missing definition": {"type": "boolean", "$ref": "#/$defs/missing"},
    "empty range": {"type": "boolean", "allOf": [{"minimum": 5, "maximum": 1, "type": "integer"}]},
}


@pytest.fixture(scope="module", params=["qwen3", "qwen3_5_nothink"])
def rig(request, talker, template_of):
    rig = Rig(talker, chat_template=template_of(request.param))
    yield rig
    rig.close()


def request(properties, strict=False):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": "branch", "parameters": parameters, "strict": strict}
    return {
        "tools": [{"type": "function", "function": function}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "enable_thinking": False,
    }


@pytest.mark.parametrize("schema", UNENFORCEABLE.values(), ids=UNENFORCEABLE)
def test_call_is_still_forced(rig, schema):
    (call,) = ask(rig, [user("Go.")], **request({"name": schema})).output.calls
    assert (call.name, list(call.arguments)) == ("branch", ["name"])


def test_other_keywords_are_still_enforced(rig):
    properties = {"name": LOOK_AHEAD, "pattern": {"type": "string", "pattern": "^[0-9]{3}$"}}
    (call,) = ask(rig, [user("Go.")], **request(properties)).output.calls
    assert len(call.arguments["name"]) <= 8
    assert re.fullmatch("[0-9]{3}", call.arguments["pattern"])


def test_reference_to_another_argument_is_enforced(rig):
    properties = {"from": {"enum": ["main"]}, "to": {"$ref": "#/properties/from"}}
    (call,) = ask(rig, [user("Go.")], **request(properties, strict=True)).output.calls
    assert call.arguments == {"from": "main", "to": "main"}


def test_strict_tool_is_refused_by_its_name(rig):
    with pytest.raises(RequestError, match="the tool 'branch' cannot be followed"):
        send(rig, [user("Go.")], **request({"name": LOOK_AHEAD}, strict=True))
