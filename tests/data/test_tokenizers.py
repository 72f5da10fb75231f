"""Each kind of tokenizer gives its own ids, also on a document that is cut, and through gigatoken."""

import json
import random
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers
from megatron.training import get_args, get_tokenizer
from tokenizers import models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, Qwen2Config

from pretrain_engine import Callback, ConfigError
from pretrain_engine.data.preparing import cutting, giga
from pretrain_engine.data.preparing import prepare as preparation
from pretrain_engine.data.tokenizer import PROBE, load_tokenizer
from pretrain_engine.hf.export import export
from tests.data.writing import as_jsonl, prepared, read_back, write
from tests.runs import ROOT, SHAPE, metric, python, refusal, run

PROSE = (ROOT / "tests/released/format_1/save/iter_0000003/run_config.yaml").read_text() + "中文的句子，没有空格。" * 40  # noqa: RUF001
TEXTS = ["model: the  cat's\n 12345 é🐦", " save </s> <s> <|endoftext|> true"]
SPECIALS = ["<unk>", "<s>", "</s>"]
DIGITS_IN_THREES = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


@pytest.fixture(scope="module")
def kinds(tmp_path_factory, corpus):
    """By kind: where the tokenizer is, and its own library's function from text to ids."""
    folder, found = tmp_path_factory.mktemp("tokenizers"), {}
    llama = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    for kind, options in (("bpe", llama | {"vocab_size": 600}), ("unigram", {"vocab_size": 300})):
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(PROSE.split("\n")),
            model_prefix=folder / kind,
            model_type=kind,
            minloglevel=2,
            **options,
        )
        path = f"{folder / kind}.model"
        found[f"sentencepiece {kind}"] = path, sentencepiece.SentencePieceProcessor(model_file=path).encode

    split = pre_tokenizers.Split(tokenizers.Regex(DIGITS_IN_THREES), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    for kind, model, trainer, normalizer, pre_tokenizer in (
        ("bytes", models.BPE(), trainers.BpeTrainer, None, pre_tokenizers.Sequence([split, as_bytes])),
        ("metaspace", models.BPE(), trainers.BpeTrainer, normalizers.Strip(), pre_tokenizers.Metaspace()),
        (
            "words",
            models.WordLevel(unk_token="<unk>"),
            trainers.WordLevelTrainer,
            None,
            pre_tokenizers.WhitespaceSplit(),
        ),
    ):
        built = tokenizers.Tokenizer(model)
        built.normalizer, built.pre_tokenizer = normalizer, pre_tokenizer
        built.train_from_iterator([PROSE], trainer(vocab_size=500, special_tokens=SPECIALS, show_progress=False))
        built.save(path := str(folder / f"{kind}.json"))
        found[kind] = path, lambda text, built=built: built.encode(text).ids

    gpt2 = tokenizers.Tokenizer.from_file(str(corpus / "tokenizer/tokenizer.json"))
    (folder / "pair").mkdir()
    gpt2.model.save(str(folder / "pair"), "gpt2")
    for kind, path in (("pair", "pair"), ("vocabulary", "pair/gpt2-vocab.json")):
        found[kind] = str(folder / path), lambda text: gpt2.encode(text).ids
    return found


KINDS = ["sentencepiece bpe", "sentencepiece unigram", "bytes", "metaspace", "words", "pair", "vocabulary"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_ids_are_the_tokenizers_own_however_a_long_document_is_cut(kinds, monkeypatch, kind):
    monkeypatch.setattr(cutting, "SIZE", 300)
    monkeypatch.setattr(cutting, "_SEARCHED", 260)
    choose, (path, encode) = random.Random(kind), kinds[kind]
    runs = ["a", " ", "\n", "1", "中文", "=", "é "]
    mixed = (
        choose.choice([PROSE[n : n + 300], choose.choice(runs) * choose.randint(1, 900)]) for n in range(0, 9000, 90)
    )
    texts, loaded = [TEXTS[0], PROSE, "".join(mixed), "x"], load_tokenizer(path)
    prepared(loaded, write("a.jsonl", as_jsonl(texts)), write("b.txt", PROSE + "\n"), choices={"max_left_out": 1})
    assert read_back() == [[*encode(text), loaded.backend.eos_token_id] for text in (*texts, PROSE + "\n")]


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_text_that_spells_a_special_token_stays_text_unless_asked(kinds, kind):
    loaded = load_tokenizer(kinds[kind][0])
    loaded.backend.save_pretrained("saved")  # as a checkpoint holds it
    end = loaded.backend.eos_token_id
    name = write("a.jsonl", as_jsonl([f"true {loaded.backend.eos_token} false {loaded.backend.eos_token}"]))
    for each in (loaded, load_tokenizer("saved")):
        assert each.identity["fingerprint"] == loaded.identity["fingerprint"]
        prepared(each, name)
        assert read_back()[0].count(end) == 1
    prepared(loaded, name, choices={"parses_special": True})
    assert read_back()[0].count(end) == 2, "one in the middle, and one only at the end"


def test_start_tokens_are_written_only_on_request_and_unknown_ones_are_counted(kinds):
    path, encode = kinds["sentencepiece unigram"]
    name = write("a.jsonl", as_jsonl(TEXTS[:1] * 2))
    outcome = prepared(load_tokenizer(path), name, choices={"bos": True})
    assert (read_back(), outcome.description["bos"]) == ([[1, *encode(TEXTS[0]), 2]] * 2, True)
    assert outcome.description["unknown_tokens"] == 2 * encode(TEXTS[0]).count(0) > 0
    assert "the unknown token" in outcome.remarks[0]


def test_truncation_padding_and_dropout_in_a_tokenizers_file_are_ignored(corpus, ids_of):
    stored = tokenizers.Tokenizer.from_file(str(corpus / "tokenizer/tokenizer.json"))
    stored.enable_truncation(2)
    stored.enable_padding(length=50)
    stored.model.dropout = 0.9
    stored.save("bare.json")
    texts = ["the cat sees a dog", "bird"]
    prepared(load_tokenizer("bare.json"), write("a.jsonl", as_jsonl(texts)))
    assert read_back() == ids_of(texts)


def test_a_file_that_transformers_rebuilds_differently_gives_its_own_ids(corpus):
    stored = tokenizers.Tokenizer.from_file(str(corpus / "tokenizer/tokenizer.json"))
    stored.normalizer = normalizers.Lowercase()
    write("rebuilt/tokenizer_config.json", '{"tokenizer_class": "GPT2Tokenizer"}')
    stored.save("rebuilt/tokenizer.json")
    name = write("a.jsonl", as_jsonl(["The Cat"]))
    assert not prepared(load_tokenizer("rebuilt"), name).remarks
    assert read_back() == [[*stored.encode("The Cat").ids, 0]]


def test_a_tokenizers_own_code_is_not_run_and_baichuans_is_not_needed(kinds):
    path, encode = kinds["sentencepiece bpe"]
    write("theirs/own.py", "raise SystemExit")
    shutil.copy(path, "theirs/tokenizer.model")
    config = '{{"tokenizer_class": "{0}", "auto_map": {{"AutoTokenizer": ["own.{0}", null]}}}}'.format
    write("theirs/tokenizer_config.json", config("OtherTokenizer"))
    with pytest.raises(ConfigError, match="asks to run code of its own"):
        load_tokenizer("theirs")
    write("theirs/tokenizer_config.json", config("BaichuanTokenizer"))
    prepared(load_tokenizer("theirs"), write("a.jsonl", as_jsonl(TEXTS[:1])))
    assert read_back() == [[*encode(TEXTS[0]), 2]]


def test_a_run_takes_a_sentencepiece_model(kinds, on_text):
    path, encode = kinds["sentencepiece bpe"]
    text = write("a.jsonl", as_jsonl([PROSE]))
    run(".", on_text, tokenizer_model=path, data_path=text, valid_data_path=text, eval_iters=1, data_cache_path="cache")
    assert np.fromfile(next(Path("cache").glob("*.bin")), np.uint16).tolist() == [*encode(PROSE), 2]
    assert metric(".")[0] == pytest.approx(np.log(600), rel=0.02)


def test_broken_tokenizer_files_are_named():
    for name, words in (("a.model", "not a SentencePiece model"), ("vocab.json", "Put its merges.txt beside it")):
        with pytest.raises(ConfigError, match=words):
            load_tokenizer(write(name, "{}"))


@pytest.fixture
def always_gigatoken(monkeypatch):
    monkeypatch.setattr(preparation, "_WORTH_GIGATOKEN", 0)


def test_gigatoken_gives_the_same_ids_on_any_character(always_gigatoken, tokenizer, ids_of):
    choose = random.Random(0)
    codes = [*range(0x80, 0x3000), *range(0x323A0, 0x323C0), *choose.sample(range(0xE000, 0x110000), 2000)]
    texts = [f"the{chr(code)}the {chr(code)} cat's" for code in codes] + [PROSE * 9]
    outcome = prepared(tokenizer, write("a.jsonl", as_jsonl(texts)))
    assert "Encoded with gigatoken" in outcome.remarks[0]
    assert read_back() == ids_of(texts)
    prepared(tokenizer, write("b.txt", TEXTS[1]))
    assert read_back()[0].count(0) == 1


@pytest.mark.parametrize(("trigger", "remark"), [("", None), ("ж", "Encoded with"), ("zebra", "done again without it")])
def test_a_gigatoken_that_differs_is_not_trusted(always_gigatoken, monkeypatch, tokenizer, ids_of, trigger, remark):
    """On everything, on one character, or on something that only the user's text has."""

    def faulty(self, texts):
        ids, lengths = fast(self, texts)
        return ids ^ np.repeat([trigger in text for text in texts], lengths), lengths

    fast = giga.Gigatoken._fast
    monkeypatch.setattr(giga.Gigatoken, "_fast", faulty)
    texts = ["the cat", "a ж"] + ["the zebra"] * 7
    remarks = prepared(tokenizer, write("a.jsonl", as_jsonl(texts))).remarks
    assert read_back() == ids_of(texts)
    assert [remark in each for each in remarks] == ([True] if remark else [])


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


@pytest.mark.slow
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


def write_vocabulary_and_merges(corpus, folder):
    model = json.loads((corpus / "tokenizer/tokenizer.json").read_text())["model"]
    digits = {"12": len(model["vocab"])}  # Qwen2 splits a number into digits, and GPT-2 does not
    Path(folder).mkdir()
    Path(folder, "vocab.json").write_text(json.dumps(model["vocab"] | digits))
    Path(folder, "merges.txt").write_text("\n".join(["#version: 0.2", *map(" ".join, model["merges"]), "1 2"]))


@pytest.mark.parametrize("name", ["qwen", "qwen/vocab.json"])
def test_a_vocabulary_beside_a_models_config_splits_text_as_that_model_does(corpus, name):
    write_vocabulary_and_merges(corpus, "qwen")
    as_gpt2 = load_tokenizer(name).backend.encode(PROBE)
    Qwen2Config().save_pretrained("qwen")
    assert load_tokenizer(name).backend.encode(PROBE) == AutoTokenizer.from_pretrained("qwen").encode(PROBE) != as_gpt2


class Tokenizes(Callback):
    def on_train_start(self, run):
        self.ids, self.size = get_tokenizer().tokenize("the cat 12"), get_args().vocab_size


def test_megatrons_gpt2_and_bert_types_read_their_files_and_not_the_hubs(corpus, on_text):
    write_vocabulary_and_merges(corpus, "files")
    files = {"tokenizer_type": "GPT2BPETokenizer", "vocab_file": "files/vocab.json", "merge_file": "files/merges.txt"}
    seen = Tokenizes()
    checkpoint = run(".", on_text | files, tokenizer_model=None, train_iters=1, callbacks=[seen]).checkpoint
    expected = tokenizers.ByteLevelBPETokenizer(files["vocab_file"], files["merge_file"]).encode("the cat 12").ids
    assert (seen.ids, seen.size) == (expected, 301)
    assert AutoTokenizer.from_pretrained(checkpoint / "tokenizer").encode("the cat 12") == expected
    assert "Add merge_file" in refusal("half", on_text | files, tokenizer_model=None, merge_file=None)

    Path("pieces.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nthe\ncat\n1\n##2\n")
    bert = {"tokenizer_type": "BertWordPieceLowerCase", "vocab_file": "pieces.txt", "train_iters": 1}
    run("bert", SHAPE | bert, save=None, callbacks=[seen])
    assert (seen.ids, seen.size) == ([2, 5, 6, 7, 8, 3], 9)


def test_added_tokens_and_a_chat_template_reach_the_checkpoint_and_the_export(on_text):
    added = {"special_tokens": ["<|user|>", "<|bot|>"], "chat_template": "<|user|>{{ messages[0].content }}<|bot|>"}
    run(".", on_text | added, exit_interval=2)
    checkpoint = run(".", on_text | added).checkpoint
    export(checkpoint, Path("model"))
    tokenizer = AutoTokenizer.from_pretrained("model")
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "the"}], return_dict=False)
    assert (ids[0], ids[-1], len(tokenizer)) == (300, 301, 302)
    assert json.loads(Path("model/config.json").read_text())["vocab_size"] == 302
    steps = {name: on_text[name] for name in ("data_path", "micro_batch_size", "global_batch_size", "train_iters")}
    assert run("further", steps, pretrained_checkpoint="save", save=None).iteration == 4


def test_a_sentencepiece_model_may_have_a_version_after_its_name(kinds):
    model = kinds["sentencepiece bpe"][0]
    Path("folder").mkdir()
    shutil.copy(model, "folder/tokenizer.model.v1")
    for name in ("folder", "folder/tokenizer.model.v1"):
        assert load_tokenizer(name).backend.encode(PROBE) == load_tokenizer(model).backend.encode(PROBE)
