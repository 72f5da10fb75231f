"""Turns an answer's tokens, as they come, into its text, its reasoning and its tool calls."""

import json
import uuid
from dataclasses import dataclass, field
from typing import Any

from pretrain_engine.data.chat.records import REASONING_KEYS

BROKEN = "\ufffd"  # what a part of a character decodes to

_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
# In the terms of transformers' response templates, each by the tag that shows it in a chat template. The first counts.
_FORMS_OF_A_CALL = {
    "<arg_key>": {  # GLM's
        "open_pattern": r"<tool_call>(?P<name>[^\s<]+)",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"},
        "transform": _CALL,
    },
    "<function=": {  # Qwen3.5's
        "open_pattern": r"<tool_call>\s*<function=(?P<name>[^\s>]+)>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"},
        "transform": _CALL,
    },
    "<tool_call>": {
        "open": "<tool_call>",
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    },
}


class TextStream:
    """A token's text depends on its neighbours: a character may span several, and a leading space on the one before."""

    def __init__(self, tokenizer: Any, before: list[int], *, keeps_special: bool) -> None:
        self._tokenizer = tokenizer
        self._keeps_special = keeps_special
        self._told = list(before)
        self._waiting: list[int] = []

    def add(self, token: int) -> str:
        self._waiting.append(token)
        text = self.rest()
        if not text or text.endswith(BROKEN):
            return ""
        self._told = self._waiting
        self._waiting = []
        return text

    def rest(self) -> str:
        return self._decode([*self._told, *self._waiting])[len(self._decode(self._told)) :]

    def _decode(self, ids: list[int]) -> str:
        options = {"skip_special_tokens": not self._keeps_special, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(ids, **options))


class StopFilter:
    """Passes on the text before the first stop string. It holds back what may be the start of one."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.has_stopped = False

    def add(self, text: str, *, is_last: bool) -> str:
        text = self._held + text
        found = [text.index(stop) for stop in self._stops if stop in text]
        if found:
            self.has_stopped = True
            return text[: min(found)]
        end = len(text)
        if not is_last:
            starts = (at for at in range(end) if any(stop.startswith(text[at:]) for stop in self._stops))
            end = next(starts, end)
        self._held = text[end:]
        return text[:end]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}")


@dataclass
class Said:
    content: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class MessageParser:
    """Parts reasoning and calls from the content, and leaves out the white space around each."""

    def __init__(self, parser: Any) -> None:
        self._parser = parser  # transformers'. None once it has failed
        self._unread = ""  # since the last part that was understood
        self._spaces: dict[str, str] = {}  # at the end of each field that has begun

    @classmethod
    def of(cls, tokenizer: Any, template: str, prompt: str, tools: list[dict[str, Any]]) -> "MessageParser | None":
        """By the tokenizer's own response template, or by the tags of its chat template. None if there are none."""
        if tokenizer.response_template:
            return cls(tokenizer.get_response_parser(prefix=prompt, tools=tools))
        fields: dict[str, Any] = {}
        if "</think>" in template:
            fields["reasoning_content"] = {"open": "<think>", "close": "</think>", "content": "text"}
        forms = [form for tag, form in _FORMS_OF_A_CALL.items() if tag in template]
        if tools and forms:
            fields["tool_calls"] = forms[0] | {"close": "</tool_call>", "repeats": True}
        if not fields:
            return None
        described = {"start_anchor": "\0", "fields": fields | {"content": {"content": "text"}}}
        opened = "<think>" if prompt.rstrip().endswith("<think>") else ""  # by the template, for the model
        return cls(tokenizer.get_response_parser(described, prefix=opened, tools=tools))

    def add(self, text: str, *, finish_reason: str | None) -> Said:
        """A call that is malformed or cut short stays in the content, as the model wrote it."""
        said = Said()
        self._unread += text
        if self._parser:
            try:
                self._take(self._parser.feed(text), said)
                if finish_reason:
                    self._take(self._parser.finalize()[1], said, is_cut_short=finish_reason == "length")
            except (ValueError, KeyError, TypeError, RecursionError):
                self._parser = None
        if not self._parser:
            said.content += self._trimmed("content", self._unread)
            self._unread = ""
        return said

    def _take(self, events: list[dict[str, Any]], said: Said, *, is_cut_short: bool = False) -> None:
        for event in events:
            if event["type"] == "region_chunk" and event["field"] == "content":
                said.content += self._trimmed("content", event["text"])
                self._unread = self._unread.partition(event["text"])[2]
            elif event["type"] == "region_chunk" and event["field"] in REASONING_KEYS:
                said.reasoning += self._trimmed("reasoning", event["text"])
                self._unread = self._unread.partition(event["text"])[2]
            elif event["type"] == "region_close" and event["field"] == "tool_calls":
                if is_cut_short:
                    raise ValueError("the call is unfinished")
                calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
                said.calls += [_tool_call(call["function"]) for call in calls]
                self._unread = ""

    def _trimmed(self, name: str, text: str) -> str:
        if name in self._spaces:
            text = self._spaces[name] + text
        else:
            text = text.lstrip()
        kept = text.rstrip()
        if text:
            self._spaces[name] = text[len(kept) :]
        return kept


def _tool_call(function: Any) -> ToolCall:
    if not isinstance(function["name"], str):
        raise TypeError("a function's name is text")
    arguments = function.get("arguments", {})
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return ToolCall(function["name"], arguments)
