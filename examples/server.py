"""An OpenAI-style chat endpoint on transformers' continuous batching. Needs fastapi and uvicorn.

    python examples/server.py HuggingFaceTB/SmolLM2-135M-Instruct 8000

It runs on a CPU under `invariant`, so a seeded request gets the same answer in any company.
It has no keys or quotas, and so it listens only on this machine.
"""

import asyncio
import contextlib
import json
import sys
import threading
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, Literal

import jinja2
import pydantic
import transformers
import uvicorn
from fastapi import FastAPI, Request
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import Field

from atom_fast import SamplingParams, Vocabulary, invariant
from atom_fast.engines.transformers import attach

Json = dict[str, Any]
MAX_BYTES, CONTEXT, CACHE_TOKENS, ROWS = 1 << 20, 4096, 16_384, 32
# `from_openai` reads these. Any other field is refused.
SAMPLING = {
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "min_tokens", "bad_words"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "repeat_last_n"),
    *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n"),
    *("dry_sequence_breakers", "xtc_probability", "xtc_threshold", "top_n_sigma"),
    *("stop_token_ids", "allowed_token_ids", "thinking_token_budget"),
}


class Strict(pydantic.BaseModel, extra="forbid", strict=True):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_empty(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("expected an object")
        return {name: value for name, value in fields.items() if value not in (None, [])}


class Message(Strict):
    role: Literal["system", "user", "assistant"]
    content: str
    parsed: Any = Field(None, exclude=True)  # OpenAI's client sends back what its `parse` added.

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        is_text = isinstance(content, list) and all("text" in part for part in content)
        return "".join(part["text"] for part in content) if is_text else content


class Format(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json = {}

    def grammar(self) -> Any:
        if self.type == "json_schema" and not isinstance(self.json_schema.get("schema"), dict):
            raise ValueError("response_format.json_schema.schema must be an object")
        schemas = {"json_object": {"type": "object"}, "json_schema": self.json_schema.get("schema")}
        return schemas.get(self.type)


class Chat(Strict):
    model: str
    messages: list[Message]
    n: int = Field(1, ge=1, le=ROWS)
    max_tokens: int = Field(CONTEXT, ge=1)
    max_completion_tokens: int = Field(CONTEXT, ge=1)
    stop: str | list[str] = []
    stream: bool = False
    stream_options: dict[Literal["include_usage"], bool] = {}
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    response_format: Format = Format(type="text")
    user: str = ""


class Engine:
    def __init__(self, model: Any, tokenizer: Any, name: str) -> None:
        self.model, self.tokenizer, self.name = model, tokenizer, name
        self.texts = Vocabulary.from_tokenizer(tokenizer).tokens
        self.queues: dict[str, asyncio.Queue[Any]] = {}

    @contextlib.asynccontextmanager
    async def running(self, _: FastAPI) -> AsyncIterator[None]:
        sizes = {"page_size": 64, "num_blocks": CACHE_TOKENS // 64, "max_batch_tokens": 256}
        config = transformers.ContinuousBatchingConfig(max_requests_per_batch=ROWS, **sizes)
        batching = self.model.continuous_batching_context_manager
        with invariant(self.model), batching(continuous_batching_config=config) as self.manager:
            attach(self.manager, self.tokenizer)
            threading.Thread(target=self._forward, args=[asyncio.get_running_loop()]).start()
            yield

    def _forward(self, loop: asyncio.AbstractEventLoop) -> None:
        while (result := self.manager.get_result(timeout=0.1)) or self.manager.is_running():
            if result and (queue := self.queues.get(result.request_id.partition(":")[0])):
                loop.call_soon_threadsafe(queue.put_nowait, result)

    def _submit(self, name: str, chat: Chat, sampling: Json) -> None:
        params = SamplingParams.from_openai(sampling, self.tokenizer)
        messages = [message.model_dump() for message in chat.messages]
        ids = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        context = min(CONTEXT, getattr(self.model.config, "max_position_embeddings", CONTEXT))
        if len(ids) >= context:
            raise ValueError(f"messages has {len(ids):,} tokens, and the context holds {context:,}")
        for index in range(chat.n):
            accepted = self.manager.add_request(
                messages,
                request_id=f"{name}:{index}",
                max_new_tokens=min(chat.max_tokens, chat.max_completion_tokens, context - len(ids)),
                streaming=True,
                params=params,
                count_prompt=True,
                index=index,
                stop=chat.stop,
                grammar=chat.response_format.grammar(),
                logprobs=chat.top_logprobs if chat.logprobs or chat.top_logprobs else None,
            )
            if accepted is None:
                raise RuntimeError("the engine has stopped")

    async def results(self, name: str, chat: Chat, sampling: Json) -> AsyncGenerator[Any, None]:
        """After each token: a completion's index, all that it has, and why it ended if it has."""
        queue = self.queues[name] = asyncio.Queue()
        going = set(range(chat.n))
        try:
            await asyncio.to_thread(self._submit, name, chat, sampling)
            while going:
                result = await queue.get()
                if result.error:
                    raise ValueError(result.error)
                index, completion = int(result.request_id.partition(":")[2]), result.completion
                going -= {index} if result.is_finished() else set()
                yield index, completion, None if index in going else completion.finish_reason
        finally:
            del self.queues[name]
            for index in going:
                self.manager.cancel_request(f"{name}:{index}")

    def logprobs(self, completion: Any, start: int = 0) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            text = self.texts[token] if token < len(self.texts) else None
            shown = text.decode(errors="replace") if text else self.tokenizer.decode([token])
            return {"token": shown, "logprob": max(logprob, -9999), "bytes": text and list(text)}

        if completion.logprobs is None:
            return None
        content = [
            entry(completion.tokens[at], completion.logprobs[at])
            | {"top_logprobs": [entry(*pair) for pair in completion.top_logprobs[at].items()]}
            for at in range(len(completion.tokens))[start:]
        ]
        return {"content": content}


def refusal(error: Exception) -> Json:
    if isinstance(error, pydantic.ValidationError):
        causes = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
        error = ValueError("; ".join(causes[:5]))
    return {"error": {"message": str(error)[:1000], "type": "invalid_request_error"}}


def usage(made: dict[int, Any]) -> Json:
    read, new = len(made[0].prompt_tokens), sum(len(each.tokens) for each in made.values())
    return {"prompt_tokens": read, "completion_tokens": new, "total_tokens": read + new}


async def events(engine: Engine, chat: Chat, head: Json, result: Any, rest: Any) -> Any:
    head, made = {**head, "object": "chat.completion.chunk"}, dict[int, Any]()

    def event(index: int, delta: Json, logprobs: Any = None, reason: str | None = None) -> str:
        choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}
        return f"data: {json.dumps({**head, 'choices': [choice]})}\n\n"

    try:
        for index in range(chat.n):  # No token yet: OpenAI's client would count it twice.
            yield event(index, {"role": "assistant", "content": ""})
        while result:
            index, completion, reason = result
            delta = {"content": completion.text[len(made[index].text) if index in made else 0 :]}
            made[index] = completion
            yield event(index, delta, engine.logprobs(completion, -1), reason)
            result = await anext(rest, None)
        if chat.stream_options.get("include_usage"):
            yield f"data: {json.dumps({**head, 'choices': [], 'usage': usage(made)})}\n\n"
        yield "data: [DONE]\n\n"
    except ValueError as error:
        yield f"data: {json.dumps(refusal(error))}\n\n"
    finally:
        await rest.aclose()


async def answer(engine: Engine, request: Request, fields: Any) -> Response:
    if not isinstance(fields, dict) or fields.get("model") != engine.name:
        raise ValueError(f"expected a JSON object whose model is {engine.name!r}")
    sampling = {name: fields.pop(name) for name in SAMPLING & fields.keys()}
    chat, name = Chat.model_validate(fields), f"chatcmpl-{uuid.uuid4().hex}"
    head = {
        "id": name,
        "object": "chat.completion",
        "created": int(time.time()),
        "model": chat.model,
    }
    results, made = engine.results(name, chat, sampling), {}
    if chat.stream:  # The first token is awaited here, so that a bad request gets its status.
        stream = events(engine, chat, head, await anext(results), results)
        return StreamingResponse(stream, media_type="text/event-stream")
    async with contextlib.aclosing(results):
        async for index, completion, _ in results:
            made[index] = completion
            if await request.is_disconnected():
                return Response()
    choices = [
        {"index": index, "message": {"role": "assistant", "content": each.text}}
        | {"logprobs": engine.logprobs(each), "finish_reason": each.finish_reason}
        for index, each in sorted(made.items())
    ]
    return JSONResponse({**head, "choices": choices, "usage": usage(made)})


def create_app(engine: Engine) -> FastAPI:
    app = FastAPI(lifespan=engine.running, openapi_url=None)
    # Else a web page could reach us under a name of its own.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])

    @app.get("/v1/models")
    def models() -> Json:
        return {"object": "list", "data": [{"id": engine.name, "object": "model"}]}

    @app.post("/v1/chat/completions")
    async def complete(request: Request) -> Response:
        body = bytearray()
        async for piece in request.stream():
            if len(body := body + piece) > MAX_BYTES:
                return JSONResponse(refusal(ValueError(f"over {MAX_BYTES:,} bytes")), 413)
        try:
            return await answer(engine, request, json.loads(body))
        except (ValueError, TypeError, RecursionError, jinja2.TemplateError) as error:
            return JSONResponse(refusal(error), 400)

    return app


if __name__ == "__main__":
    name, port = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 8000
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    engine = Engine(model, transformers.AutoTokenizer.from_pretrained(name), name)
    uvicorn.run(create_app(engine), host="127.0.0.1", port=port, limit_concurrency=1024)
