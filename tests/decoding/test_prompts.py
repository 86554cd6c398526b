"""The ids that texts and chats become."""

import copy

import pytest

from atom_fast import generate
from atom_fast._adapters import plain_tokenizers
from atom_fast._adapters.drivers import driver_of
from atom_fast.decoding._prompts import encode_prompts
from tests.decoding.test_custom_generate import tiny
from tests.decoding.test_options import Stateful
from tests.grammar.tokenizing import new_llama

EACH = "{{ bos_token }}{% for m in messages %}{{ m.role }}: BODY {% endfor %}"
STRINGS = EACH.replace("BODY", "{{ '' + m.content }}")
PARTS = EACH.replace("BODY", "{% for part in m.content %}{{ part.text }}{% endfor %}")
CALLS = EACH.replace("BODY", "{{ m.content }}{% for c in m.tool_calls %}{{ CALL }}{% endfor %}")
ONCE = "c.function.arguments | tojson"


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = new_llama()
    tokenizer.add_bos_token = True
    return tokenizer


def ids(tokenizer, prompt, template=STRINGS):
    tokenizer.chat_template = template
    (encoded,) = encode_prompts(driver_of(Stateful()), tokenizer, prompt)
    return encoded.ids


def user(content):
    return [{"role": "user", "content": content}]


def calling(arguments):
    call = {"type": "function", "function": {"name": "tide", "arguments": arguments}}
    return [{"role": "assistant", "content": None, "tool_calls": [call]}, *user("no")]


def test_a_rendered_chat_has_one_bos(tokenizer):
    chat, bos = ids(tokenizer, user("the cat")), tokenizer.bos_token_id
    assert ids(tokenizer, tokenizer.apply_chat_template(user("the cat"), tokenize=False)) == chat
    assert plain_tokenizers.prompt_ids(tokenizer, "<s>a").count(bos) == 1
    texts = ["", "a", "<s>", "<s>a", "<s><s>a", "a<s>"]
    assert [ids(tokenizer, text).count(bos) for text in texts] == [1, 1, 1, 1, 2, 2]


@pytest.mark.parametrize("template", [STRINGS, PARTS], ids=["strings", "parts"])
def test_text_parts_give_the_prompt_of_a_string(tokenizer, template):
    parts = [{"type": "text", "text": "the "}, {"type": "input_text", "text": "c"}, "at"]
    expected = ids(tokenizer, "<s>user: the cat ")
    assert ids(tokenizer, user(parts), template) == expected
    assert ids(tokenizer, user("the cat"), template) == expected


@pytest.mark.parametrize("call", [ONCE, "'' + c.function.arguments"])
def test_arguments_as_json_text_are_encoded_once(tokenizer, call):
    chat = calling('{"port": "Cork"}')
    before, found = copy.deepcopy(chat), ids(tokenizer, chat, CALLS.replace("CALL", call))
    assert found == ids(tokenizer, calling({"port": "Cork"}), CALLS.replace("CALL", ONCE))
    assert chat == before


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        (user([{"type": "image_url", "image_url": "x"}]), "message 0 has the part .*image_url"),
        (user([{"type": "text"}]), "only text reaches the model"),
        (calling("{port"), "tool call 'tide' are not JSON"),
    ],
)
def test_what_would_be_lost_is_refused(tokenizer, chat, message):
    with pytest.raises(ValueError, match=message):
        ids(tokenizer, chat)


OPTIONAL = STRINGS + (
    "{{ tools | tojson }} documents {{ messages[0].effort }}"
    "{% generation %}{% if enable_thinking is false %}no{% endif %}{% endgeneration %}"
)
TOOLS = [{"type": "function", "function": {"name": "tide"}}]


def read_with(tokenizer, prompts, options, template=OPTIONAL):
    tokenizer.chat_template = template
    model = tiny(vocab_size=len(tokenizer))
    found = generate(model, tokenizer, prompts, max_new_tokens=1, chat_options=options)
    return [tokenizer.decode(each.prompt_tokens) for each in found]


def test_chat_options_reach_the_template(tokenizer):
    options = {"tools": TOOLS, "enable_thinking": False}
    chat, text = read_with(tokenizer, [user("a"), "a"], options)
    assert chat.endswith('"tide"}}] documents no')
    assert "tide" not in text
    by_name = {"default": STRINGS, "tool_use": OPTIONAL}
    assert read_with(tokenizer, user("a"), options, by_name) == [chat]
    assert read_with(tokenizer, user("a"), {**options, "chat_template": OPTIONAL}, None) == [chat]


@pytest.mark.parametrize(
    ("prompts", "options", "cause"),
    [
        (user("a"), {"tokenize": True, "return_tensors": "pt"}, "set return_tensors, tokenize"),
        (user("a"), {"add_generation_prompt": False}, "set add_generation_prompt"),
        (user("a"), {"messages": user("b")}, "set messages"),
        (user("a"), {"thinking": False}, "never reads thinking"),
        (user("a"), {"documents": [{}], "effort": 1}, "never reads documents, effort"),
        (user("a"), TOOLS, "must be a dict, not list"),
        (["a", [1]], {"tools": TOOLS}, "no prompt is a list of messages"),
        ({"input_ids": [1]}, {"tools": TOOLS}, "no prompt is a list of messages"),
    ],
)
def test_chat_options_that_would_be_lost_are_refused(tokenizer, prompts, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        read_with(tokenizer, prompts, options)
