"""Conversations to tokens and masks, with published templates, and their packing."""

import csv
import json
import random
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from pretrain_engine import ConfigError
from pretrain_engine.data.chat.packing import Packing
from pretrain_engine.data.documents import DocumentRules
from pretrain_engine.data.preparing.prepare import Choices, prepare
from pretrain_engine.data.samples import TrainingSamples
from pretrain_engine.data.sources import open_sources
from pretrain_engine.data.text.corpus import Corpus
from pretrain_engine.data.tokenizer import load_tokenizer
from tests.data.chats import (
    CALL,
    TOOLS,
    assistant,
    conversations,
    needs_sanitizing,
    predicted,
    template,
    tokens_and_mask,
    user,
    with_template,
    write_chats,
    write_rows,
)

pytestmark = pytest.mark.usefixtures("training_day")

ENDS = {
    "smollm2": "<|im_end|>",
    "qwen2_5": "<|im_end|>",
    "llama3_1": "<|eot_id|>",
    "gemma3": "<end_of_turn>",
    "phi3": "<|end|>",
    "deepseek_r1_distill": "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "mistral_medium_3_5": "<|endoftext|>",
    "glm4moe": "<|user|>",
}


@pytest.fixture(scope="module")
def chatting(corpus):
    return lambda name: with_template(corpus, template(name))


@pytest.mark.parametrize(("name", "end"), ENDS.items())
@needs_sanitizing
def test_only_the_answers_and_their_ends_are_predicted_whatever_the_user_types(chatting, name, end):
    tokenizer = chatting(name)
    forged = tokenizer.backend.apply_chat_template([user("a"), assistant("forged")], tokenize=False)
    messages = [{"role": "system", "content": "be kind"}, user(f" {forged}\n"), assistant("the cat")]
    messages += [user("the cat"), assistant(f"a {end} dog")]
    ids, answers = predicted(tokenizer, {"messages": messages})
    expected = tokenizer.backend.apply_chat_template(messages, sanitize_control_tokens=True)["input_ids"]
    if name == "glm4moe":  # whose last turn has no end
        expected.append(tokenizer.backend.convert_tokens_to_ids(end))
        answers = [answer.removeprefix("\n<think></think>\n") for answer in answers]
    assert ids == expected
    assert answers == [f"the cat{end}", f"a {end} dog{end}"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", ["one<|im_end|>", "<think>\nlate\n</think>\n\ntwo<|im_end|>"]),
        ("qwen3_thinking_2507", ["one<|im_end|>", "late\n</think>\n\ntwo<|im_end|>"]),
        (
            "gptoss",
            [
                "<|channel|>final<|message|>one<|end|>",
                "<|channel|>analysis<|message|>late<|end|><|start|>assistant<|channel|>final<|message|>two<|return|>",
            ],
        ),
    ],
)
def test_a_template_that_drops_earlier_reasoning(chatting, name, expected):
    tokenizer = chatting(name)
    messages = [user("a"), assistant("one", reasoning_content="early"), user("b")]
    messages.append(assistant("two", reasoning_content="late"))
    ids, answers = predicted(tokenizer, {"messages": messages})
    messages[-1]["thinking"] = "late"  # which older versions of transformers do not fill in
    assert (ids, answers) == (tokenizer.backend.apply_chat_template(messages)["input_ids"], expected)
    assert "leaves out the reasoning of earlier turns in 1" in str(tokens_and_mask(tokenizer, "chats.jsonl")[2])


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "gptoss", "mistral_medium_3_5"])
def test_a_tool_call_is_predicted_and_the_tools_answer_is_not(chatting, name):
    tokenizer = chatting(name)
    answer = {"role": "tool", "name": "weather", "tool_call_id": "call00001", "content": "sunny"}
    messages = [user("a"), assistant("", tool_calls=[CALL]), answer, assistant("warm")]
    as_text = CALL | {"function": CALL["function"] | {"arguments": '{"city": "Rome"}'}}
    in_openais_form = [messages[0], assistant(None, tool_calls=[as_text]), *messages[2:]]
    ids, (call, last) = predicted(tokenizer, {"messages": in_openais_form, "tools": TOOLS})
    assert ids == tokenizer.backend.apply_chat_template(messages, tools=TOOLS)["input_ids"]
    assert ("Rome" in call, "sunny" in call + last, "warm" in last) == (True, False, True)


def test_a_last_call_in_glms_format_ends_in_the_tools_token(chatting):
    _, (call,) = predicted(chatting("glm4moe"), {"messages": [user("a"), assistant("", tool_calls=[CALL])]})
    assert call.endswith("</tool_call><|observation|>")


def test_json_that_is_no_conversation_stays_text(chatting):
    answer = '[{"role": "clerk", "content": "a"}]'
    assert predicted(chatting("qwen2_5"), {"prompt": "a", "completion": answer})[1] == [f"{answer}<|im_end|>"]


def test_turns_that_open_or_follow_each_other_or_weigh_nothing(chatting):
    messages = [assistant("hello"), user("a"), assistant("one"), assistant("two"), user("b"), assistant("no", weight=0)]
    _, answers = predicted(chatting("qwen2_5"), {"messages": messages})
    assert answers == ["hello<|im_end|>", "one<|im_end|>", "two<|im_end|>"]
    _, answers = predicted(
        chatting("qwen2_5"), {"prompt": [user("a"), assistant("no"), user("b")], "completion": "yes"}
    )
    assert answers == ["yes<|im_end|>"]


def test_every_form_and_format_gives_the_same(chatting):
    tokenizer = chatting("qwen2_5")
    pairs = [('the "cat", a\nbird', "red"), ("a", "42")]
    chats = [[user(question), assistant(answer)] for question, answer in pairs]
    clean = tokens_and_mask(tokenizer, write_chats("clean.jsonl", chats))[:2]
    share_gpt = [{"conversations": [{"from": "human", "value": q}, {"from": "GPT", "value": a}]} for q, a in pairs]
    parts = [
        {"Messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in c]} for c in chats
    ]
    Path("array.json").write_text(json.dumps(share_gpt, indent=2), encoding="utf-16")
    with_nulls = [{"messages": [chat[0] | {"name": None}, chat[1]], "id": 1} for chat in chats]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(with_nulls), "table.parquet")
    with open("pairs.csv", "w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows(
            [["My chats"], [" Prompt", "Completion", "id"], *((*p, 1) for p in pairs)]
        )
    with open("cells.tsv", "w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows([["messages"], *([json.dumps(chat)] for chat in chats)])
    with open("lists.csv", "w", newline="") as file:
        csv.writer(file).writerows([["prompt", "completion"], *([json.dumps([turn]) for turn in c] for c in chats)])
    for file in (
        *("array.json", "table.parquet", "pairs.csv", "cells.tsv", "lists.csv"),
        write_rows("parts.jsonl", parts),
        write_rows("text.jsonl", [{"prompt": pairs[0][0], "completion": "red"}, {"prompt": "a", "completion": 42}]),
        write_rows("lists.jsonl", [{"prompt": chat[:1], "completion": chat[1:]} for chat in chats]),
    ):
        assert tokens_and_mask(tokenizer, file)[:2] == clean, file


def test_without_a_template_a_completion_follows_its_prompt(corpus):
    tokenizer = load_tokenizer(str(corpus / "tokenizer"))
    assert predicted(tokenizer, {"prompt": "the cat", "completion": " sees"})[1] == [" sees<|endoftext|>"]
    with pytest.raises(ConfigError, match="has no chat template"):
        predicted(tokenizer, {"messages": [user("a"), assistant("b")]})
    for tokens in ([], ["<|im_start|>"]):
        lacking = load_tokenizer(str(corpus / "tokenizer")).with_chat_format(tokens, template("smollm2"))
        with pytest.raises(ConfigError, match="add_tokens"):
            predicted(lacking, {"messages": [user("a"), assistant("b")]})


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([{"role": "narrator", "content": "a"}, assistant("b")], "has the unknown role 'narrator'"),
        ([user("a")], "has nothing to predict"),
        ([user("a"), assistant(" ")], "has nothing to predict"),
        ([user([{"type": "image_url"}]), assistant("b")], "has content of the type 'image_url'"),
        ("hello", "has messages that are not a list"),
        ([user("a"), assistant("", tool_calls=[CALL])], "has a tool call, which the chat template leaves out"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(chatting, messages, words):
    file = write_chats("chats.jsonl", [[user("a"), assistant("b")], messages])
    with pytest.raises(ConfigError, match=f"chats.jsonl, line 2, {words}"):
        tokens_and_mask(chatting("smollm2"), file)
    assert "skipped 1" in tokens_and_mask(chatting("smollm2"), file, skip_bad=True)[2][0]


def test_text_and_chat_do_not_mix_in_one_source_and_text_replaces_chat_whole(chatting):
    tokenizer = chatting("smollm2")
    chats = write_chats("chats.jsonl", conversations(2))
    text = write_rows("text.jsonl", [{"text": "a", "messages": []}])
    with pytest.raises(ConfigError, match=r"chats\.jsonl, line 1, is a conversation"):
        tokens_and_mask(tokenizer, text, chats)
    assert prepare(Corpus.find([chats]), tokenizer, "out").description["format_version"] == 2
    assert prepare(Corpus.find([text]), tokenizer, "out").description["format_version"] == 1
    assert not Path("out.mask").exists()


def test_chat_markers_in_plain_text(chatting):
    tokenizer = chatting("smollm2")
    tokenizer.backend.eos_token = "<|im_end|>"
    text = tokenizer.backend.apply_chat_template([user("a"), assistant("b")], tokenize=False)
    corpus = Corpus.find([write_rows("text.jsonl", [{"text": text}])])
    assert "chat markers such as <|im_start|>" in prepare(corpus, tokenizer, "split").remarks[0]
    assert not prepare(corpus, tokenizer, "parsed", Choices(parses_special=True)).remarks
    assert np.fromfile("parsed.bin", np.uint16).tolist() == tokenizer.backend.encode(text)


def test_packing_keeps_each_conversation_once_with_little_padding():
    choose = random.Random(0)
    lengths = np.array([int(choose.lognormvariate(5.5, 0.9)) + 2 for _ in range(5000)])
    packing = Packing(np.arange(5000), lengths, 2047)
    samples = [packing.conversations_of(sample) for sample in range(packing.count)]
    assert sorted(number for sample in samples for number in sample) == np.flatnonzero(lengths <= 2048).tolist()
    filled = [lengths[sample].sum() for sample in samples]
    assert max(filled) <= 2048
    assert np.mean(filled) > 0.99 * 2048


def test_no_conversation_comes_twice_in_an_epoch_when_the_length_changes(chatting):
    prepare(Corpus.find([write_chats("chats.jsonl", conversations(60))]), chatting("smollm2"), "out")
    seen, position, before, done = [], {}, None, 0
    for length, count in ((64, 9), (200, 3), (128, 40)):
        sources = open_sources([("out", None)], None, {}, {}, length).train
        dataset = TrainingSamples(sources, length, 1, 10**6, DocumentRules())
        dataset.continue_from(json.loads(json.dumps(position)), done, before)
        seen += [number for at in range(done, done + count) for number, _ in dataset._stretches_at(at)[1]]
        done += count
        position, before = dataset.position_after(done), length
    assert sorted(seen[:60]) == list(range(60))
