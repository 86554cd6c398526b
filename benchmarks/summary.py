"""Chooses the few figures that the README, the summary and the charts show."""

import math
from typing import NamedTuple

from benchmarks.results import Case, Run, figure

# ATOM's own class, timed apart from these benchmarks: they do not install it.
ATOM_MB_PER_SECOND = 0.04

ENGLISH = "english, 4 MB, span 32, linguistic"
GPU_STEP = "bitmask, penalties, top-k 50, top-p 0.9"


class Highlight(NamedTuple):
    """A case under a reader's name for it, and the entries worth showing beside it."""

    title: str
    table: str
    pattern: str
    beside: tuple[str, ...] = ()

    def case(self, run: Run) -> Case:
        return run.find(self.table, self.pattern)


SEGMENT = Highlight("`segment`: span boundaries only", "segment", ENGLISH, ("reference",))
REUSED = Highlight(
    "`atomize`: features into a reused matrix", "atomize(out=...)", ENGLISH, ("reference",)
)
FRESH = Highlight("`atomize`: features into a new matrix", "atomize", ENGLISH, ("reference",))
UNREAD = Highlight(
    "Drop-in `encode`: features not read", "encode_bytes, features unread", ENGLISH, ("reference",)
)
READ = Highlight(
    "Drop-in `encode`: features read", "encode_bytes, features read", ENGLISH, ("reference",)
)
STEP = Highlight(
    "`Sampler.step`: top-k 50 and top-p 0.9",
    "sampler by filter",
    "top-k 50, top-p 0.9; 1 x 131,072 *",
    ("transformers", "llama.cpp"),
)
FLAT_STEP = Highlight(
    "`Sampler.step`: top-p 0.9 on flat logits",
    "sampler by logits",
    "top-p 0.9; 1 x 131,072 flat *",
    STEP.beside,
)
LOOP_OF_ONE, LOOP_OF_EIGHT = (
    Highlight(
        f"Whole distilgpt2 loop with top-p 0.9, batch of {rows}, per token",
        "decode loop",
        f"distilgpt2, top-p 0.9; {rows} x *",
        ("transformers",),
    )
    for rows in (1, 8)
)
END_TO_END = [
    Highlight(f"SmolLM2-135M `generate`, two threads, per token: {title}", "generate", case, beside)
    for title, case, beside in [
        (
            "editing a text with lookup, greedy",
            "editing, greedy, lookup",
            ("transformers", "transformers' lookup"),
        ),
        ("filling a JSON Schema with lookup", "JSON Schema, *", ("our loop without drafts",)),
        (
            "open-ended text with lookup",
            "open-ended, lookup",
            ("transformers", "our loop without drafts"),
        ),
        (
            "a draft model that does not pay",
            "open-ended, draft *",
            ("transformers", "our loop without drafts"),
        ),
        ("32 answers of 8 to 128 tokens", "32 prompts, *", ("transformers",)),
        ("8 answers to a 400-token prompt", "n=8, *", ("transformers",)),
    ]
]
FUSED_HEAD = [
    Highlight(
        "`step_from_hidden`, SmolLM2-135M's head, two threads: top-k 50",
        "output head",
        "SmolLM2, float32",
        ("F.linear and step",),
    ),
    Highlight(
        "distilgpt2 `generate(fuse_head=True)`, two threads, per token: top-k 50",
        "generate with a fused head",
        "distilgpt2",
        ("transformers",),
    ),
]

ATOMIZER = [SEGMENT, REUSED, FRESH, UNREAD, READ]
HEADLINES = [SEGMENT, REUSED, READ, STEP, LOOP_OF_ONE, LOOP_OF_EIGHT, *FUSED_HEAD, *END_TO_END]
CPU_SUMMARY = [
    SEGMENT,
    REUSED,
    READ,
    Highlight("Id stream: `encode_array`", "encode_array", "english, 4 MB"),
    Highlight(
        "Corpus build from text, 2 workers",
        "Corpus builder",
        "*text with separators*",
        ("write and fsync",),
    ),
    STEP,
    FLAT_STEP,
    LOOP_OF_ONE,
    LOOP_OF_EIGHT,
    *FUSED_HEAD,
    *END_TO_END,
    Highlight(
        "Warm JSON grammar, 200 masks of 50k tokens",
        "grammar, later walks",
        "JSON, 50k tokens",
        ("xgrammar", "llguidance"),
    ),
    Highlight("`token_nats`, 512 x 262,144 logits", "token_nats", "*", ("cross_entropy by row",)),
    Highlight(
        "`token_logprobs` with entropy, forward and backward, 512 x 49,152 logits",
        "token_logprobs",
        "* float32, with entropy",
        ("log_softmax",),
    ),
]
GPU_SUMMARY = [
    Highlight(title, table, pattern, ("transformers",))
    for title, table, pattern in [
        ("Bitmask, penalties, top-k and top-p, 1 row", "GPU by filter", f"{GPU_STEP}; 1 x *"),
        ("The same, 256 rows", "GPU by filter", f"{GPU_STEP}; 256 x *"),
        ("Top-p alone on flat logits, 1 row", "GPU by logits", "top-p 0.9; 1 x * flat *"),
    ]
]


def highlight_rows(run: Run, highlights: list[Highlight]) -> list[list[str]]:
    rows = [["Work", "atom_fast", "Compared with others"]]
    for highlight in highlights:
        case = highlight.case(run)
        present = [label for label in highlight.beside if label in case.others]
        rows.append([highlight.title, case.speed, ", ".join(_beside(case, x) for x in present)])
    return rows


def _beside(case: Case, label: str) -> str:
    if label in case.limits:
        return f"{case.versus(label)} as long as a plain {label}"
    name = "our Python reference" if label == "reference" else label
    return f"{case.versus(label)} as fast as {name}"


def beside_atom(run: Run) -> str:
    """The ratio is rounded down to one digit, since ATOM's figure has no more."""
    rate = 1e-6 / READ.case(run).ours
    ratio = rate / ATOM_MB_PER_SECOND
    step = 10 ** math.floor(math.log10(ratio))
    return (
        f"With every packet's features read, the drop-in `encode` runs at about {rate:.0f} MB/s. "
        f"That is about {figure(ratio // step * step)} times\nATOM's own class, which was "
        f"measured separately at {ATOM_MB_PER_SECOND} MB/s and is not part of our benchmark."
    )


def gpu_headline(run: Run) -> str:
    one, many, flat = (highlight.case(run) for highlight in GPU_SUMMARY)
    peer = "transformers"
    return (
        f"On an {run.hardware}, a step with a bitmask, penalties, top-k and top-p takes "
        f"{one.speed} for one row and {many.speed}\nfor 256 in a CUDA graph, {one.versus(peer)} "
        f"and {many.versus(peer)} as fast as transformers. Top-p alone on one row of flat logits\n"
        f"takes {flat.speed}, which is {flat.versus(peer)} the speed of transformers."
    )
