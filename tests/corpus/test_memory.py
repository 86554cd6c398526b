"""No process of a build passes 500 MB. Lower limits let smaller inputs show the same."""

import shutil
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from atom_fast.corpus import Manifest
from tests.corpus.support import COMMAND, ENVIRONMENT, PATIENCE, write, zstd_compress

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's prctl and rusage")

MB = 10**6
# One emoji makes Python keep four bytes for every character of a string.
MEGABYTE = "🎹".encode().ljust(MB, b"x")

# A process inherits its parent's peak, so a small one stands between pytest and the build.
# As a subreaper (prctl 36) it also waits for, and so counts, workers that outlive their parent.
MEASURE = """
import contextlib, ctypes, os, resource, subprocess, sys
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
with contextlib.suppress(ChildProcessError):
    while True:
        os.wait()
print(code, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


@pytest.fixture(autouse=True)
def _leave_no_gigabytes(tmp_path):
    yield
    shutil.rmtree(tmp_path)


def run_within_limit(*arguments, limit):
    command = [sys.executable, "-c", MEASURE, *COMMAND, *arguments]
    result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, timeout=PATIENCE)
    code, peak = map(int, result.stdout.split())
    assert code == 0, result.stderr
    assert peak < limit * MB


def build_within_limit(*arguments, workers=1, limit=500):
    run_within_limit("corpus", *arguments, "--out", "out", "--workers", str(workers), limit=limit)
    return Manifest.read("out")


def write_archive(name, head, piece, count, tail):
    write(name, zstd_compress(head) + zstd_compress(piece) * count + zstd_compress(tail))


def test_one_document_of_twice_the_limit():
    with open("a.txt", "wb") as file:
        file.writelines([MEGABYTE] * 200)
    assert build_within_limit("a.txt", workers=2, limit=100).counts["text_bytes"] == 200 * MB
    run_within_limit("verify", "out", limit=100)


def test_a_json_array_on_one_line():
    write_archive("a.json.zst", b"[", b'{"text": "%b"},' % MEGABYTE, 60, b'"end"]')
    assert build_within_limit("a.json.zst", "--dedupe", limit=200).counts["duplicates"] == 59


@pytest.mark.parametrize(
    ("name", "head", "tail"), [("jsonl", b"", b'\n"kept"'), ("json", b"[", b',"kept"]')]
)
def test_a_record_far_over_the_limit(name, head, tail):
    write_archive(f"a.{name}.zst", head + b'"', MEGABYTE, 200, b'"' + tail)
    manifest = build_within_limit(f"a.{name}.zst", "--skip-bad", limit=200)
    assert (manifest.skipped, manifest.counts["text_bytes"]) == ({"over_limit": 1}, 4)


def test_a_record_just_under_the_limit():
    write_archive("a.jsonl.zst", b'{"text": "\\n', MEGABYTE, 33, b'"}')
    assert build_within_limit("a.jsonl.zst").counts["text_bytes"] == 33 * MB + 1


def test_a_record_of_ten_million_values():
    """Parsed whole, each `{},` would take 72 bytes."""
    write_archive("a.jsonl.zst", b'"kept"\n{"text": "a", "meta": [', b"{}," * MB, 10, b"0]}")
    counts = build_within_limit("a.jsonl.zst", "--skip-bad").counts
    assert counts["train_documents"] + counts["val_documents"] + counts["skipped"] == 2


def test_a_parquet_row_group_that_is_small_only_on_disk():
    column = pa.DictionaryArray.from_arrays([0] * 150, [MEGABYTE.decode()])
    pq.write_table(pa.table({"text": column}), "a.parquet", store_schema=False)
    assert build_within_limit("a.parquet", "--dedupe", limit=250).counts["duplicates"] == 149


def test_parquet_rows_that_a_dictionary_makes_look_small():
    texts = pa.DictionaryArray.from_arrays([0] * 600 + [1] * 300, ["short", MEGABYTE.decode()])
    pq.write_table(pa.table({"text": texts}), "a.parquet", store_schema=False)
    assert build_within_limit("a.parquet", "--dedupe", limit=250).counts["duplicates"] == 898


def test_a_csv_row_just_under_the_limit_and_one_far_over_it():
    head = b'id,text\n1,"' + MEGABYTE * 16 + b'"\n2,"'
    write_archive("a.csv.zst", head, MEGABYTE, 200, b'"\n')
    manifest = build_within_limit("a.csv.zst", "--skip-bad")
    assert (manifest.skipped, manifest.counts["text_bytes"]) == ({"over_limit": 1}, 16 * MB)
