"""A model trains with the rules of its tokenizer.json, and `AutoTokenizer` reads those from the export."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, Qwen2Config

from pretrain_engine.data.tokenizer import load_tokenizer
from pretrain_engine.hf.export import export
from tests.hf.models import STEPS, publish, random_model
from tests.runs import metric, run

TEXT = "the cat sees 12 birds, e\u0301 and\n\n    1234 rivers.\n"


def ids_by(file, text=TEXT):
    return Tokenizer.from_file(str(file)).encode(text, add_special_tokens=False).ids


def write_with_a_rule_for_digits(corpus, folder):
    """As SmolLM2's files: they name GPT-2's class, which has no such rule."""
    described = json.loads((corpus / "tokenizer/tokenizer.json").read_text())
    described["model"]["vocab"]["12"] = len(described["model"]["vocab"])
    described["model"]["merges"].append(["1", "2"])
    tokenizer = Tokenizer.from_str(json.dumps(described))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), tokenizer.pre_tokenizer])
    Path(folder).mkdir(exist_ok=True)
    tokenizer.save(f"{folder}/tokenizer.json")
    Path(folder, "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert AutoTokenizer.from_pretrained(folder).encode(TEXT) != ids_by(f"{folder}/tokenizer.json")


def test_a_qwen2_with_its_users_tokenizer_keeps_it_through_export_and_import(on_text, corpus):
    export(run(".", on_text, add_qkv_bias=True, train_iters=1).checkpoint, Path("model"))
    assert json.loads(Path("model/config.json").read_text())["model_type"] == "qwen2"
    further = {"pretrained_checkpoint": "model", "data_path": corpus / "a", "trust_remote_code": True, "train_iters": 2}
    run("again", STEPS | further, exit_interval=1)
    again = run("again", STEPS | further).checkpoint
    export(again, Path("second"))
    for folder in ("model", "second"):
        for options in ({}, {"trust_remote_code": True}):
            tokenizer = AutoTokenizer.from_pretrained(folder, **options)
            assert tokenizer.encode(TEXT) == ids_by(corpus / "tokenizer/tokenizer.json")
            assert (len(tokenizer), tokenizer.eos_token_id) == (300, 0)


def test_a_published_model_trains_and_is_exported_with_its_publishers_rules(corpus):
    publish(random_model("llama", vocab_size=320), corpus)
    write_with_a_rule_for_digits(corpus, "published")
    expected = ids_by("published/tokenizer.json")
    tokenizer = load_tokenizer("published")
    assert (tokenizer.backend.encode(TEXT), tokenizer.identity["eod"]) == (expected, 0)
    export(run(".", STEPS, pretrained_checkpoint="published", data_path=corpus / "a.jsonl").checkpoint, Path("model"))
    assert AutoTokenizer.from_pretrained("model").encode(TEXT) == ids_by("model/tokenizer.json") == expected
    assert not list(Path("model").glob("*.py"))
    assert '"PreTrainedTokenizerFast"' in Path("model/tokenizer_config.json").read_text(), "as transformers 4 calls it"


def test_a_run_that_began_with_the_rules_of_the_class_goes_on_with_them(on_text, corpus):
    write_with_a_rule_for_digits(corpus, "publishers")
    AutoTokenizer.from_pretrained("publishers").save_pretrained("named")
    Path("numbers.jsonl").write_text((json.dumps({"text": TEXT}) + "\n") * 50)
    keywords = on_text | {"tokenizer_model": "named", "data_path": "numbers.jsonl", "train_iters": 2}
    run("whole", keywords)
    run(".", keywords, exit_interval=1)
    began_with = ids_by("named/tokenizer.json")
    shutil.copytree("publishers", "named", dirs_exist_ok=True)
    assert ids_by(run(".", keywords).checkpoint / "tokenizer/tokenizer.json") == began_with
    assert metric(".") == metric("whole")


@pytest.mark.parametrize(("data", "start"), [("without", []), ("with", [0]), ("undescribed", [0])])
def test_a_prompt_gets_no_start_token_where_the_model_is_known_to_have_seen_none(command, on_text, corpus, data, start):
    tokenizer = AutoTokenizer.from_pretrained(corpus / "tokenizer")
    tokenizer.add_bos_token = True
    tokenizer.save_pretrained("starting")
    options = ["--tokenizer", "starting", "--output", "data", "--workers", 1, *(["--bos"] if data != "without" else [])]
    assert command("prepare", corpus / "a.jsonl", *options)[0] == 0
    if data == "undescribed":  # as Megatron's own files are
        Path("data.json").unlink()
    keywords = on_text | {"tokenizer_model": "starting", "data_path": "data", "train_iters": 2}
    run(".", keywords, exit_interval=1)
    export(run(".", keywords).checkpoint, Path("model"))
    expected = [*start, *ids_by("starting/tokenizer.json")]
    assert AutoTokenizer.from_pretrained("model").encode(TEXT) == expected
    assert Tokenizer.from_file("model/tokenizer.json").encode(TEXT).ids == expected


def test_a_kind_of_tokenizer_that_the_models_class_cannot_hold_is_read_from_its_file():
    tokenizer = Tokenizer(models.WordLevel({"</s>": 0, "the": 1, "cat": 2, "?": 3}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    Qwen2Config().save_pretrained("words")
    tokenizer.save("words/tokenizer.json")
    Path("words/tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend", "eos_token": "</s>"}')
    backend = load_tokenizer("words").backend
    assert (backend.encode("the cat sees"), len(backend)) == ([1, 2, 3], 4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_tokenizer_from_the_hub_gives_the_ids_of_its_file(name):
    backend = load_tokenizer(name).backend
    theirs = AutoTokenizer.from_pretrained(name)
    assert backend.encode(TEXT) == ids_by(hf_hub_download(name, "tokenizer.json"))
    assert (backend.get_vocab(), backend.special_tokens_map) == (theirs.get_vocab(), theirs.special_tokens_map)
    assert backend.chat_template == theirs.chat_template
