import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import tokenizers
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from pretrain_engine import ConfigError
from pretrain_engine.data.bpe import train_tokenizer
from pretrain_engine.data.prepare import check_output, prepare
from pretrain_engine.data.readers import Corpus
from pretrain_engine.data.streams import FileStream
from pretrain_engine.data.token_files import TokenWriter
from pretrain_engine.data.tokenizer import load_tokenizer
from tests.runs import python

TEXTS = ["the cat\nsees a dog", "naïve 🐦\u2028bird"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def documents(name, content, **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(Corpus.find([name], **options))


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        b"\xfe\xff" + LINES.encode("utf-16-be"),
        LINES.replace("}\n", "}\r\n"),
        LINES.replace("}\n", "}\n \n\n"),
        LINES.rstrip(),
        LINES.replace('"text"', '"Text"'),
        LINES + '{"text": ""}\n{"text": null}\n',
    ],
)
def test_jsonl_as_people_save_it(content):
    assert documents("données 1.JSONL", content) == TEXTS


def test_a_text_file_is_one_document_whatever_its_line_ends():
    assert documents("a.txt", "one\r\n\r\ntwo\r\n".encode("utf-8-sig")) == ["one\n\ntwo\n"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", LINES + "{oops\n", r"a.jsonl, line 3, is not valid JSON"),
        ("a.jsonl", '{"body": "x"}', r"line 1, has no key 'text', but \['body'\]"),
        ("a.jsonl", '{"text": 5}', "holds int"),
        ("a.jsonl", '["x"]', "not a JSON object"),
        ("a.jsonl", '{"text": "\\ud83d"}', "surrogate"),
        ("a.txt", "fine\ncafé".encode("latin-1"), "line 2, is not UTF-8"),
        ("a.txt", "no mark".encode("utf-16-le"), "is not UTF-8"),
        ("a.txt", " \n", "holds no text"),
        ("a.pdf", "x", "is not a .txt, .raw or .jsonl file"),
    ],
)
def test_bad_input_is_named(name, content, words):
    with pytest.raises(ConfigError, match=words):
        documents(name, content)


def test_folders_and_globs_give_each_file_once_in_a_stable_order():
    for name in ("d/b.txt", "d/a.txt", "d/sub/c.txt", "d/.hidden.txt", "d/.git/x.txt", "d/notes.pdf"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
    found = Corpus.find(["d/b*", "d"])
    assert list(found) == ["d/b.txt", "d/a.txt", "d/sub/c.txt"]
    assert found.passed_over == [Path("d/notes.pdf")]


def test_megatron_reads_the_tokenizers_own_ids(corpus):
    reference = tokenizers.Tokenizer.from_file(str(corpus / "tokenizer/tokenizer.json"))
    end = reference.token_to_id("<|endoftext|>")
    expected = [[*reference.encode(text).ids, end] for text in TEXTS]
    reference.enable_truncation(2)  # settings in the file must not cut or pad documents
    reference.enable_padding(length=50)
    reference.save("bare.json")
    Path("in.jsonl").write_text(LINES + '{"text": "a <|endoftext|> b"}\n{"text": ""}', encoding="utf-8")

    written = prepare(Corpus.find(["in.jsonl"]), load_tokenizer("bare.json"), "out/data")
    dataset = IndexedDataset("out/data")
    *first, spelt = (dataset[number].tolist() for number in range(len(dataset)))
    assert first == expected
    assert spelt.count(end) == 1
    assert reference.decode(spelt) == "a <|endoftext|> b"
    assert (written["documents"], written["empty_documents"]) == (3, 1)
    assert written["tokens"] == dataset.sequence_lengths.sum()


@pytest.mark.parametrize("vocab_size", [2**16, 2**16 + 1])
def test_files_are_byte_for_byte_megatrons(vocab_size):
    import numpy as np

    content = [[1, vocab_size - 1], [3], [4, 5, 6]]
    builder = IndexedDatasetBuilder("theirs.bin", dtype=np.uint16 if vocab_size == 2**16 else np.int32)
    with TokenWriter("ours", vocab_size) as writer:
        for document in content:
            writer.add(document)
            builder.add_document(document, [len(document)])
        writer.finish({})
    builder.finalize("theirs.idx")
    for suffix in (".bin", ".idx"):
        assert Path("ours" + suffix).read_bytes() == Path("theirs" + suffix).read_bytes()
    assert FileStream("theirs").read(1, 4).tolist() == [vocab_size - 1, 3, 4, 5]


def test_nothing_is_lost_or_left_behind(corpus):
    Path("in.jsonl").write_text(LINES + "{oops", encoding="utf-8")
    with pytest.raises(ConfigError):
        prepare(Corpus.find(["in.jsonl"]), load_tokenizer(str(corpus / "tokenizer")), "out/data")
    assert list(Path("out").iterdir()) == []
    with pytest.raises(ConfigError, match="already exists"):
        check_output(str(corpus / "a"), overwrite=False)
    Path("mine.json").write_text("[]")
    with pytest.raises(ConfigError, match="a file of yours"):
        check_output("mine", overwrite=True)
    with pytest.raises(ConfigError, match="already holds a tokenizer"):
        train_tokenizer(["x"], 300, corpus / "tokenizer")


def test_damaged_token_files_are_named(corpus):
    for suffix in (".bin", ".idx"):
        shutil.copy(corpus / f"a{suffix}", f"a{suffix}")
    Path("a.bin").write_bytes(Path("a.bin").read_bytes()[:100])
    with pytest.raises(ConfigError, match=r"a\.bin has 100 bytes"):
        FileStream("a")
    Path("a.idx").write_text("not an index at all")
    with pytest.raises(ConfigError, match="not Megatron token data"):
        FileStream("a")


def test_tokenizer_from_a_folder_or_a_file_is_the_same(corpus):
    shutil.copy(corpus / "tokenizer/tokenizer.json", "alone.json")
    names = (corpus / "tokenizer", corpus / "tokenizer/tokenizer.json", "alone.json")
    identities = [load_tokenizer(str(name)).identity | {"name": ""} for name in names]
    assert identities == [identities[0]] * 3
    assert (identities[0]["vocab_size"], identities[0]["eod"]) == (300, 0)
    Path("empty").mkdir()
    for name, words in (("./typo", "not a file or a folder"), ("empty", "empty")):
        with pytest.raises(ConfigError, match=words):
            load_tokenizer(name)


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        gated = "gated" in self.path
        self.send_response(403 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def test_gated_and_misspelt_hub_ids_say_what_to_do(monkeypatch, tmp_path):
    script = """
from pretrain_engine.data.tokenizer import ConfigError, load_tokenizer
for name in ("maker/gated", "maker/mispelt"):
    try:
        load_tokenizer(name)
    except ConfigError as error:
        print(error)
"""
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        gated, misspelt = python("-c", script).stdout.splitlines()
        hub.shutdown()
    assert "maker/gated is gated. Accept its terms" in gated
    assert "does not offer it. Check the spelling" in misspelt
