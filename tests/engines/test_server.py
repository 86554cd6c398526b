"""examples/server.py, through the official client."""

import concurrent.futures
import json
import runpy
import socket
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest
import torch
import uvicorn

from atom_fast import SamplingParams, generate, invariant
from tests.grammar.tokenizing import new_llama
from tests.invariance.models import tiny

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "server.py")
HELLO = [{"role": "user", "content": "Hello"}]


def new_model():
    tokenizer = new_llama()
    tokenizer.chat_template = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    )
    shape = {"vocab_size": len(tokenizer), "eos_token_id": 2, "max_position_embeddings": 512}
    return tiny(dtype=torch.bfloat16, **shape), tokenizer


@pytest.fixture(scope="module")
def served():
    example = runpy.run_path(EXAMPLE)
    engine = example["Engine"](*new_model(), "tiny")
    server = uvicorn.Server(uvicorn.Config(example["create_app"](engine), log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        direct = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=url, api_key="-", max_retries=0, http_client=direct) as client:
            yield client, engine
        server.should_exit = True
        thread.join()


@pytest.fixture
def ask(served):
    def ask(method="create", **options):
        options = {"model": "tiny", "messages": HELLO, "seed": 7, "max_tokens": 20, **options}
        return getattr(served[0].chat.completions, method)(**options)

    return ask


def expected(request, **options):
    model, tokenizer = new_model()
    params = SamplingParams.from_openai({"seed": 7, **request}, tokenizer)
    with invariant(model):
        options = {"max_new_tokens": 20, "count_prompt": True, **options}
        return generate(model, tokenizer, HELLO, params, **options)


def test_32_concurrent_requests_give_what_each_gives_alone(ask):
    def answer(number):
        messages = [{"role": "user", "content": "the ferry " * number}]
        extra = {"dry_multiplier": 0.8} if number % 2 else {"xtc_probability": 0.5}
        options = {"seed": number, "top_p": 0.9, "logprobs": True, "extra_body": extra}
        return ask(messages=messages, **options).choices

    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        together = list(pool.map(answer, range(32)))
    assert together == [answer(number) for number in range(32)]
    assert len({choices[0].message.content for choices in together}) == 32


def test_n_stop_and_logprobs_are_those_of_generate(ask, served):
    sampling = {"temperature": 0.7, "presence_penalty": 0.5}
    stop = expected(sampling)[0].text[8:10]
    wanted = expected(sampling, n=3, stop=stop, logprobs=2)
    found = ask(n=3, stop=stop, logprobs=True, top_logprobs=2, **sampling)
    assert wanted[0].finish_reason == "stop"
    for choice, each in zip(found.choices, wanted, strict=True):
        assert (choice.message.content, choice.finish_reason) == (each.text, each.finish_reason)
        assert [entry.logprob for entry in choice.logprobs.content] == each.logprobs
        tops = [[top.logprob for top in entry.top_logprobs] for entry in choice.logprobs.content]
        assert tops == [list(top.values()) for top in each.top_logprobs]
    assert found.usage.completion_tokens == sum(len(each.tokens) for each in wanted)
    assert found.usage.prompt_tokens == len(wanted[0].prompt_tokens)
    assert [each.id for each in served[0].models.list()] == ["tiny"]


def test_a_stream_adds_up_to_the_answer(ask):
    parts = [{"role": "user", "content": [{"type": "text", "text": x} for x in ("Hel", "lo")]}]
    options = {"n": 2, "logprobs": True}
    whole = ask(**options)
    *chunks, last = ask(
        messages=parts, stream=True, stream_options={"include_usage": True}, **options
    )
    assert last.usage == whole.usage
    for choice in whole.choices:
        own = [each.choices[0] for each in chunks if each.choices[0].index == choice.index]
        assert "".join(each.delta.content for each in own) == choice.message.content
        assert [each.logprobs.content[0] for each in own[1:]] == choice.logprobs.content
        assert [each.finish_reason for each in own[-2:]] == [None, choice.finish_reason]
        assert own[0].delta.role == "assistant"


def test_the_clients_stream_helper_counts_each_token_once(ask):
    options = {"n": 2, "logprobs": True}
    with ask("stream", **options) as stream:
        *_, last = (event.snapshot for event in stream if event.type == "chunk")
    for found, wanted in zip(last.choices, ask(**options).choices, strict=True):
        assert (found.message.content, found.logprobs) == (wanted.message.content, wanted.logprobs)


class Ticket(pydantic.BaseModel):
    deck: Literal["upper", "lower"]
    has_piano: bool


def test_parse_gives_the_model(ask):
    (choice,) = ask("parse", response_format=Ticket, max_tokens=400).choices
    assert isinstance(choice.message.parsed, Ticket)
    (choice,) = ask(response_format={"type": "json_object"}).choices
    assert choice.message.content.startswith("{")


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")  # The client's own.
def test_an_answer_may_be_sent_back_as_the_client_gave_it(ask):
    message = ask("parse", response_format=Ticket, max_tokens=400).choices[0].message
    plain = {"role": "assistant", "content": message.content}
    found, wanted = (ask(messages=[*HELLO, each, *HELLO]) for each in (message, plain))
    assert (found.choices, found.usage) == (wanted.choices, wanted.usage)


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"extra_body": {"typical_p": 0.5}}, "typical_p"),
        ({"messages": IMAGE}, "messages.0.content"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hello"]}, "messages.0: .*expected an object"),
        ({"messages": [{"role": "system", "content": "Be brief"}, *HELLO]}, "no system role"),
        ({"messages": [{"role": "user", "content": "x " * 600}]}, "the context holds 512"),
        ({"model": "other"}, "tiny"),
        ({"n": 33}, "n: "),
        ({"top_p": 2}, "top_p"),
        ({"logit_bias": {"9999": 1}}, "logit_bias"),
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, "schema"),
        ({"extra_body": {"allowed_token_ids": [2], "min_tokens": 1}}, "no allowed token"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_is_not_served_is_refused_by_name(ask, options, cause, stream):
    with pytest.raises(openai.BadRequestError, match=cause):
        ask(stream=stream, **options)
    assert ask(max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize(
    ("body", "host", "status"),
    [(b" " * (2**20 + 1), "localhost", 413), (b"[" * 10**5, "localhost", 400), (b"", "other", 400)],
    ids=["large", "deep", "another host"],
)
def test_requests_are_bounded_and_local(served, body, host, status):
    body = body or json.dumps({"model": "tiny", "messages": HELLO, "max_tokens": 1}).encode()
    request = urllib.request.Request(f"{served[0].base_url}chat/completions", body, {"Host": host})
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    assert refusal.value.status == status


def test_a_client_that_leaves_frees_its_rows(ask, served, monkeypatch):
    engine, cancelled = served[1], []
    cancel = engine.manager.cancel_request
    monkeypatch.setattr(engine.manager, "cancel_request", lambda x: cancelled.append(cancel(x)))
    with ask(stream=True, n=2, max_tokens=480, logit_bias={"2": -100}) as chunks:
        next(chunks)
    deadline = time.monotonic() + 60
    while len(cancelled) < 2 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert (len(cancelled), engine.queues) == (2, {})


def test_the_program_listens_on_loopback_alone(monkeypatch, tmp_path):
    for each in new_model():
        each.save_pretrained(tmp_path)
    calls = []
    monkeypatch.setattr(uvicorn, "run", lambda _, **options: calls.append(options))
    monkeypatch.setattr("sys.argv", ["server.py", str(tmp_path), "8123"])
    runpy.run_path(EXAMPLE, run_name="__main__")
    assert [(each["host"], each["port"]) for each in calls] == [("127.0.0.1", 8123)]
