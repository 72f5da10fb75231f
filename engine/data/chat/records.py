"""Makes one form of the records that hold conversations: OpenAI's, ShareGPT's, and a prompt with its completion."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

type Message = dict[str, Any]

CHAT_KEYS = ("messages", "conversations", "prompt", "completion", "system", "tools", "chat_template_kwargs")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "function": "tool",
    "observation": "tool",
    "function_response": "tool",
    "ipython": "tool",
}


class NotAConversation(Exception):
    """The cause continues a sentence that names the record."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause)
        self.fix = fix


class Conversation(str):
    """As text it is what was said, so that whatever reads documents, such as a tokenizer's training, takes it too."""

    messages: list[Message]
    is_predicted: list[bool]  # for each message
    options: dict[str, Any]  # for the template: `tools`, and the record's `chat_template_kwargs`
    is_a_plain_pair: bool  # a prompt and a completion, both of them text
    place: str  # where a user finds it


def chat_keys_among(keys: Iterable[str]) -> dict[str, str]:
    """By their usual spelling. Empty unless they make a conversation."""
    found = {key.strip().lower(): key for key in keys if key.strip().lower() in CHAT_KEYS}
    if found.keys() & {"messages", "conversations"} or found.keys() >= {"prompt", "completion"}:
        return found
    return {}


def conversation_of(record: Mapping[str, Any], place: str) -> Conversation:
    fields = {name: record[key] for name, key in chat_keys_among(record).items() if record[key] not in (None, "")}
    fields |= {name: messages_if_spelt(fields[name]) for name in fields.keys() & {"prompt", "completion"}}
    whole = fields.get("messages", fields.get("conversations"))
    if whole is not None:
        unpredicted = []
        messages = messages_of(whole)
    else:
        unpredicted = _messages_or_text(fields.get("prompt", ""), "user")
        messages = _messages_or_text(fields.get("completion", ""), "assistant")
    everything = [*unpredicted, *messages]
    is_predicted = [False] * len(unpredicted) + list(map(_is_predicted, messages))
    if not any(is_predicted):
        raise NotAConversation("has nothing to predict", "Give it an assistant's turn that says something")
    has_a_system_turn = everything[0]["role"] in ("system", "developer")
    if isinstance(fields.get("system"), str) and not has_a_system_turn:
        everything.insert(0, {"role": "system", "content": fields["system"]})
        is_predicted.insert(0, False)

    conversation = Conversation("\n".join(message["content"] for message in everything).strip() or "?")
    conversation.messages = everything
    conversation.is_predicted = is_predicted
    conversation.options = template_options(fields)
    conversation.is_a_plain_pair = whole is None and all(isinstance(each, str) for each in fields.values())
    conversation.place = place
    return conversation


def template_options(record: Mapping[str, Any]) -> dict[str, Any]:
    options = _from_json(record.get("chat_template_kwargs") or {})
    tools = _from_json(record.get("tools") or [])
    if not isinstance(options, Mapping):
        raise NotAConversation("has `chat_template_kwargs` that are no object", "Give it names and values")
    if not isinstance(tools, list | tuple) or not all(isinstance(_from_json(tool), Mapping) for tool in tools):
        raise NotAConversation("has `tools` that are not a list of objects", "Give each tool's JSON schema")
    return dict(options) | ({"tools": list(map(_from_json, tools))} if tools else {})


def messages_of(turns: Any) -> list[Message]:
    turns = _from_json(turns)
    if not isinstance(turns, list | tuple) or not all(isinstance(turn, Mapping) for turn in turns):
        fix = 'Write them as [{"role": "user", "content": "..."}, ...]'
        raise NotAConversation("has messages that are not a list of objects", fix)
    return list(map(_message, turns))


def _messages_or_text(value: Any, role: str) -> list[Message]:
    if isinstance(value, int | float):  # as a sum's answer is often typed
        value = json.dumps(value)
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    return messages_of(value)


def _message(turn: Mapping[str, Any]) -> Message:
    message = {key: value for key, value in turn.items() if value is not None}
    spelt = message.pop("from", None)
    spelt = message.get("role", spelt)
    role = _ROLES.get(str(spelt).strip().lower())
    if role is None:
        cause = "has a turn without a role" if spelt is None else f"has the unknown role {str(spelt)[:40]!r}"
        raise NotAConversation(cause, "Use system, user, assistant or tool")
    content = message.pop("value", None)
    content = message.get("content", content)
    if content is None and role != "assistant":
        raise NotAConversation(f"has a {role}'s turn without `content`", "Add its text")
    message |= {"role": role, "content": _text_of("" if content is None else content)}
    calls = message.pop("function_call", None) or message.pop("tool_calls", None)  # the first is OpenAI's older form
    if spelt == "function_call":  # ShareGPT's
        calls = message["content"]
        message["content"] = ""
    if calls:
        message["tool_calls"] = _tool_calls(_from_json(calls))
    return message


def _text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    are_parts = isinstance(content, list) and all(isinstance(part, Mapping) and "type" in part for part in content)
    if not are_parts:  # such as a tool's answer
        return json.dumps(content, ensure_ascii=False, default=str)
    for part in content:
        if not isinstance(part.get("text"), str):
            raise NotAConversation(f"has content of the type {str(part['type'])[:40]!r}", "Keep only its text")
    return "".join(part["text"] for part in content)


def _tool_calls(calls: Any) -> list[dict[str, Any]]:
    found = []
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise NotAConversation("has a tool call without a function's name", "Give it `name` and `arguments`")
        found.append(dict(call) if "function" in call else {"type": "function", "function": dict(call)})
    return found


def with_parsed_arguments(message: Message) -> Message:
    """OpenAI's tool calls have their arguments as JSON text, and most templates want the object."""
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        if "function" in call:
            arguments = _from_json(call["function"].get("arguments") or {})
            call = call | {"function": call["function"] | {"arguments": arguments}}
        calls.append(call)
    return message | {"tool_calls": calls}


def _is_predicted(message: Message) -> bool:
    says_something = message["content"].strip() or message.get("tool_calls") or reasoning_of(message)
    return message["role"] == "assistant" and bool(says_something) and message.get("weight") != 0


def reasoning_of(message: Message) -> str:
    """It has a key of its own, or stands in the content."""
    inline = message["content"].rpartition("</think>")[0].rpartition("<think>")[2]
    keys = ("reasoning_content", "reasoning", "thinking")
    return next((str(message[key]) for key in keys if message.get(key)), str(inline)).strip()


def answer_of(message: Message) -> str:
    return str(message["content"].rpartition("</think>")[2].strip())


def messages_if_spelt(cell: Any) -> Any:
    """A table's cell holds messages as JSON. Any other text stays text, also JSON that a model is to write."""
    turns = _from_json(cell) if isinstance(cell, str) and cell.lstrip().startswith("[") else None
    if isinstance(turns, list) and turns and all(map(_is_a_turn, turns)):
        return turns
    return cell


def _is_a_turn(turn: Any) -> bool:
    if not isinstance(turn, dict) or not turn.keys() & {"content", "value", "tool_calls"}:
        return False
    return str(turn.get("role", turn.get("from"))).strip().lower() in _ROLES


def _from_json(value: Any) -> Any:
    """A table's cell holds a list or an object as text."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
    return value
