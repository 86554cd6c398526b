"""`atom-fast verify`"""

import sys
from pathlib import Path

import click


@click.command()
@click.argument(
    "folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
def verify(folder: Path) -> None:
    """Check the corpus in DIR: each shard's size, hash and structure, and the manifest's counts.

    Prints each fault, and then exits with 1.
    """
    from atom_fast._base.progress import progress_bar
    from atom_fast.corpus import Manifest, faults

    shards = Manifest.read(folder).shards
    ids = sum(shard.ids for shard in shards)
    found = 0
    with progress_bar("Verifying", 2 * ids, None) as bar:
        for fault in faults(folder, bar.update):
            found += 1
            with bar.external_write_mode(sys.stdout):
                click.echo(fault)
    if found:
        raise click.ClickException(f"found {_counted(found, 'fault')}")
    documents = _counted(sum(shard.documents for shard in shards), "document")
    click.echo(f"No faults in {_counted(len(shards), 'shard')}: {documents}, {ids:,} ids.")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
