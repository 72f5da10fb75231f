"""Texts in each format, written by that format's usual library, and the ids that must come of them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import zstandard
from megatron.core.datasets.indexed_dataset import IndexedDataset

from pretrain_engine.data.preparing.prepare import Choices, prepare
from pretrain_engine.data.text.corpus import Corpus
from pretrain_engine.data.text.reading import ReadOptions

PACKERS = {".gz": gzip.compress, ".zst": zstandard.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


def as_jsonl(texts, **options):
    return "".join(json.dumps({"id": 1, "text": text}, **{"ensure_ascii": False} | options) + "\n" for text in texts)


def as_table(texts, **dialect):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows([("id", "text", "n"), *((1, text, 2) for text in texts)])
    return out.getvalue()


def as_array(texts, **options):
    return json.dumps([{"id": [1, {}], "text": text} for text in texts], **{"ensure_ascii": False} | options)


def as_parquet(texts, kind=None):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"id": range(len(texts)), "text": pyarrow.array(texts, kind)}), out)
    return out.getvalue()


def as_tar(members):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return out.getvalue()


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(name)


def read_back(prefix="out/data"):
    """Each document's ids, by Megatron's reader."""
    dataset = IndexedDataset(prefix)
    return [dataset[number].tolist() for number in range(len(dataset))]


def prepared(tokenizer, *names, choices=None, prefix="out/data", **options):
    return prepare(Corpus.find(names, ReadOptions(**options)), tokenizer, prefix, Choices(**choices or {}))
