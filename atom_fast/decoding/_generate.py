"""`generate`: checks its arguments, and sets the loop up."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from atom_fast._adapters.drivers import Driver, driver_of
from atom_fast._base.arguments import integer, optional_flag
from atom_fast._base.progress import progress_bar
from atom_fast._contract.request import MAX_TOP, checked_mode
from atom_fast.decoding import _rows
from atom_fast.decoding._drafts import drafter_of
from atom_fast.decoding._drawing import Settings
from atom_fast.decoding._fusion import fused, fused_if_it_pays
from atom_fast.decoding._loop import FinalParams, Loop, in_batches
from atom_fast.decoding._output import Completion, Delta, Output
from atom_fast.decoding._prompt_cache import PromptCache, visit_of
from atom_fast.decoding._prompts import Prompt, Prompts, encode_prompts
from atom_fast.decoding._rows import Grammars, Params
from atom_fast.decoding._text import TextStream, checked_stops
from atom_fast.grammar import Grammar
from atom_fast.interventions import Intervention as Intervention
from atom_fast.sampling import SamplingParams, resolve_seed

MAX_COMPLETIONS = 1 << 20

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def new_loop(
    model: Any,
    tokenizer: Any,
    prompts: Prompts,
    params: Params = None,
    *,
    max_new_tokens: int | Sequence[int],
    grammar: Grammars = None,
    chat_options: Mapping[str, Any] | None = None,
    intervention: Intervention | None = None,
    count_prompt: bool | None = None,
    stop: str | Sequence[str] = (),
    n: int = 1,
    logprobs: int | None = None,
    logprobs_mode: str = "raw",
    kept: bool = False,
    batch_size: int | None = None,
    strict: bool = True,
    draft: Any = None,
    fuse_head: bool | None = None,
    cache: PromptCache | None = None,
) -> Loop:
    """Declares and checks the arguments of `generate` and `generate_stream`."""
    if not isinstance(intervention, Intervention | None):
        raise TypeError(f"intervention must be an Intervention, not {type(intervention).__name__}")
    count_prompt = optional_flag("count_prompt", count_prompt, params is None)
    strict, stop = optional_flag("strict", strict, True), checked_stops(stop)
    top = None if logprobs is None else integer("logprobs", logprobs, 0, MAX_TOP)
    if checked_mode("logprobs_mode", logprobs_mode) != "raw":
        top = top or 0
    kept = optional_flag("kept", kept, False)
    size = None if batch_size is None else integer("batch_size", batch_size, 1)
    needs_all_logits = top is not None and logprobs_mode != "processed"
    may_fuse = fuse_head is None and not needs_all_logits and intervention is None
    fuse_head = optional_flag("fuse_head", fuse_head, False)
    driver = driver_of(model)
    if not isinstance(cache, PromptCache | None):
        raise TypeError(f"cache must be a PromptCache, not {type(cache).__name__}")
    if cache is not None:
        driver.check_can_take_back("use a PromptCache")
    driver, head = (fused(model) if fuse_head else None) or (driver, None)
    new_drafter = drafter_of(draft, model, driver, tokenizer, fuse_head=fuse_head)
    encoded = encode_prompts(driver, tokenizer, prompts, chat_options)
    n = integer("n", n, 1, max(MAX_COMPLETIONS // max(len(encoded), 1), 1))
    lengths = _rows.lengths_of_rows(max_new_tokens, len(encoded))
    listed = _rows.params_of_rows(params, lengths, model)
    if params is None:
        _rows.check_followed(model, n)
    else:
        _rows.warn_of_replaced_rules(model, listed, count_prompt)
    listed = _rows.with_stage_defaults(listed, tokenizer)
    # The model's stop strings would cut a grammar's sentence short.
    free_stop = checked_stops((*stop, *_rows.configured_stops(model)))
    grammars = _rows.grammars_of_rows(grammar, encoded, model, tokenizer)
    all_ends = _rows.ends_of_rows(encoded, grammars, model, tokenizer)

    is_shared = isinstance(params, SamplingParams)
    rows = []
    for index, prompt in enumerate(encoded):
        for copy in range(n):
            rows.append(
                Output(
                    number := index * n + copy,
                    list(prompt.ids),
                    listed[index],
                    stream=number if is_shared else copy,
                    ends=all_ends[index],
                    room=_room(lengths[index], prompt, driver),
                    matcher=None if (each := grammars[index]) is None else each.matcher(),
                    text=_text_stream(tokenizer, prompt, each, free_stop if each is None else stop),
                    is_json=each is not None and each._is_json,
                )
            )
    loop = Loop(
        model,
        driver,
        rows,
        in_batches(rows, size, n, pads=driver.pads),
        _final_params(listed[:1] if is_shared else listed, len(rows), count_prompt, intervention),
        Settings(count_prompt, _widest(grammars), top, len(rows), logprobs_mode, kept),
        new_drafter,
        head,
        strict=strict,
    )
    if may_fuse:
        most = max(lengths, default=0)
        loop.fuse_if_it_pays = functools.partial(fused_if_it_pays, model, listed, most)
    if cache is not None:
        loop.new_memory = functools.partial(visit_of, cache, model, intervention)
    if intervention is not None:
        if driver.width is None:
            kind = type(model).__name__
            raise TypeError(f"an intervention needs a Hugging Face causal model, not {kind}")
        # So that a bad id is reported before the first forward pass.
        intervention._sampling_params(SamplingParams(), driver.width)
        loop.edits = intervention._prepare(model, tokenizer).active
    return loop


def _with_arguments_of(
    make: Callable[_Arguments, Loop],
) -> Callable[[Callable[[Loop], _Result]], Callable[_Arguments, _Result]]:
    """Gives a function of a loop the signature of `make`, for type checkers and for `help`."""

    def decorate(use: Callable[[Loop], _Result]) -> Callable[_Arguments, _Result]:
        result = use.__annotations__["return"]
        signature = inspect.signature(make).replace(return_annotation=result)

        @functools.wraps(use)
        def public(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{use.__name__}() {error}") from None
            return use(make(*args, **kwargs))

        vars(public)["__signature__"] = signature
        public.__annotations__ = {**make.__annotations__, "return": result}
        return public

    return decorate


@_with_arguments_of(new_loop)
def generate(loop: Loop) -> list[Completion]:
    """Continues each prompt.

    Args:
        model: a Hugging Face causal model, or any model with `start(ids)` and `push(ids)`.
        prompts: a text or a chat, or a list of texts, chats or lists of ids, or what a tokenizer
            returns. A chat is a list of messages with a "role" and a "content".
        params: one for all prompts, or one per prompt. None follows the model's
            `generation_config`, which otherwise gives only BOS, EOS and stop strings.
        max_new_tokens: one for all prompts, or one per prompt. A row also ends, with "length", at
            the last position that the model has.
        grammar: a `Grammar`, GBNF text, a JSON Schema dict or a Pydantic model class, or a list
            with one or None per prompt.
        chat_options: for the chat template, such as `tools` and `enable_thinking`.
        intervention: applied to the model during its forward passes.
        count_prompt: whether penalties and bans see the prompt. By default, only without `params`.
        stop: strings that end a row, and are left out of its text.
        n: completions per prompt. They are adjacent in the result.
        logprobs: adds each token's log-probability, and those of this many likeliest tokens.
        logprobs_mode: as in `Sampler.step_with_logprobs`. Any but "raw" implies `logprobs=0`.
        kept: adds the ids that each token was drawn from.
        batch_size: the most rows in a forward pass. By default 256, or fewer of long prompts.
        strict: if False, a row that cannot go on ends with "error", and nothing is raised.
        draft: "lookup", or a smaller model with the same vocabulary. It saves forward passes, and
            leaves the tokens as they are.
        fuse_head: samples from the hidden states through `OutputHead.from_model(model)`, which on
            a CPU reads less than the model's own head. It is built once for a model. By default it
            is used only under `invariant`, where it pays, and not in a stream.
        cache: keeps keys and values, so that a later call reads only what is new in its prompts.

    Raises:
        SamplingError, GrammarError: a row could not go on. The others finish first, and the
            error's `completions` holds what every row made.
    """
    shown = None if len(loop.batches) > 1 else False
    with progress_bar("Generating", sum(map(len, loop.batches)), shown, unit="row") as bar:
        for delta in loop.run():
            if delta.finish_reason:
                bar.update()
    return loop.completions()


@_with_arguments_of(new_loop)
def generate_stream(loop: Loop) -> Iterator[Delta]:
    """As `generate`, a token at a time. While it waits, the model is as the caller left it."""
    return loop.run(is_stream=True)


def continue_ids(
    model: Any,
    prompts: list[list[int]],
    params: SamplingParams | list[SamplingParams],
    grammars: list[Grammar | None],
    *,
    n: int,
    most: int,
    ends: set[int],
    count_prompt: bool,
    draft: Any,
    fuse_head: bool,
) -> Iterator[Delta]:
    """One batch with no text, for a caller that has read the model's configuration itself."""
    driver, head = (fused(model) if fuse_head else None) or (driver_of(model), None)
    new_drafter = drafter_of(draft, model, driver, None, fuse_head=fuse_head)
    given = params if isinstance(params, list) else [params]
    rows: list[Output] = []
    for index, prompt in enumerate(encode_prompts(driver, None, prompts)):
        own, grammar = given[index % len(given)], grammars[index]
        for copy in range(n):
            stream = copy if isinstance(params, list) else len(rows)
            room, matcher = _room(most, prompt, driver), grammar.matcher() if grammar else None
            rows.append(Output(len(rows), list(prompt.ids), own, stream, ends, room, matcher, None))
    batches = in_batches(rows, len(rows), 1, pads=driver.pads)
    final = _final_params(given, len(rows), count_prompt, intervention=None)
    settings = Settings(count_prompt, _widest(grammars), top=None, all_rows=len(rows))
    return Loop(model, driver, rows, batches, final, settings, new_drafter, head).run()


def _widest(grammars: list[Grammar | None]) -> int:
    return max((len(each.vocabulary) for each in grammars if each is not None), default=0)


def _room(most: int, prompt: Prompt, driver: Driver) -> int:
    return most if driver.context is None else min(most, driver.context - len(prompt.ids) + 1)


def _text_stream(
    tokenizer: Any, prompt: Prompt, grammar: Grammar | None, stop: tuple[str, ...]
) -> TextStream | None:
    if tokenizer is None:
        return None
    # A sentence stands alone, and a special token in it is one that the grammar read.
    if grammar is not None:
        return TextStream._of_sentence(tokenizer, stop)
    return TextStream(tokenizer, prompt.ids, stop)


def _final_params(
    given: list[SamplingParams], rows: int, count_prompt: bool, intervention: Intervention | None
) -> FinalParams:
    """Each of `given` serves as many adjacent rows. All seeds are taken at once, whatever the
    batches, and as a `Sampler` takes them: at the start, and again with each row's history.
    """

    def seeded(params: SamplingParams) -> SamplingParams:
        if params.seed is not None:
            return params
        return dataclasses.replace(params, seed=resolve_seed(params))

    @functools.cache
    def final(width: int) -> list[SamplingParams]:
        edited = given
        if intervention is not None:
            edited = [intervention._sampling_params(each, width) for each in given]
        at_start, share = list(map(seeded, edited)), rows // len(given)
        if count_prompt:
            return [seeded(edited[row // share]) for row in range(rows)]
        return [at_start[row // share] for row in range(rows)]

    return final
