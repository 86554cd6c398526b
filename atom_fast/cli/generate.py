"""`atom-fast generate`: continues a prompt, and prints the text as it comes."""

import sys
from pathlib import Path
from typing import Any

import click

from atom_fast._adapters.hub import model_for_command
from atom_fast._base.printable import printable
from atom_fast._contract.params import SamplingParams
from atom_fast.cli._options import TEXT_FILE, model_options, sampling_options, text_of
from atom_fast.reference import gbnf


@click.command(context_settings={"show_default": True})
@click.argument("prompt")
@model_options
@click.option("-n", "--max-new-tokens", type=click.IntRange(min=0), default=128)
@click.option("--chat/--no-chat", help="Send PROMPT as a user's turn, in the chat template.")
@click.option("--grammar", "grammar_file", type=TEXT_FILE, help="GBNF, with a rule named root.")
@click.option("--json-schema", "schema_file", type=TEXT_FILE, help="The output's JSON Schema.")
@click.option("--intervention", "intervention_file", type=TEXT_FILE, help="NeuronDump's JSON.")
@sampling_options
@click.option("--count-prompt", is_flag=True, help="Penalties and bans see the prompt too.")
def generate(
    prompt: str,
    model_name: str,
    device: str,
    max_new_tokens: int,
    chat: bool,
    grammar_file: Path | None,
    schema_file: Path | None,
    intervention_file: Path | None,
    count_prompt: bool,
    **sampling: Any,
) -> None:
    """Continue PROMPT, or standard input if it is -, with a Hugging Face causal model."""
    if grammar_file and schema_file:
        raise click.UsageError("give --grammar or --json-schema, not both")
    from atom_fast.decoding import Intervention, generate_stream, model_vocabulary
    from atom_fast.grammar import Grammar

    # What can be checked without the model is checked before the wait for it.
    params, intervention, grammar = SamplingParams(**sampling), None, None
    if intervention_file:
        with text_of(intervention_file) as text:
            intervention = Intervention.from_json(text)
    if grammar_file:
        with text_of(grammar_file) as source:
            gbnf.parse(source, "root")
    if prompt == "-":
        prompt = sys.stdin.read().removeprefix("\ufeff")

    model, tokenizer = model_for_command(model_name, device)
    if grammar_file:
        grammar = Grammar(source, model_vocabulary(model, tokenizer))
    elif schema_file:
        vocabulary = model_vocabulary(model, tokenizer)
        with text_of(schema_file) as text:
            grammar = Grammar.from_json_schema(text, vocabulary)
    deltas = generate_stream(
        model,
        tokenizer,
        [_as_chat(prompt, tokenizer) if chat else prompt],
        params,
        max_new_tokens=max_new_tokens,
        grammar=grammar,
        intervention=intervention,
        count_prompt=count_prompt,
    )
    count, reason = 0, None
    try:
        for delta in deltas:
            _show(delta.text)
            count, reason = count + 1, delta.finish_reason
    finally:
        if count:
            _show("\n")
    if reason == "length":
        limit = "--max-new-tokens" if count == max_new_tokens else "the end of the model's context"
        click.echo(f"Cut off after {count:,} tokens by {limit}.", err=True)


def _as_chat(prompt: str, tokenizer: Any) -> list[int]:
    if not tokenizer.chat_template:
        raise ValueError("the model has no chat template: leave out --chat")
    turn = [{"role": "user", "content": prompt.encode().decode()}]
    text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _show(text: str) -> None:
    """A program gets the text as it is, in UTF-8, and a terminal gets controls as escapes."""
    if sys.stdout.isatty():
        data = printable(text, keep="\n\t").encode(sys.stdout.encoding, "backslashreplace")
    else:
        data = text.encode()
    click.echo(data, nl=False)
