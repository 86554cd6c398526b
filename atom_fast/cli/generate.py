"""`atom-fast generate`: continues a prompt, and prints the text as it comes."""

import dataclasses
import json
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from atom_fast._adapters import stage_texts
from atom_fast._adapters.generation import config_up_to
from atom_fast._base.printable import printable
from atom_fast._contract.params import SamplingParams
from atom_fast.cli._model import ModelChoice, model_options
from atom_fast.cli._options import TEXT_FILE, sampling_options, text_of
from atom_fast.reference import gbnf

if TYPE_CHECKING:
    from atom_fast.decoding import Completion, Delta
    from atom_fast.grammar import Grammar


@click.command(context_settings={"show_default": True})
@click.argument("prompt")
@model_options
@click.option("-n", "--max-new-tokens", type=click.IntRange(min=0), default=128)
@click.option("--chat/--no-chat", help="Send PROMPT as a user's turn, in the chat template.")
@click.option("--system", help="A system message. Implies --chat.")
@click.option("--grammar", "grammar_file", type=TEXT_FILE, help="GBNF, with a rule named root.")
@click.option("--json-schema", "schema_file", type=TEXT_FILE, help="The output's JSON Schema.")
@click.option("--intervention", "intervention_file", type=TEXT_FILE, help="NeuronDump's JSON.")
@sampling_options
@click.option(
    "--dry-breaker",
    "breakers",
    metavar="TEXT|none",
    multiple=True,
    help='Tokens that contain it end a repeat. Repeatable.  [default: newline : " *]',
)
@click.option("--thinking-start", help="What opens a thought.  [default: the tokenizer's tag]")
@click.option("--thinking-end", help="What closes it. Given alone, the answer begins as a thought.")
@click.option("--count-prompt", is_flag=True, help="Penalties and bans see the prompt too.")
@click.option(
    "--generation-config",
    "follows_config",
    is_flag=True,
    help="Sample as the model's generation config says, except for the options given. "
    "Implies --count-prompt.",
)
@click.option("--stop", multiple=True, help="End before this text. Repeatable.")
@click.option(
    "--draft",
    metavar="lookup|MODEL",
    help="Guess tokens ahead, from the text so far or with a smaller model of the same vocabulary.",
)
@click.option(
    "--fuse-head/--no-fuse-head",
    default=None,
    help="Compute only the logits that can be drawn. On a CPU it speeds up greedy decoding, "
    "--top-k, --min-p and tight grammars.  "
    "[default: with --jsonl, if the model is invariant and it pays]",
)
@click.option("--jsonl", is_flag=True, help="Print one JSON object per completion, at the end.")
@click.option(
    "--lines", is_flag=True, help="Each line of PROMPT is a prompt, unless blank. Implies --jsonl."
)
@click.option(
    "--completions",
    type=click.IntRange(min=1),
    default=1,
    help="For each prompt. More than 1 implies --jsonl.",
)
@click.option(
    "--logprobs",
    type=click.IntRange(min=0),
    metavar="N",
    help="Give each token's log-probability, and the N likeliest tokens. Implies --jsonl.",
)
@click.option("--batch-size", type=click.IntRange(min=1), help="The most rows to run at once.")
def generate(
    prompt: str,
    choice: ModelChoice,
    max_new_tokens: int,
    chat: bool,
    system: str | None,
    breakers: tuple[str, ...],
    thinking_start: str | None,
    thinking_end: str | None,
    grammar_file: Path | None,
    schema_file: Path | None,
    intervention_file: Path | None,
    count_prompt: bool,
    follows_config: bool,
    stop: tuple[str, ...],
    draft: str | None,
    fuse_head: bool | None,
    jsonl: bool,
    lines: bool,
    completions: int,
    logprobs: int | None,
    batch_size: int | None,
    **sampling: Any,
) -> None:
    """Continue PROMPT, or standard input if it is -, with a Hugging Face causal model."""
    if grammar_file and schema_file:
        raise click.UsageError("give --grammar or --json-schema, not both")
    if breakers and not sampling["dry_multiplier"]:
        raise click.UsageError("--dry-breaker needs --dry-multiplier")
    if (thinking_start or thinking_end) and sampling["thinking_budget"] is None:
        raise click.UsageError("--thinking-start and --thinking-end need --thinking-budget")
    if "" in stop:
        raise click.UsageError("--stop must not be empty")
    from atom_fast.decoding import Intervention, generate_stream, model_vocabulary
    from atom_fast.decoding import generate as complete
    from atom_fast.grammar import Grammar

    # What can be checked without the model is checked before the wait for it.
    params: SamplingParams | None = SamplingParams(**sampling)
    intervention, grammar = None, None
    if intervention_file:
        with text_of(intervention_file) as text:
            intervention = Intervention.from_json(text)
    if grammar_file:
        with text_of(grammar_file) as source:
            gbnf.parse(source, "root")
    if prompt == "-":
        prompt = sys.stdin.read().removeprefix("\ufeff")
    texts = _lines_of(prompt) if lines else [prompt]

    model, tokenizer = choice.load()
    if (chat := chat or system is not None) and not tokenizer.chat_template:
        raise ValueError("the model has no chat template: leave out --chat and --system")
    if follows_config:
        params = _over_the_config(model, sampling, max_new_tokens)
    if params is not None:
        params = _with_texts(params, tokenizer, breakers, thinking_start, thinking_end)
    if grammar_file:
        grammar = Grammar(source, model_vocabulary(model, tokenizer, chat=chat))
    elif schema_file:
        vocabulary = model_vocabulary(model, tokenizer, chat=chat)
        with text_of(schema_file) as text:
            grammar = Grammar.from_json_schema(text, vocabulary)
    opening = [] if system is None else [{"role": "system", "content": system}]
    prompts = [[*opening, {"role": "user", "content": text}] if chat else text for text in texts]
    options: dict[str, Any] = {
        "max_new_tokens": max_new_tokens,
        "grammar": grammar,
        "intervention": intervention,
        "count_prompt": count_prompt or follows_config,
        "stop": stop,
        "n": completions,
        "logprobs": logprobs,
        "batch_size": batch_size,
        "fuse_head": fuse_head,
        "draft": draft if draft in (None, "lookup") else choice.load_draft(str(draft)),
    }
    outputs: list[tuple[list[int], str | None]]
    if jsonl or lines or completions > 1 or logprobs is not None:
        results = complete(model, tokenizer, prompts, params, strict=False, **options)
        _print_records(texts, results)
        outputs = [(result.tokens, result.finish_reason) for result in results]
    else:
        deltas = generate_stream(model, tokenizer, prompts, params, **options)
        outputs = [_print_text(deltas, max_new_tokens)]
    if grammar and (cut := sum(not _is_whole(grammar, *each) for each in outputs)):
        raise ValueError(
            f"{cut:,} of {len(outputs):,} outputs ended before the "
            f"{'schema' if schema_file else 'grammar'} was complete: raise --max-new-tokens"
            + ", or leave out --stop"
            * bool(stop)
        )


def _with_texts(
    params: SamplingParams,
    tokenizer: Any,
    breakers: tuple[str, ...],
    start: str | None,
    end: str | None,
) -> SamplingParams:
    tags = {"thinking_start": start, "thinking_end": end}
    ids: dict[str, Any] = {
        name: stage_texts.ids_of(tokenizer, text) for name, text in tags.items() if text
    }
    if breakers:
        texts = [text.replace(r"\n", "\n") for text in breakers if text != "none"]
        ids["dry_breakers"] = stage_texts.breakers(tokenizer, texts) or None
    return dataclasses.replace(params, **ids)


def _is_whole(grammar: "Grammar", tokens: list[int], reason: str | None) -> bool:
    """A stop string gives the reason "stop" too, wherever in the sentence it comes."""
    if reason != "stop":
        return False
    matcher = grammar.matcher()
    for token in tokens[:-1]:
        matcher.accept(token)
    return matcher.can_stop


def _lines_of(text: str) -> list[str]:
    lines = [line for line in re.split("[\r\n]", text) if line.strip()]
    if not lines:
        raise ValueError("--lines found no prompt: every line is blank")
    return lines


def _over_the_config(model: Any, sampling: dict[str, Any], most: int) -> SamplingParams | None:
    source = click.get_current_context().get_parameter_source
    given = {name: x for name, x in sampling.items() if source(name) != ParameterSource.DEFAULT}
    if not given:
        return None
    params = SamplingParams.from_generation_config(config_up_to(model, max(most, 1)))
    return dataclasses.replace(params, **{"stop_tokens": (), **given})  # The loop knows the EOS.


def _print_text(deltas: Iterator["Delta"], max_new_tokens: int) -> tuple[list[int], str | None]:
    """Returns the tokens, and why they ended."""
    tokens, reason = [], None
    try:
        for delta in deltas:
            _show(delta.text)
            tokens.append(delta.token)
            reason = delta.finish_reason
    finally:
        if count := len(tokens):
            _show("\n")
    if reason == "length":
        limit = "--max-new-tokens" if count == max_new_tokens else "the end of the model's context"
        click.echo(f"Cut off after {count:,} tokens by {limit}.", err=True)
    return tokens, reason


def _print_records(prompts: list[str], completions: list["Completion"]) -> None:
    each = len(completions) // len(prompts)
    for row, completion in enumerate(completions):
        record = {"prompt": prompts[row // each], "index": row % each, **_fields(completion)}
        # JSON's own escapes, so that what a terminal shows is still JSON.
        _show(json.dumps(record, ensure_ascii=sys.stdout.isatty()) + "\n")
    if errors := [completion.error for completion in completions if completion.error]:
        tally = f"{len(errors):,} of {len(completions):,}"
        raise ValueError(f"{tally} completions failed, the first with: {errors[0]}")


def _fields(completion: "Completion") -> dict[str, Any]:
    def number(value: float) -> float | None:
        return value if math.isfinite(value) else None  # JSON has no infinity.

    fields: dict[str, Any] = {
        "text": completion.text,
        "tokens": completion.tokens,
        "finish_reason": completion.finish_reason,
    }
    if completion.logprobs is not None:
        fields["logprobs"] = list(map(number, completion.logprobs))
        fields["top_logprobs"] = [
            [{"token": token, "logprob": number(value)} for token, value in best.items()]
            for best in completion.top_logprobs or ()
        ]
    if completion.error:
        fields["error"] = str(completion.error)
    return fields


def _show(text: str) -> None:
    """A program gets the text as it is, in UTF-8, and a terminal gets controls as escapes."""
    if sys.stdout.isatty():
        data = printable(text, keep="\n\t").encode(sys.stdout.encoding, "backslashreplace")
    else:
        data = text.encode()
    click.echo(data, nl=False)
