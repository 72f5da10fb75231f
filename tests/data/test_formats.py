"""Each format, as people really save it, gives the tokenizer's own ids. What cannot be read is named."""

import io
import json
import os
import random
import tracemalloc
import zlib
from pathlib import Path

import datasets
import pyarrow
import pyarrow.feather
import pytest
import zstandard

from pretrain_engine import ConfigError
from pretrain_engine.data.text import decoding, json_records, plain
from pretrain_engine.data.text.corpus import Corpus
from pretrain_engine.data.text.reading import RECORD_LIMIT, Reading, ReadOptions
from tests.data.writing import PACKERS, as_array, as_jsonl, as_parquet, as_table, as_tar, prepared, read_back, write
from tests.runs import python

TEXTS = ['the cat\nsees, "a"; dog', " naïve 🐦\u2028bird\x85\tend ", "007"]
LINES = as_jsonl(TEXTS)
AS_TEXT = {
    "a.jsonl": LINES,
    "a.ndjson": as_jsonl(TEXTS, ensure_ascii=True),
    "lines.json": LINES,
    "array.json": as_array(TEXTS) + "\n",
    "indented.json": as_array(TEXTS, indent=2) + "\n",
    "objects.json": as_jsonl(TEXTS, indent=2),
    "a.csv": as_table(TEXTS),
    "semicolons.csv": as_table(TEXTS, delimiter=";"),
    "a.tsv": as_table(TEXTS, delimiter="\t"),
}
QUIRKS = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16, big-endian": lambda text: b"\xfe\xff" + text.encode("utf-16-be"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no final newline": lambda text: text.removesuffix("\n").encode(),
    "another case of key": lambda text: text.replace("text", "Text").encode(),
}


@pytest.mark.parametrize("quirk", QUIRKS)
@pytest.mark.parametrize("name", AS_TEXT)
def test_records_as_people_save_them(tokenizer, ids_of, name, quirk):
    prepared(tokenizer, write(f"mes données/{name.upper()}", QUIRKS[quirk](AS_TEXT[name])))
    assert read_back() == ids_of(TEXTS)


PROSE = "one two\n three\n\n \nfour 🐦\u2028five\n"


@pytest.mark.parametrize("quirk", list(QUIRKS)[:8])
@pytest.mark.parametrize(
    ("split_at", "texts"),
    [
        (None, [PROSE]),
        ("blank-lines", ["one two\n three", "four 🐦\u2028five"]),
        ("lines", ["one two", " three", "four 🐦\u2028five"]),
    ],
)
def test_plain_text_as_people_save_it(tokenizer, ids_of, quirk, split_at, texts):
    prepared(tokenizer, write("a.txt", QUIRKS[quirk](PROSE)), write("b.RAW", PROSE), split_at=split_at)
    assert read_back() == ids_of(texts * 2)


@pytest.mark.parametrize("suffix", PACKERS)
def test_every_text_format_under_each_compression(tokenizer, ids_of, suffix):
    pack = PACKERS[suffix]
    for name, content in (AS_TEXT | {"z.txt": PROSE}).items():
        raw = content.encode("utf-16")
        write(f"d/{name}{suffix.upper()}", pack(raw[:21]) + pack(raw[21:]))  # two streams, as parallel packers write
    prepared(tokenizer, "d")
    assert read_back() == ids_of([*TEXTS * len(AS_TEXT), PROSE])


@pytest.mark.parametrize("suffix", PACKERS)
def test_zeros_after_a_compressed_stream_are_padding(tokenizer, ids_of, suffix):
    write(f"a.jsonl{suffix}", (PACKERS[suffix](LINES.encode()) + bytes(512)) * 2)
    prepared(tokenizer, f"a.jsonl{suffix}")
    assert read_back() == ids_of(TEXTS * 2)


def as_feather(texts):
    pyarrow.feather.write_feather(pyarrow.table({"text": texts}), content := io.BytesIO(), chunksize=2)
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.parquet", as_parquet(TEXTS), TEXTS),
        ("a.parquet", as_parquet(TEXTS, pyarrow.dictionary(pyarrow.int32(), pyarrow.string())), TEXTS),
        ("a.parquet", as_parquet([text.encode() for text in TEXTS]), TEXTS),
        ("strings.json", json.dumps(TEXTS), TEXTS),
        ("joined.jsonl", LINES.encode("utf-8-sig") * 2, TEXTS * 2),
        ("joined.csv", as_table(TEXTS) * 2, TEXTS * 2),
        ("feather.arrow", as_feather(TEXTS), TEXTS),
        ("excel.csv", "sep=;\nid; Text ;;\n1;a, b;;\n;;;\n2;c\n", ["a, b", "c"]),
        ("title.csv", "Reviews, 2026\n\nid,text,n\n1,a,2\n", ["a"]),
        ("padded.csv", 'Reviews;;\n"from; May";;\n;;\nid;Text;n\n1;a, b;2\n', ["a, b"]),
        ("commas.tsv", 'id,text\n1,"a, b"\n', ["a, b"]),
        ("title.tsv", 'Reviews\nid\t"text"\n1\t"a\tb"\n', ["a\tb"]),
        ("spaces.txt", " \n\n  indented \n\n\tlast  \n \n ", ["  indented \n\n\tlast  \n"]),
        ("marked.csv", "text\nhello\ntext\n".encode("utf-8-sig") * 2, ["hello", "text"] * 2),
        ("spaced.csv", 'id, text\n1, "He said ""hi"""\n', ['He said "hi"']),
        ("open.tsv", 'id\ttext\n1\t"Open\n2\tsecond\n3\t6 feet 2"\n', ['"Open', "second", '6 feet 2"']),
        ("inner.tsv", 'id\ttext\n1\t"To be"\n2\tsay "hi"\n', ['"To be"', 'say "hi"']),
        ("joined.tar", as_tar({"a.txt": b"one"}) + as_tar({"b.txt": b"two"}), ["one\n", "two\n"]),
        ("wiki.train.tokens", " = Title = \n", [" = Title = \n"]),
        ("bare.tsv", 'id\ttext\n1\t"Go," she said\n2\t"Yes"\n', ['"Go," she said', '"Yes"']),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value else "",
)
def test_further_forms(tokenizer, ids_of, name, content, texts):
    prepared(tokenizer, write(name, content))
    assert read_back() == ids_of(texts)


MEMBER = zstandard.compress(LINES.encode())


def test_a_tar_is_read_in_place(tokenizer, ids_of):
    members = {"./b.jsonl.zst": MEMBER, "._b.jsonl.zst": b"junk", "../a.jsonl.zst": MEMBER, "README": b"x"}
    outcome = prepared(tokenizer, write("in/a.jsonl.zst.tar", as_tar(members)))
    assert read_back() == ids_of(TEXTS * 2)
    assert "such as in/a.jsonl.zst.tar/README" in outcome.remarks[0]
    assert not list(Path().rglob("*.zst"))


def test_a_hugging_face_dataset_from_a_saved_folder_or_by_name(tokenizer, ids_of, monkeypatch):
    splits = {"train": TEXTS, "validation": ["held out"]}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": texts}) for name, texts in splits.items()})
    saved.save_to_disk("saved", num_shards={"train": 2, "validation": 1})
    prepared(tokenizer, "saved", "saved@validation")
    assert read_back() == ids_of([*TEXTS, "held out"])
    with pytest.raises(ConfigError, match="is a single split"):
        prepared(tokenizer, "saved/train@validation")

    def from_the_folder(name, config, **options):
        asked.append((name, config, options))
        return load(os.path.abspath("repository"), cache_dir="cache", **options)

    asked, load = [], datasets.load_dataset
    for number, texts in enumerate((TEXTS[:2], TEXTS[2:])):
        write(f"repository/data/test-0000{number}-of-00002.parquet", as_parquet(texts))
    monkeypatch.setattr(datasets, "load_dataset", from_the_folder)
    prepared(tokenizer, "maker/corpus:en@test")
    assert (read_back(), asked) == (ids_of(TEXTS), [("maker/corpus", "en", {"split": "test", "streaming": True})])
    with pytest.raises(ConfigError, match="no file or folder here, and does not open as a Hugging Face dataset"):
        prepared(tokenizer, "hf:maker/corpus@nonsense")


@pytest.mark.slow
def test_the_command_streams_a_dataset_by_name(corpus, ids_of, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    write("maker/corpus/train.jsonl", as_jsonl(TEXTS))  # `datasets` takes a folder of that name first
    command = ("-m", "pretrain_engine", "prepare", "hf:maker/corpus", "--output", "out/data")
    assert python(*command, "--tokenizer", corpus / "tokenizer").returncode == 0
    assert read_back() == ids_of(TEXTS)


def test_folders_and_globs_give_each_file_once_in_a_stable_order(tokenizer, ids_of):
    hidden = ("d/.hidden.txt", "d/.git/x.txt", "d/__MACOSX/a.txt", "d/~$a.csv", "d/Thumbs.db")
    for name in ("d/b.txt", "d/z.txt", "d/a.txt", "d/sub/c.txt", "d/notes.pdf", *hidden):
        write(name, name + "\n")
    Path("d/sub/back").symlink_to("..")
    for _ in range(2):  # the second time, its own output lies there too
        outcome = prepared(tokenizer, "d/b*", "d", prefix="d/out")
        assert read_back("d/out") == ids_of(["d/b.txt\n", "d/a.txt\n", "d/z.txt\n", "d/sub/c.txt\n"])
        assert outcome.remarks == ["Warning: 1 files of other formats are left out, such as d/notes.pdf."]


def test_empty_and_null_text_is_counted(tokenizer, ids_of):
    texts = ["", "kept", None, " \n"]
    files = {"a.jsonl": as_jsonl(texts), "a.json": as_array(texts), "a.csv": as_table(texts), "a.txt": ""}
    outcome = prepared(tokenizer, *map(write, files, files.values()), write("a.parquet", as_parquet(texts)))
    assert (read_back(), outcome.description["empty_documents"]) == (ids_of(["kept"] * 4), 13)


def cut(content):
    return content[: len(content) - 12]


MANY = as_jsonl(random.Random(0).randbytes(20).hex() for _ in range(3)).encode()
BETWEEN = '{{"text": "before"}}\n{}\n{{"text": "after"}}\n'.format
BOTH = ["before", "after"]


@pytest.mark.parametrize(
    ("name", "content", "words", "kept"),
    [
        ("a.jsonl", BETWEEN("{oops"), "a.jsonl, line 2, is not valid JSON", BOTH),
        ("a.jsonl", BETWEEN('{"body": "x", "id": 1}'), r"line 2, has no key 'text', but \['body', 'id'\]", BOTH),
        ("a.jsonl", BETWEEN('{"text": 5}'), "line 2, holds int", BOTH),
        ("a.jsonl", BETWEEN('["x"]'), "line 2, is not a JSON object", BOTH),
        ("a.jsonl", BETWEEN('{"text": "\\ud83d"}'), "line 2, has .* half of a surrogate pair", BOTH),
        ("a.jsonl", BETWEEN('{"text": "é"}').encode("latin-1"), "line 2, is not UTF-8 text", BOTH),
        ("a.txt", "fine\ncafé\nend".encode("latin-1"), "a.txt, line 2, is not UTF-8 text", ["fine\nend\n"]),
        ("a.txt", "fine\nend".encode("utf-16")[:-1], "line 2, is not UTF-16 text", ["fine\n"]),
        ("a.json", '[{"text": "before"},\n{"b": 1},\n{"text": "after"}]', "line 2, has no key", BOTH),
        ("a.json", '[{"text": "before"},\n\n{"text": oops}, {"text": "is lost"}]', "line 3, is not valid", BOTH[:1]),
        ("a.json", '[{"text": "before"},\n{"text": "cut sh', "line 2, is cut short", BOTH[:1]),
        ("a.json", '[{"text": "before"}', "line 1, is cut short", BOTH[:1]),
        ("a.csv", "id,text\n1,before\n2,not, quoted\n3,after\n", "line 3, has 3 cells, and the header names 2", BOTH),
        ("a.csv", "id,text,,\n1,before,,\n2,not, quoted,\n3,after,,\n", "line 3, has 4 cells", BOTH),
        ("a.tsv", 'id\ttext\n1\tbefore\n2\t"cut sh', "line 3, is not a valid row", BOTH[:1]),
        ("a.csv", 'id,text\n1,before\n2,"never closed\n3,after\n', "line 3, is not a valid row", BOTH[:1]),
        ("a.parquet", cut(as_parquet(BOTH)), "a.parquet, row 1, is cut short", []),
        ("a.parquet", as_parquet([b"before", b"\xff", b"after"]), "row 2, has undecodable bytes", BOTH),
        ("a.jsonl.gz", b"", "line 1, is cut short", []),
        ("a.jsonl.zst", LINES, r"is not sound \.zst data", []),
        *(
            (f"a.jsonl{suffix}", pack(LINES.encode()) + rest, f"a.jsonl{suffix}, line 4, {words}", TEXTS)
            for suffix, pack in PACKERS.items()
            for rest, words in ((pack(MANY)[:20], "is cut short"), (b"a damaged second stream", "is not sound"))
        ),
        ("a.tar", as_tar({"a.jsonl.zst": MEMBER, "b.jsonl.zst": MEMBER})[:1024], "is cut short", TEXTS),
        ("a.tar", as_tar({"a.jsonl.zst": MEMBER, "b.jsonl.zst": MEMBER})[:1560], "b.jsonl.zst.* is cut short", TEXTS),
        ("a.tar", as_tar({"in/a.jsonl": BETWEEN("{").encode()}), "a.tar/in/a.jsonl, line 2, is not valid", BOTH),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_a_fault_is_named_or_on_request_skipped_and_counted(tokenizer, ids_of, name, content, words, kept):
    names = write(name, content), write("z.txt", "next file")
    with pytest.raises(ConfigError, match=f"{words}.*--skip-bad"):
        prepared(tokenizer, *names)
    assert not Path("out/data.bin").exists()
    outcome = prepared(tokenizer, *names, skip_bad=True)
    assert (read_back(), outcome.description["skipped"]) == (ids_of([*kept, "next file\n"]), 1)
    assert name in outcome.remarks[1]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "id,body\n1,x\n", r"no single column 'text', but \['id', 'body'\]"),
        ("a.csv", "My reviews\ntext\nx\n", "If that line is a title, remove the lines above the header in line 2"),
        ("a.csv", ",kind,body\n0,text,x\n1,text,y\n", r"no single column 'text', but \['', 'kind', 'body'\]"),
        ("a.csv", "Reviews\nid,body\n1,x\n", r"line 2, has no single column 'text', but \['id', 'body'\]"),
        ("a.tsv", "sentence\nWe hold audio, text, and video\nred, green, blue\n", r"but \['sentence'\]"),
        ("a.parquet", as_parquet([1, 2]), "holds int64 in the column 'text'"),
        ("a.jsonl", '{"body": "x"}', "holds no text.*has no key"),
        ("a.txt", " \n", "holds no text"),
        ("a.pdf", "x", r"is not a \.txt, \.raw"),
    ],
    ids=lambda _: "",
)
def test_input_without_any_text_is_an_error_even_when_skipping(tokenizer, name, content, words):
    with pytest.raises(ConfigError, match=words):
        prepared(tokenizer, write(name, content), skip_bad=True)


@pytest.mark.parametrize("name", ["a.jsonl.zst", "a.json.zst", "a.csv.zst", "a.jsonl.gz"])
def test_an_endless_record_is_refused_at_the_limit_also_when_compressed(name):
    packer = zlib.compressobj(1, wbits=31) if name.endswith(".gz") else zstandard.ZstdCompressor(1).compressobj()
    start = {"jsonl": b'{"text": "', "json": b'[{"text": "', "csv": b"text\n"}[name.split(".")[1]]
    content = packer.compress(start) + b"".join(packer.compress(b"a" * 2**24) for _ in range(20))
    tracemalloc.start()
    with pytest.raises(ConfigError, match=f"begins a record of more than {RECORD_LIMIT:,} characters"):
        list(Corpus.find([write(name, content)]))  # cut short, which a reader that got so far would have said
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * RECORD_LIMIT


def documents(name, **options):
    (file,), held = Corpus.find([name]).inputs, ""
    for text, is_last in file.read(Reading(ReadOptions(**options))):
        held += text
        if is_last:
            yield held
            held = ""


@pytest.mark.parametrize("seed", range(40))
def test_random_texts_come_back_from_any_format_whatever_the_buffers_size(monkeypatch, seed):
    choose = random.Random(seed)
    size = choose.choice([5, 23, 200])
    for module, name in ((json_records, "_BLOCK"), (decoding, "_FRAGMENT"), (plain, "_PIECE")):
        monkeypatch.setattr(module, name, max(size, 40) if name == "_BLOCK" else size)
    signs = [*"ab ,;\t\n\"'\\[]{}:é中🐦\u2028\ufeff", "null", "\n\n"]
    texts = ["x" + "".join(choose.choices(signs, k=choose.randint(0, 60))) + "x" for _ in range(choose.randint(1, 9))]
    lines = [line for text in texts for line in text.split("\n") if line.strip() and line[:5].strip()]
    forms = [
        ("a.jsonl", as_jsonl(texts, ensure_ascii=seed % 2), texts, None),
        ("a.json", as_array(texts, ensure_ascii=seed % 2, indent=choose.choice([None, 1])), texts, None),
        ("a.csv", as_table(texts), texts, None),
        ("a.tsv", as_table(texts, delimiter="\t"), texts, None),
        ("a.txt", "\n".join(texts), ["\n".join(texts) + "\n"], None),
        ("a.txt", "\n\n".join(lines), lines, "lines"),
        (
            "a.txt",
            "\n\n".join(f"{line}\n{line}" for line in lines),
            [f"{each}\n{each}" for each in lines],
            "blank-lines",
        ),
    ]
    for name, content, expected, split_at in forms:
        suffix, encoding = choose.choice(["", *PACKERS]), choose.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
        raw = content.replace("\n", choose.choice(["\n", "\r\n"])).encode(encoding)
        assert list(documents(write(name + suffix, PACKERS.get(suffix, bytes)(raw)), split_at=split_at)) == expected


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", "Text, 2024\nid,text\n1,a\n2,b\n", ["a", "b"]),
        ("a.csv", "text,2024-05-01\nby the team\n\ntext,id\na,1\n", ["a"]),
        ("a.csv", "Text, 2024\nid;text;n\n1;a, b;2\n", ["a, b"]),
        ("a.csv", "Text\nid,text\n1,a\n", ["a"]),
        ("a.tsv", "Text\t2024\nid\ttext\n1\ta\n", ["a"]),
        # In these, the first line is the header.
        ("a.csv", "type,text\ntext,a\nimage,b\n", ["a", "b"]),
        ("a.csv", "Type,Text\ntext,a\ntext,b\n", ["a", "b"]),
        ("a.csv", "id,Text\n1,text\n", ["text"]),
        ("a.csv", 'Text,2024\n"a\nid,text\nb",1\n', ["a\nid,text\nb"]),
    ],
)
def test_a_title_that_names_the_column_is_not_taken_for_the_header(name, content, texts):
    assert list(Corpus.find([write(name, content)])) == texts


@pytest.mark.parametrize("title", ["Text, reviews", "Text,Reviews", "text, all of it"])
def test_two_lines_that_could_each_be_the_header_are_named(title):
    with pytest.raises(ConfigError, match="could be its header, line 1 and line 2"):
        list(Corpus.find([write("a.csv", f"{title}\nid,text\n1,a\n")]))


def tool(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


def chat_with(tool_name, arguments, *tools):
    call = {"type": "function", "function": {"name": tool_name, "arguments": arguments}}
    turns = [{"role": "user", "content": "a/b é"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    return {"messages": turns, "tools": list(tools)}


@pytest.mark.parametrize("source", ["a.parquet", "saved", "hf:maker/parquet", "hf:maker/lines"])
def test_what_datasets_stores_as_json_is_read_as_it_was_written(monkeypatch, source):
    records = [
        chat_with("weather", {"city": "Oslo", "unit": None}, tool("weather", city={"type": "string", "default": None})),
        chat_with("add", {"a": 0.25, "b": [1, 2]}, tool("add", a={"type": "number"}), tool("wait", s={"enum": [1]})),
    ]
    lines = write("maker/lines/train.jsonl", "".join(json.dumps(each) + "\n" for each in records))
    dataset = datasets.Dataset.from_list(records, on_mixed_types="use_json")
    assert "Json" in str(dataset.features)
    dataset.to_parquet("a.parquet")
    dataset.to_parquet("maker/parquet/train.parquet")
    dataset.save_to_disk("saved")
    load = datasets.load_dataset
    monkeypatch.setattr(
        datasets, "load_dataset", lambda name, _, **more: load(os.path.abspath(name), cache_dir="cache", **more)
    )
    expected, found = ([(each.messages, each.options) for each in Corpus.find([name])] for name in (lines, source))
    assert found == expected
    assert found[0][1]["tools"] == records[0]["tools"]


def test_a_column_of_text_that_is_stored_as_json():
    texts = ['the "cat"\nsees', "42", None, "é"]
    features = datasets.Features({"text": datasets.Json()})
    datasets.Dataset.from_dict({"text": texts}, features=features).to_parquet("a.parquet")
    assert list(Corpus.find(["a.parquet"])) == ['the "cat"\nsees', "42", "é"]
