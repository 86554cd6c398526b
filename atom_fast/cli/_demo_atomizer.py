"""The demo's first half: a text's spans."""

import click

from atom_fast import _native, reference
from atom_fast.atoms import Atomizer
from atom_fast.cli import _report as report
from atom_fast.cli._agreement import matching_packets
from atom_fast.cli._spans import span_line

_SHOWN_PACKETS = 12
_COMPARED_BYTES = 30_000  # The reference is too slow for a whole text.


def show_atomizer(source: str, text: bytes) -> bool:
    """Returns whether every packet was the reference's."""
    report.heading("Atomizer", f"C++, {_native.active_isa()}")
    atomizer = Atomizer()
    report.line("text", f"{source}, {len(text):,} bytes in {len(atomizer.segment(text)):,} spans")

    excerpt = text[:_COMPARED_BYTES]
    found = atomizer.atomize(excerpt)
    click.echo()
    for packet in found[:_SHOWN_PACKETS]:
        click.echo(span_line(packet))
    click.echo()

    oracle = reference.Atomizer()
    agreed = report.agreement(
        "agreement", *matching_packets(found, oracle.encode_bytes(excerpt)), "packets"
    )
    compiled, plain = report.best_seconds(
        lambda: atomizer.atomize(excerpt), lambda: oracle.encode_bytes(excerpt), rounds=3
    )
    report.line("atomize", f"{len(excerpt) / compiled / 1e6:,.2f} MB/s")
    report.line("Python reference", f"{len(excerpt) / plain / 1e6:,.2f} MB/s")
    report.line(
        "speed-up", f"{plain / compiled:,.0f}x, with features, on the first {len(excerpt):,} bytes"
    )
    return agreed
