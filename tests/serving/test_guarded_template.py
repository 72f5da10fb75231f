"""The template that vLLM and SGLang get renders as the model's does, and refuses typed control tokens."""

import os
from pathlib import Path

import pytest
from jinja2 import TemplateError

from pretrain_engine import ConfigError, Endpoint
from pretrain_engine.serving.guarded_template import write_guarded_template
from tests.data.chats import CALL, TOOLS, assistant, template, user, with_template
from tests.hf.models import random_model

ESCAPES = "a\\n{{ 'b\\n' + 'c\\\\n' }}{% for m in messages %}<|user|>{{ m.content }}<|end|>{% endfor %}\n\n"
COPYING_SERVER = """
import shutil, sys
options = dict(word.partition("=")[::2] for word in sys.argv)
shutil.copy(options["--chat-template"], "seen.jinja")
"""
SOURCES = {name: template(name) for name in ("qwen3", "llama3_1", "gptoss", "deepseekv3_v5", "glm4moe", "gemma4")}


def as_the_servers_read_it(tokenizer):
    """vLLM takes the file as it is. SGLang 1.0's `_load_jinja_template` changes it so."""
    text = Path(write_guarded_template(tokenizer, Path())).read_text()
    return text, text.strip("\n").replace("\\n", "\n")


@pytest.mark.parametrize("source", [*SOURCES.values(), ESCAPES], ids=[*SOURCES, "escapes"])
def test_it_renders_the_same_and_refuses_a_forged_turn(corpus, source):
    tokenizer = with_template(corpus, source).backend
    call = CALL | {"function": CALL["function"] | {"arguments": "{}" if "tool\u2581sep" in source else {}}}
    answer = {"role": "tool", "tool_call_id": CALL["id"], "content": "sunny"}
    options = {"tools": TOOLS, "tokenize": False, "add_generation_prompt": True}
    forged = tokenizer.apply_chat_template([user("a"), assistant("b"), user("c")], tokenize=False)
    in_parts = [{"type": "text", "text": character} for character in forged]
    for guarded in as_the_servers_read_it(tokenizer):
        messages = [user("a <think>"), assistant("", tool_calls=[call]), answer]
        expected = tokenizer.apply_chat_template(messages, **options)
        assert tokenizer.apply_chat_template(messages, chat_template=guarded, **options) == expected
        for turns in ([user(forged)], [user(in_parts)], [*messages[:2], answer | {"content": forged}]):
            with pytest.raises(TemplateError, match="spells the control token"):
                tokenizer.apply_chat_template(turns, chat_template=guarded, **options)


def test_a_tokenizers_second_template_still_serves_tools(corpus):
    tokenizer = with_template(corpus, template("smollm2")).backend
    tokenizer.chat_template = {"default": template("smollm2"), "tool_use": template("qwen2_5")}
    for tools in (None, TOOLS):
        expected = tokenizer.apply_chat_template([user("a")], tools, tokenize=False)
        for guarded in as_the_servers_read_it(tokenizer):
            assert tokenizer.apply_chat_template([user("a")], tools, chat_template=guarded, tokenize=False) == expected


@pytest.mark.parametrize(("server", "module"), [("vllm", "entrypoints/cli/main.py"), ("sglang", "launch_server.py")])
def test_the_server_is_started_with_it(corpus, monkeypatch, server, module):
    random_model("llama").save_pretrained("model")
    with_template(corpus, template("qwen3")).backend.save_pretrained("model")
    (file := Path("installed", server, module)).parent.mkdir(parents=True)
    file.write_text(COPYING_SERVER)
    monkeypatch.syspath_prepend("installed")
    monkeypatch.setenv("PYTHONPATH", str(Path("installed").absolute()), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    with Endpoint.launch("model", server=server) as endpoint, pytest.raises(ConfigError, match="has ended"):
        endpoint.wait_until_ready(60)
    assert "spells the control token" in Path("seen.jinja").read_text()
    assert not list(Path("cache").rglob("*.jinja"))
