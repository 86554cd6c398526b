"""`atom-fast corpus`: from raw files to training shards."""

import re
from typing import TYPE_CHECKING, Any

import click

from atom_fast._base.printable import printable
from atom_fast.cli._options import span_options

if TYPE_CHECKING:
    from atom_fast.corpus import Manifest

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}
_LEFT_OUT = {
    "empty": "empty",
    "too_short": "too short",
    "duplicates": "duplicates",
    "skipped": "skipped as broken",
    "repeated_files": "files named twice",
    "passed_over": "hidden, tools', licence or README files",
    "test_files": "test files",
}


def _unescaped(_: click.Context, __: click.Parameter, value: str | None) -> str | None:
    return value and re.sub(r"\\([nrt\\])", lambda escape: _ESCAPES[escape[1]], value)


@click.command(context_settings={"show_default": True})
@click.argument("sources", nargs=-1, required=True, metavar="SRC...")
@click.option("-o", "--out", required=True, metavar="DIR", help="The folder for the shards.")
@click.option(
    "--format",
    type=click.Choice(
        ["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"], case_sensitive=False
    ),
    help="Of every file.  [default: by its suffix]",
)
@click.option("--separator", callback=_unescaped, help=r"Splits text files. \n is a line end.")
@click.option(
    "--field",
    multiple=True,
    help="Holds the text. Repeat it to join fields.  [default: text, content or a chat]",
)
@click.option("--encoding", default="utf-8", help="Of files with no byte-order mark.")
@click.option("--header-line", type=int, help="Of CSV and TSV files, if that is in doubt.")
@click.option(
    "--quotes",
    type=click.Choice(["spreadsheet", "text"], case_sensitive=False),
    help="How CSV and TSV files use them, if that is in doubt.",
)
@click.option("--keep-bytes", is_flag=True, help="Take text files byte for byte.")
@click.option("--skip-bad", is_flag=True, help="Skip and count broken input instead of stopping.")
@click.option("--min-bytes", default=1, help="Leave out shorter documents.")
@click.option("--dedupe", is_flag=True, help="Keep only the first of equal documents.")
@click.option("--shuffle", is_flag=True, help="Shuffle the documents.")
@click.option("--seed", default=0, help="Fixes the shuffle and the held-out documents.")
@click.option("--val-share", default=0.01, help="The share of documents in val.i16.")
@click.option(
    "--split-by",
    type=click.Choice(["names", "share"], case_sensitive=False),
    help="What holds documents out.  [default: names, if files state train, validation or test]",
)
@click.option("--shard-ids", default=100_000_000, help="The most ids in a training shard.")
@span_options
@click.option("-j", "--workers", type=int, help="[default: one a core]")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster instead.")
@click.option("--overwrite", is_flag=True, help="Replace another corpus in DIR.")
@click.option("--progress/--no-progress", default=None, help="[default: on a terminal]")
def corpus(sources: tuple[str, ...], out: str, **options: Any) -> None:
    """Build shards of the id stream from files, folders and globs.

    Reads text, JSON Lines, JSON, CSV, TSV, Parquet and Arrow, also as gzip, zstd, xz or bzip2.
    Hidden files are read only if named. If it is interrupted, the same command resumes.
    """
    from atom_fast.corpus import build_corpus

    _summarise(build_corpus(sources, out, **options))


def _summarise(manifest: "Manifest") -> None:
    counts = manifest.counts
    for split in ("train", "val"):
        shards = sum(shard.split == split for shard in manifest.shards)
        sizes = f"{counts[f'{split}_documents']:,} documents, {counts[f'{split}_ids']:,} ids"
        click.echo(f"{split}: {sizes}, {shards:,} {'shard' if shards == 1 else 'shards'}")
    if left_out := [
        f"{counts[key]:,} {label}" for key, label in _LEFT_OUT.items() if counts.get(key)
    ]:
        click.echo(f"left out: {', '.join(left_out)}")
    for example in manifest.skipped_examples[:3]:
        click.echo(f"  {printable(example)}")
    if manifest.settings["val_share"] and not counts["val_documents"]:
        click.echo("There is no val.i16, as no two documents differ. --separator splits text.")
