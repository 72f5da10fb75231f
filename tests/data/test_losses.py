"""`prepare` stops where more than a small share of its input would be lost."""

import gzip
import json
import random
from pathlib import Path

import pytest
import tokenizers
from tokenizers import models

from tests.data.chats import write_rows

LETTERS = ["</s>", "<unk>", "a", "b", " "]
LACKING = {
    "without an unknown token": models.BPE({each: at for at, each in enumerate(LETTERS)}, []),
    "with one for many characters": models.Unigram([(each, -1.0) for each in LETTERS], 1),
}


@pytest.fixture
def prepare(command, corpus):
    def prepare(*arguments, tokenizer=corpus / "tokenizer"):
        status, output, errors = command("prepare", *arguments, "--tokenizer", tokenizer, "--output", "out")
        assert Path("out.idx").exists() == (status == 0)
        return status, " ".join((output + errors).split())

    return prepare


@pytest.mark.parametrize("kind", LACKING)
def test_characters_that_the_tokenizer_lacks(prepare, kind):
    tokenizers.Tokenizer(LACKING[kind]).save("tokenizer.json")
    file = write_rows("text.jsonl", [{"text": "ab " * 100 + "\u4e2d" * 9700}])
    status, words = prepare(file, tokenizer="tokenizer.json")
    assert (status, "no token for 9,700 of 10,000 characters. At most 5%" in words) == (2, True)
    status, words = prepare(file, "--max-left-out", 0.98, tokenizer="tokenizer.json")
    assert (status, "no token for 9,700 characters" in words) == (0, True)


def test_words_that_the_tokenizer_lacks(prepare):
    by_words = tokenizers.Tokenizer(models.WordLevel({"</s>": 0, "<unk>": 1, "cat": 2}, "<unk>"))
    by_words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    by_words.save("tokenizer.json")
    status, words = prepare(write_rows("many.jsonl", [{"text": "cat dog " * 50}]), tokenizer="tokenizer.json")
    assert (status, "50 of 101 tokens are the unknown token" in words) == (2, True)
    assert prepare(write_rows("few.jsonl", [{"text": "cat " * 50 + "dog"}]), tokenizer="tokenizer.json")[0] == 0


@pytest.mark.parametrize(("good", "bad", "status"), [(5, 95, 2), (400, 12, 0), (1, 2, 0)])
def test_records_that_are_skipped(prepare, good, bad, status):
    found, words = prepare(write_rows("text.jsonl", [{"text": "a"}] * good + [{"txt": "a"}] * bad), "--skip-bad")
    assert found == status
    assert ("95 of 100 records could not be read" in words) == bool(status)
    assert f"text.jsonl, line {good + 1}," in words


def test_the_rest_of_a_damaged_file(prepare):
    start = gzip.compress("".join(json.dumps({"text": f"a {number}"}) + "\n" for number in range(9000)).encode())
    Path("text.jsonl.gz").write_bytes(start + random.Random(0).randbytes(2**22))
    status, words = prepare("text.jsonl.gz", "--skip-bad")
    assert (status, "Damage leaves about" in words) == (2, True)


@pytest.mark.parametrize(("count", "size", "status"), [(19, 100, 2), (1, 2**21, 2), (2, 1000, 0)])
def test_files_of_other_formats(prepare, count, size, status):
    Path("books").mkdir()
    Path("books/one.txt").write_text("the cat " * 20)
    for number in range(count):
        Path(f"books/{number}.pdf").write_bytes(bytes(size))
    found, words = prepare("books")
    assert (found, "books/0.pdf" in words) == (status, True)


def test_conversations_that_are_already_rendered_need_a_choice(prepare):
    file = write_rows("text.jsonl", [{"text": "<|im_start|>user\na"}] * 20)
    status, words = prepare(file)
    assert (status, "20 of 20 texts hold chat markers" in words) == (2, True)
    assert prepare(file, "--no-parse-special-tokens")[0] == 0
