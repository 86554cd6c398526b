"""Chats in the shapes of public datasets."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.corpus.support import ROOT, assert_holds, build, csv_text, refusal, write, write_arrow

pytestmark = pytest.mark.filterwarnings("error")

HI = {"role": "user", "content": "Hi"}
CALL = {"name": "tide", "arguments": '{"port": "Sète"}'}
USE = {"type": "tool_use", "id": "1", "name": "tide", "input": {"port": "Sète"}}
CALLED = 'assistant (tool call): tide({"port": "Sète"})'


def assistant(content=None, **rest):
    return {"role": "assistant", "content": content, **rest}


CHATS = {
    "sharegpt": (
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]},
        "human: Hi\ngpt: Yes",
    ),
    "beside a null text": ({"text": None, "conversation": [HI]}, "user: Hi"),
    "beside an empty text": ({"text": "", "conversations": [HI]}, "user: Hi"),
    "beside an empty chat": ({"messages": [], "conversations": [HI]}, "user: Hi"),
    "another case beside an empty text": ({"text": "", "Content": "real"}, "real"),
    **{
        name: ({name: "S", "messages": [HI]}, "system: S\nuser: Hi")
        for name in ("System", "SYSTEM", "system_message", "systemPrompt")
    },
    "strings": ({"conversations": ["Hi", "Yes"]}, "Hi\nYes"),
    "system": ({"system": "Be brief.", "messages": [HI]}, "system: Be brief.\nuser: Hi"),
    "system in parts": (
        {"messages": [HI], "system": [{"type": "text", "text": "a"}]},
        "system: a\nuser: Hi",
    ),
    "system twice": (
        {"system": "a", "messages": [{"role": "system", "content": "a"}, HI]},
        "system: a\nuser: Hi",
    ),
    "no system": ({"system": None, "tools": [], "messages": [HI]}, "user: Hi"),
    "tools": (
        {"tools": [{"name": "tide"}], "messages": [HI]},
        'tools: [{"name": "tide"}]\nuser: Hi',
    ),
    "reasoning": (
        {"messages": [assistant("4", reasoning_content="2+2")]},
        "assistant (reasoning): 2+2\nassistant: 4",
    ),
    "a bare call": (
        {
            "messages": [
                assistant(tool_calls=[{"id": "1", "type": "function", "function": CALL}]),
                {"role": "tool", "tool_call_id": "1", "content": "low"},
            ]
        },
        f"{CALLED}\ntool: low",
    ),
    "words and a call": (
        {"messages": [assistant("Wait.", function_call=CALL)]},
        f"assistant: Wait.\n{CALLED}",
    ),
    "blocks": (
        {
            "messages": [
                assistant([{"type": "thinking", "thinking": "Hm", "signature": "x"}, USE]),
                {
                    "role": "user",
                    "content": [
                        {"type": "tool_result", "content": [{"type": "text", "text": "low"}]},
                        {"type": "text", "text": "So?"},
                        {"type": "text", "text": "Well?"},
                    ],
                },
            ]
        },
        f"assistant (reasoning): Hm\n{CALLED}\nuser (tool result): low\nuser: So?\nWell?",
    ),
    "roles as types": (
        {"messages": [{"type": "human", "content": "Hi"}, {"type": "ai", "content": "Yes"}]},
        "human: Hi\nai: Yes",
    ),
    "a type and a text": ({"messages": [{"type": "customer", "text": "Hi"}]}, "customer: Hi"),
    "a type and data": (
        {"messages": [{"type": "human", "data": {"content": "Hi", "type": "human"}}]},
        "human: Hi",
    ),
    "speakers": ({"messages": [{"speaker": "Al", "text": "Hi"}]}, "Al: Hi"),
    "text under another key": (
        {"messages": [assistant("4", critique="That is quite right.")]},
        "assistant: 4\nassistant (critique): That is quite right.",
    ),
    "text in another part": (
        {"messages": [assistant([{"type": "document", "source": {"data": "The tide is low."}}])]},
        "assistant (document): The tide is low.",
    ),
    "labels beside it": (
        {"id": "7", "category": "Open QA", "prompt_id": "f" * 64, "score": 2.5, "messages": [HI]},
        "user: Hi",
    ),
    "text that it holds": (
        {
            "prompt": "Hi",
            "context": "the tide is low",
            "chosen": [HI],
            "messages": [HI, assistant("Wait, the tide is low.")],
        },
        "user: Hi\nassistant: Wait, the tide is low.",
    ),
    "messages as JSON": ({"messages": [json.dumps(HI)] * 2}, "user: Hi\nuser: Hi"),
    "a refusal": ({"messages": [assistant(refusal="No.")]}, "assistant: No."),
    "nothing said": ({"messages": [assistant("", weight=0), HI]}, "assistant: \nuser: Hi"),
    "a result that is an object": (
        {"messages": [{"role": "tool", "content": {"level": 2}}]},
        'tool: {"level": 2}',
    ),
}


@pytest.mark.parametrize("case", CHATS)
def test_the_text_of_a_chat(case):
    record, text = CHATS[case]
    write("in/a.jsonl", json.dumps(record))
    pq.write_table(pa.Table.from_pylist([record]), "in/b.parquet")
    write_arrow("in/c.arrow", pa.Table.from_pylist([record]))
    build("in")
    assert_holds([text] * 3)


def test_the_example_of_the_manual():
    page = (ROOT / "docs/corpus.md").read_text("utf-8")
    record, text = re.search(r"(?s)```json\n(.*?)```.*?```text\n(.*?)\n```", page).groups()
    build(write("a.json", record))
    assert_holds([text])


def test_what_is_left_out_is_named():
    parts = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "Hi"}]
    write("a.jsonl", json.dumps({"messages": [{"role": "user", "name": "Al", "content": parts}]}))
    with pytest.warns(UserWarning, match="parts of type 'image_url', the key 'name'$"):
        build("a.jsonl")
    assert_holds(["user: Hi"])


def test_a_message_with_no_known_content():
    write("a.jsonl", json.dumps({"messages": [{"role": "user", "utterance": "Hi"}]}))
    assert "'utterance'" in refusal("a.jsonl")


@pytest.mark.parametrize(
    ("field", "text"),
    [
        ("chosen", "system: s\nuser: Hi"),
        (["system", "chosen"], "s\nuser: Hi"),
        (["chosen", "rejected"], "system: s\nuser: Hi\nassistant: No"),
    ],
)
def test_a_named_chat_has_its_system_prompt_once(field, text):
    record = {"system": "s", "chosen": [HI], "rejected": [assistant("No")]}
    build(write("a.jsonl", json.dumps(record)), field=field)
    assert_holds([text])


def test_rows_of_text_and_rows_of_chat_in_one_table():
    pq.write_table(pa.table({"text": ["a", None], "conversations": [None, [HI]]}), "a.parquet")
    build("a.parquet")
    assert_holds(["a", "user: Hi"])


@pytest.mark.skipif(not hasattr(pa, "json_"), reason="needs pyarrow 19")
def test_messages_that_are_stored_as_json():
    messages = pa.array([json.dumps(HI), json.dumps(assistant([USE]))], pa.json_())
    column = pa.ListArray.from_arrays([0, 2], messages)
    build(write_arrow("a.arrow", pa.table({"messages": column})))
    assert_holds([f"user: Hi\n{CALLED}"])


@pytest.mark.parametrize("other", ["c2", 2, [2]])
@pytest.mark.parametrize("text", [None, ""])
def test_the_id_of_a_conversation_is_no_text(text, other):
    records = [{"text": each, "conversation": other} for each in (text, "a")]
    write("in/a.jsonl", "\n".join(map(json.dumps, records)))
    pq.write_table(pa.Table.from_pylist(records), "in/b.parquet")
    assert build("in").counts["empty"] == 2
    assert_holds(["a", "a"])


def test_a_column_that_is_not_needed_may_hold_any_bytes():
    pq.write_table(pa.table({"text": ["a", ""], "Content": [b"\xff", b"b"]}), "a.parquet")
    build("a.parquet")
    assert_holds(["a", "b"])


def saved(record, suffix):
    name = f"a.{suffix}"
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist([record]), name)
    elif suffix == "arrow":
        write_arrow(name, pa.Table.from_pylist([record]))
    elif suffix == "csv":
        cells = [each if isinstance(each, str) else json.dumps(each) for each in record.values()]
        write(name, csv_text([record, cells]))
    else:
        write(name, json.dumps(record))
    return name


every_format = pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet", "arrow"])


@every_format
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("response", "Yes"),
        ("Prompt", "Hello"),
        ("finalAnswer", "H"),
        ("answer", 4),
        ("chosen", [assistant("Yes")]),
        ("answer", True),
        ("context", ["Tides"]),
        ("context", {"port": "Oban"}),
        ("responses", [{"final": {"city": "Oban"}}]),
        ("verdict", "The ferry may not sail."),
        ("extra", {"note": "今天潮水很低，渡轮不能开。"}),
    ],
)
def test_text_beside_a_chat_is_named(name, value, suffix):
    source = saved({"messages": [HI], name: value}, suffix)
    assert re.search(f"'{name}' holds text.*--field messages --field {name}", refusal(source))
    build(source, field="messages")
    assert_holds(["user: Hi"])


@every_format
def test_text_beside_a_chat_may_be_joined(suffix):
    build(saved({"messages": [HI], "response": "Yes"}, suffix), field=["messages", "response"])
    assert_holds(["user: Hi\nYes"])


@pytest.mark.parametrize("value", [4, True, {"port": "Oban"}, [4], [{"port": "Oban"}]])
def test_a_field_that_cannot_be_joined_is_said_to_need_a_string(value):
    assert "once it is stored as a string" in refusal(
        saved({"messages": [HI], "answer": value}, "jsonl")
    )


def test_flags_and_labels_beside_a_chat_are_no_text():
    flags = {"has_answer": True, "chosen": True, "extra": {"port": "Oban"}}
    build(saved({"messages": [HI], "prompt": [{**HI, "lang": "en"}], **flags}, "jsonl"))
    assert_holds(["user: Hi"])


@every_format
def test_a_chat_beside_a_text_is_named(suffix):
    assert "'conversations'" in refusal(saved({"text": "a", "conversations": [HI]}, suffix))


@every_format
@pytest.mark.parametrize(
    ("name", "spelled"),
    [
        ("messages", json.dumps([HI], indent=1)),
        ("conversations", repr([HI])),
        ("text", json.dumps([HI])),
        ("content", json.dumps({"messages": [HI]})),
    ],
)
def test_a_chat_that_is_stored_as_a_string(name, spelled, suffix):
    build(saved({"system": "S", name: spelled}, suffix))
    assert_holds(["system: S\nuser: Hi"])


@pytest.mark.parametrize("text", ['[{"type": "p", "content": "a"}]', '[{"role": "x"}] is JSON'])
def test_other_json_in_a_text_stays_text(text):
    build(saved({"text": text}, "jsonl"))
    assert_holds([text])


def test_a_stored_chat_that_was_cut_short():
    assert "not valid JSON" in refusal(saved({"messages": json.dumps([HI])[:-3]}, "csv"))
