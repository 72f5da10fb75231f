"""`/v1/responses`: a chat in the terms of OpenAI's newer API. Nothing is stored, so each request has all its turns."""

import time
import uuid
from collections.abc import Iterator
from copy import deepcopy
from itertools import count
from typing import Any

from pretrain_engine.serving.answer_text import Said, ToolCall
from pretrain_engine.serving.completions import Json, Steps
from pretrain_engine.serving.options import Refusal, ResponseOptions
from pretrain_engine.serving.served_model import Decoding, Prompt, ServedModel


def responses(served: ServedModel, options: ResponseOptions) -> Steps:
    messages = _messages(options.input)
    if options.instructions is not None:
        messages.insert(0, {"role": "system", "content": options.instructions})
    as_a_chat = options.model_copy(update={"tools": list(map(_chat_tool, options.tools))})
    prompt = served.chat_prompt(messages, as_a_chat, options.reasoning.effort if options.reasoning else None)
    decoding = served.decoding(options, [prompt], options.max_output_tokens, 0)
    events = _events(served, options, prompt, decoding)
    return _numbered(events) if options.stream else _only_the_response(events)


def _chat_tool(tool: Json) -> Json:
    function = {name: value for name, value in tool.items() if name != "type" and value is not None}
    return {"type": tool.get("type"), "function": function}


def _messages(items: str | list[Json]) -> list[Json]:
    """An assistant's turn is several items here: its reasoning, its words, and each of its calls."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    messages: list[Json] = []

    def assistants_turn(still_lacking: str) -> Json:
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(still_lacking):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        kind = item.get("type", "message")
        if kind == "message" and item.get("role") == "assistant":
            assistants_turn("content")["content"] = _text_of(item.get("content"))
        elif kind == "message":
            messages.append({"role": item.get("role"), "content": _text_of(item.get("content"))})
        elif kind == "reasoning":
            assistants_turn("reasoning_content")["reasoning_content"] = _text_of(item.get("content") or "")
        elif kind == "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            assistants_turn("").setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            output = _text_of(item.get("output"))
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
        else:
            raise Refusal(f"This server does not support `input` of the type {str(kind)[:40]!r}. Remove it.", "input")
    return messages


def _text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    raise Refusal("This server supports only text in `input`. Give each item some, and nothing else.", "input")


def _events(served: ServedModel, options: ResponseOptions, prompt: Prompt, decoding: Decoding) -> Steps:
    response = {
        "id": f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "created_at": int(time.time()),
        "model": served.name,
        "status": "in_progress",
        "output": [],
        "temperature": decoding.sampling.temperature,
        "top_p": decoding.sampling.top_p,
        **options.model_dump(
            include={"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "tool_choice", "tools"}
        ),
    }
    yield {"type": "response.created", "response": response}
    yield {"type": "response.in_progress", "response": response}

    output = _Output()
    generated = 0
    of_reasoning = 0
    finish_reason = None
    for piece in served.answer(prompt, decoding):
        generated += piece.token is not None
        if piece.said.reasoning:
            of_reasoning = generated
        finish_reason = piece.finish_reason
        yield from output.add(piece.said)
        yield None
    status = "incomplete" if finish_reason == "length" else "completed"
    yield from output.close(status)

    usage = {
        "input_tokens": len(prompt.ids),
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": generated,
        "output_tokens_details": {"reasoning_tokens": of_reasoning},
        "total_tokens": len(prompt.ids) + generated,
    }
    ending: Json = {"status": status, "output": output.items, "usage": usage}
    if status == "incomplete":
        ending["incomplete_details"] = {"reason": "max_output_tokens"}
    yield {"type": f"response.{status}", "response": response | ending}


class _Output:
    """The items of a response, and the events that tell how they grow."""

    def __init__(self) -> None:
        self.items: list[Json] = []
        self._open: Json | None = None  # the last item's part, while text is added to it

    def add(self, said: Said) -> Iterator[Json]:
        if said.reasoning:
            yield from self._text({"type": "reasoning", "summary": []}, {"type": "reasoning_text"}, said.reasoning)
        if said.content:
            part = {"type": "output_text", "annotations": []}
            yield from self._text({"type": "message", "role": "assistant"}, part, said.content)
        for call in said.calls:
            yield from self._call(call)

    def close(self, status: str = "completed") -> Iterator[Json]:
        part = self._open
        if part:
            self._open = None
            yield self._event(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=[])
            yield self._event("content_part.done", content_index=0, part=part)
            yield self._end_item(status)

    def _text(self, item: Json, part: Json, text: str) -> Iterator[Json]:
        if not self._open or self._open["type"] != part["type"]:
            yield from self.close()
            yield self._begin_item(item | {"content": []})
            self._open = part | {"text": ""}
            self.items[-1]["content"].append(self._open)
            yield self._event("content_part.added", content_index=0, part=self._open)
        self._open["text"] += text
        yield self._event(f"{part['type']}.delta", content_index=0, delta=text, logprobs=[])

    def _call(self, call: ToolCall) -> Iterator[Json]:
        yield from self.close()
        yield self._begin_item({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""})
        self.items[-1]["arguments"] = call.arguments
        yield self._event("function_call_arguments.delta", delta=call.arguments)
        yield self._event("function_call_arguments.done", name=call.name, arguments=call.arguments)
        yield self._end_item("completed")

    def _begin_item(self, item: Json) -> Json:
        self.items.append(item | {"id": f"item_{uuid.uuid4().hex}", "status": "in_progress"})
        return self._event("output_item.added", item=self.items[-1])

    def _end_item(self, status: str) -> Json:
        self.items[-1]["status"] = status
        return self._event("output_item.done", item=self.items[-1])

    def _event(self, kind: str, **fields: Any) -> Json:
        place = {"output_index": len(self.items) - 1, "item_id": self.items[-1]["id"]}
        return {"type": f"response.{kind}", **place, **deepcopy(fields)}


def _numbered(events: Steps) -> Steps:
    numbers = count()
    for event in events:
        yield event and event | {"sequence_number": next(numbers)}


def _only_the_response(events: Steps) -> Steps:
    for event in events:
        is_last = event is not None and event["type"] in ("response.completed", "response.incomplete")
        yield event["response"] if event and is_last else None
