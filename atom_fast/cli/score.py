"""`atom-fast score`: nats per character, and what new words do to it."""

import dataclasses
import itertools
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from atom_fast._base.warnings import warn
from atom_fast.cli._model import ModelChoice, model_options
from atom_fast.cli._options import TEXT_FILE, naming, read_text

if TYPE_CHECKING:
    from atom_fast.scoring import Score

_INITS = ("first", "sum", "mean")
_COLUMNS = "{:<9} {:<8} {:>9} {:>9} {:>9} {:>13}"
_WORDS_NAMED = 20
_NUMBER = re.compile(r"[-+]?\d[\d.,]*(?:[eE][-+]?\d+)?%?")
# Between the columns of a word list. The comma of 1,000 is none, but the dot of "1. word" is.
_COLUMN_MARKS = re.compile(r"[\t;|]|(?<!\d),|,(?!\d{3})|^\d+[.)] +|: +(?=[\d.,]+$)")
_NUMBER_BESIDE_A_SPACE = re.compile(rf"{_NUMBER.pattern} .*|.* {_NUMBER.pattern}")


class _Prior(click.ParamType):  # type: ignore[type-arg]
    name = "none|count|QUANTILE"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value in ("none", "count"):
            return value
        try:
            if 0 <= float(value) <= 1:
                return float(value)
        except ValueError:
            pass
        self.fail(f"{value!r} is not none, count or a quantile from 0 to 1", param, ctx)


@click.command(context_settings={"show_default": True})
@click.argument("files", nargs=-1, required=True, type=TEXT_FILE)
@model_options
@click.option("--new-words", "words_file", type=TEXT_FILE, help="Words to add, one per line.")
@click.option("--init", "inits", type=click.Choice(_INITS), multiple=True, default=_INITS)
@click.option(
    "--prior",
    "priors",
    type=_Prior(),
    multiple=True,
    default=("none", "0.5", "count"),
    show_default="none, and with --sample also 0.5 and count",
)
@click.option(
    "--sample",
    "sample_files",
    type=TEXT_FILE,
    multiple=True,
    help="Other text, to count tokens in for the priors. Repeatable.",
)
@click.option("--corpus-tokens", type=int, help="Scale the counts up to a corpus of this size.")
@click.option("--window", type=int, help="[default: the model's context, up to 2,048]")
@click.option("--overlap", default=0, help="Tokens that a window shares with the one before.")
@click.option(
    "--bos-each-window/--no-bos-each-window",
    default=None,
    help="Start every window with a BOS.  [default: if the tokenizer adds one]",
)
@click.option("--batch-size", type=int, help="[default: as many windows as hold 2,048 tokens]")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@click.option("--progress/--no-progress", default=None, help="[default: on a terminal]")
def score(
    files: tuple[Path, ...],
    choice: ModelChoice,
    words_file: Path | None,
    inits: tuple[str, ...],
    priors: tuple[str | float, ...],
    sample_files: tuple[Path, ...],
    corpus_tokens: int | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Score a model on FILES, each one text, in nats per character.

    With --new-words, score it again with those words as tokens, for each --init and --prior.
    """
    from atom_fast import scoring
    from atom_fast._adapters.tokenizers import adapted
    from atom_fast.scoring import lossless_ids, pieces_of

    source = click.get_current_context().get_parameter_source
    for_words = ("inits", "priors", "sample_files", "corpus_tokens")
    if not words_file and ParameterSource.COMMANDLINE in map(source, for_words):
        raise click.UsageError("--init, --prior, --sample and --corpus-tokens need --new-words")
    if not sample_files and source("priors") is ParameterSource.DEFAULT:
        priors = ("none",)
    if not sample_files and ("count" in priors or corpus_tokens is not None):
        raise _needs_sample("--prior count" if "count" in priors else "--corpus-tokens")
    texts, sample = _texts(files), _texts(sample_files)
    words = _words(words_file, texts + sample) if words_file else []
    model, tokenizer = choice.load()
    # The rest of the checks, before the wait for the baseline.
    if not sample and set(priors) != {"none"} and model.get_output_embeddings().bias is None:
        raise _needs_sample("this model's head has no bias, so a quantile")
    for path, text in zip(files, texts, strict=True):
        lossless_ids(adapted(tokenizer), text, str(path))
    if words_file:
        with naming(words_file):
            _warn_of_unused(pieces_of(words, tokenizer), tokenizer, texts)

    def scores() -> Iterator[tuple[str | None, str | float | None, "Score"]]:
        yield None, None, scoring.score(model, tokenizer, texts, **options)
        for init, prior in dict.fromkeys(itertools.product(inits, priors)) if words else ():
            counts: dict[str, Any] = {"sample": sample or None, "corpus_tokens": corpus_tokens}
            chosen = None if prior == "none" else prior
            with scoring.new_tokens(model, tokenizer, words, init, chosen, **counts) as extended:
                yield init, prior, scoring.score(*extended, texts, **options)

    (_print_json if as_json else _print_table)(_compared(scores()))


def _needs_sample(what: str) -> click.UsageError:
    return click.UsageError(
        f"{what} needs --sample: other text to count tokens in, as counts from the scored text "
        "would flatter the prior"
    )


def _texts(paths: tuple[Path, ...]) -> list[str]:
    texts = list(map(read_text, paths))
    for path, text in zip(paths, texts, strict=True):
        if not text:
            raise ValueError(f"there is no text in {path}")
    return texts


def _words(path: Path, texts: list[str]) -> list[str]:
    """One per line. A line that the texts hold is a word as it stands, whatever its marks."""
    lines = (line.strip().strip("\ufeff") for line in read_text(path).splitlines())
    words: list[str] = []
    for number, line in enumerate(lines, 1):
        cells = list(filter(None, (cell.strip().strip('"') for cell in _COLUMN_MARKS.split(line))))
        is_doubtful = cells == [line] and _NUMBER_BESIDE_A_SPACE.fullmatch(line)
        named = [cell for cell in cells if not _NUMBER.fullmatch(cell)]
        where = f"{path}, line {number}: {line!r:.80}"
        if cells and (is_doubtful or cells != [line]) and any(line in text for text in texts):
            words.append(line)
        elif is_doubtful:
            raise ValueError(
                f"{where} may be a word and its count, or one phrase: "
                "put a tab between word and count, or quotes around the phrase"
            )
        elif len(named) > 1:
            raise ValueError(f"{where} holds several words: put one on each line")
        else:
            words += named or cells[:1]  # The word may itself be a number.
    if not words:
        raise ValueError(f"there are no words in {path}")
    return words


def _warn_of_unused(pieces: dict[str, list[int]], tokenizer: Any, texts: list[str]) -> None:
    from atom_fast._adapters.tokenizers import adapted
    from atom_fast.scoring import count_phrases

    counts = [count_phrases(adapted(tokenizer).text_ids(text), pieces.values()) for text in texts]
    unused = [word for word, *found in zip(pieces, *counts, strict=True) if not any(found)]
    if unused:
        named = ", ".join(f"{word!r:.40}" for word in unused[:_WORDS_NAMED])
        more = f" and {len(unused) - _WORDS_NAMED:,} more" * (len(unused) > _WORDS_NAMED)
        warn(f"the text never has these words after a space, so they merge nothing: {named}{more}")


def _compared(scores: Iterator[tuple[Any, Any, "Score"]]) -> Iterator[dict[str, Any]]:
    baseline = None
    for init, prior, result in scores:
        baseline = baseline or result
        yield {
            "init": init,
            "prior": prior,
            **dataclasses.asdict(result),
            "nats_per_char": result.nats_per_char,
            "bits_per_byte": result.bits_per_byte,
            "change": result.nats_per_char - baseline.nats_per_char,
            "pieces_merged": baseline.tokens - result.tokens,
        }


def _print_table(rows: Iterator[dict[str, Any]]) -> None:
    for row in rows:
        cells = [
            row["init"],
            row["prior"],
            f"{row['nats_per_char']:.5f}",
            f"{row['bits_per_byte']:.5f}",
        ]
        if row["init"] is None:
            click.echo(
                f"{row['chars']:,} characters, {row['bytes']:,} bytes, {row['tokens']:,} tokens"
            )
            click.echo(
                _COLUMNS.format(
                    "init", "prior", "nats/char", "bits/byte", "change", "pieces merged"
                )
            )
            click.echo(_COLUMNS.format("baseline", "", *cells[2:], "", "").rstrip())
        else:
            click.echo(
                _COLUMNS.format(*cells, f"{row['change']:+.5f}", f"{row['pieces_merged']:,}")
            )


def _print_json(rows: Iterator[dict[str, Any]]) -> None:
    def plain(value: Any) -> Any:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    baseline, *others = ({key: plain(value) for key, value in row.items()} for row in rows)
    click.echo(json.dumps({"baseline": baseline, "new_words": others}, indent=2))
