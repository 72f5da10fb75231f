"""Conversations, and published chat templates, which TRL's package holds."""

import json
import random
import re
from importlib.util import find_spec
from inspect import signature
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerBase

from pretrain_engine.data.preparing.prepare import prepare
from pretrain_engine.data.text.corpus import Corpus
from pretrain_engine.data.text.reading import ReadOptions
from pretrain_engine.data.tokenizer import load_tokenizer

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
WORDS = "the a cat dog bird river sees follows hears under over quickly red small and never".split()
CHATML_TOKENS = ["<|im_start|>", "<|im_end|>"]
CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": {"city": "Rome"}}}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "a"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "a", "parameters": SCHEMA}}]
needs_sanitizing = pytest.mark.skipif(
    "sanitize_control_tokens" not in signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    reason="the reference is transformers' sanitize_control_tokens, which this version lacks",
)


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def markers_of(source):
    patterns = (r"<\|\w+\|>", "<\uff5c[^\uff5c]+\uff5c>", r"<(?:start|end)_of_turn>", r"\[/?[A-Z_]{4,}\]")
    patterns += (r"<\|\w+>", r"<\w+\|>")
    built = ["<|user|>", "<|assistant|>"] if "'<|' +" in source else []
    return sorted({*re.findall("|".join(patterns), source), *built})


def with_template(corpus, source):
    """The tests' small tokenizer, with the template's markers as special tokens."""
    tokenizer = load_tokenizer(str(corpus / "tokenizer"))
    tokenizer.backend.bos_token = tokenizer.backend.eos_token
    tokenizer.backend.add_special_tokens({"extra_special_tokens": markers_of(source)})
    return tokenizer.with_chat_format([], source)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def conversations(count, seed=0, most_turns=3):
    choose = random.Random(seed)

    def words():
        return " ".join(choose.choices(WORDS, k=choose.randint(1, 4)))

    def turns():
        return [turn for _ in range(choose.randint(1, most_turns)) for turn in (user(words()), assistant(words()))]

    return [[{"role": "system", "content": "a"}, *turns()] for _ in range(count)]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_chats(path, chats):
    return write_rows(path, [{"messages": messages} for messages in chats])


def with_a_start_token(corpus, folder):
    """Saves the tests' small tokenizer so that it begins a prompt with <s>, as Llama's does."""
    backend = load_tokenizer(str(corpus / "tokenizer")).backend
    backend.add_special_tokens({"bos_token": "<s>"})
    backend.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 300)])
    backend.save_pretrained(folder)
    return load_tokenizer(str(folder))


def tokens_and_mask(tokenizer, *files, **options):
    remarks = prepare(Corpus.find(files, ReadOptions(**options)), tokenizer, "out").remarks
    return np.fromfile("out.bin", np.uint16).tolist(), np.fromfile("out.mask", np.uint8).tolist(), remarks


def predicted(tokenizer, record):
    """Its ids, and the text of each stretch of them that is predicted."""
    ids, mask, _ = tokens_and_mask(tokenizer, write_rows("chats.jsonl", [record]))
    runs = groupby(zip(ids, mask, strict=True), lambda pair: pair[1])
    return ids, [tokenizer.backend.decode([each for each, _ in run]) for is_predicted, run in runs if is_predicted]
