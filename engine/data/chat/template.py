"""A tokenizer's chat template: renders conversations as transformers does, and knows the tokens of its format.

What is known of the format comes from a few fixed conversations, and so never depends on the user's records.
"""

import hashlib
import json
import re
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, Self

from pretrain_engine.data.chat.records import REASONING_KEYS, Message, NotAConversation, from_json, with_texts

OTHER_TEMPLATE = "Mend the record, or use another chat template"
# Begins whatever we put into a text for a while. Nobody can have typed it, and no template escapes it.
UNTYPED = "z" + secrets.token_hex(8)
# What a template that prints today's date prints in training, so that the same records always give the same tokens.
TRAINING_DAY = datetime(2026, 1, 1)

_HIDDEN = re.compile(rf"{UNTYPED}t(\d+)x", re.IGNORECASE)
_REASONING_TAG = re.compile("think|thought|reason", re.IGNORECASE)
_SYSTEM = {"role": "system", "content": "Rules\ufdd4"}
_QUESTION = {"role": "user", "content": "Question\ufdd4"}
_ANSWER = {"role": "assistant", "content": "Answer\ufdd4"}
_FUNCTION = "probe_function"
_OBJECT = {"probe_key": 1}
_GENERATION = re.compile(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})")
_END_OF_GENERATION = re.compile(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})")
_TAG_MARK = f"{UNTYPED}gx"
_MARKING_TAGS = "{% macro generated() %}" + _TAG_MARK + "{{ caller() }}" + _TAG_MARK + "{% endmacro %}\n"
# It hides transformers' function of that name.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set day = namespace(text=format) %}"
    "{% for code, value in training_day %}{% set day.text = day.text.replace(code, value) %}{% endfor %}"
    "{{ day.text }}{% endmacro %}\n"
)
_DATE_CODE = re.compile(r"%-?[A-Za-z]")

type Span = tuple[int, int]  # of characters


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Finds them as a tokenizer does: the longest of those that begin at one place."""
    words = sorted({token for token in tokens if token.strip()}, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, words)) or "(?!)")


class TypedTokens:
    """Takes the control tokens that someone has typed out of a text, so that those that remain are the template's.

    An assistant may write special tokens, such as a tag of its reasoning, but none that begins or ends a turn.
    """

    def __init__(self, special_tokens: Iterable[str], turn_tokens: Iterable[str]) -> None:
        turn_tokens = list(turn_tokens)
        self._tokens = sorted({*special_tokens, *turn_tokens})
        self._numbers = {token: number for number, token in enumerate(self._tokens)}
        self._of_anyone = any_of(self._tokens)
        self._of_the_assistant = any_of(turn_tokens)

    def hidden(self, value: Any, *, by_the_assistant: bool = False) -> Any:
        pattern = self._of_the_assistant if by_the_assistant else self._of_anyone

        def hide(text: str) -> str:
            return pattern.sub(lambda token: f"{UNTYPED}t{self._numbers[token[0]]}x", text)

        return with_texts(value, hide, keys_too=True)

    def shown(self, text: str) -> str:
        return _HIDDEN.sub(lambda match: self._tokens[int(match[1])], text)

    def split(self, text: str) -> Iterable[tuple[Span, str | None]]:
        """The stretches of a rendered text, each with the token that it hides, if it hides one."""
        start = 0
        for match in _HIDDEN.finditer(text):
            yield (start, match.start()), None
            yield match.span(), self._tokens[int(match[1])]
            start = match.end()
        yield (start, len(text)), None


@dataclass(frozen=True)
class ChatTemplate:
    """Another process can build it."""

    source: str
    variables: dict[str, Any]  # such as `eos_token`
    added_tokens: tuple[str, ...]  # that the tokenizer never splits
    special_tokens: tuple[str, ...]  # those of them that decoding leaves out
    source_for_tools: str | None = None  # some tokenizers have a second one

    @classmethod
    def of(cls, backend: Any) -> Self | None:
        """`backend` is transformers' tokenizer."""
        sources = backend.chat_template
        if not isinstance(sources, Mapping):
            sources = {"default": sources}
        if not sources.get("default"):
            return None
        added = backend.added_tokens_decoder.values()
        return cls(
            sources["default"],
            dict(backend.special_tokens_map),
            tuple(token.content for token in added),
            tuple(token.content for token in added if token.special),
            sources.get("tool_use"),
        )

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.source.encode()).hexdigest()[:16]

    def source_for(self, options: Mapping[str, Any]) -> str:
        return self.source_for_tools if "tools" in options and self.source_for_tools else self.source

    def adapted(self, messages: list[Message], options: Mapping[str, Any]) -> tuple[list[Message], dict[str, Any]]:
        """As `render` takes them: with JSON in the form that this template reads, and with typed tokens hidden."""
        adapted = []
        for message in messages:
            message = self._with_its_json(_with_reasoning_under_both_keys(message))
            hidden = self.typed.hidden(message, by_the_assistant=message["role"] == "assistant")
            adapted.append(hidden)
        return adapted, self.typed.hidden(options)

    def render(
        self, messages: list[Message], options: Mapping[str, Any], *, for_an_answer: bool = False, today: bool = False
    ) -> str:
        """As `apply_chat_template` does, but on `TRAINING_DAY` unless `today` is asked for."""
        return self._rendered(self.source_for(options), messages, options, for_an_answer=for_an_answer, today=today)

    def opening_of(self, prompt: str) -> str:
        """From its last token that begins or ends a turn. Nobody can have typed one."""
        return prompt[max(0, *(prompt.rfind(token) for token in self.turn_tokens)) :]

    def split_at_generation_tags(self, messages: list[Message], options: Mapping[str, Any]) -> list[str] | None:
        """Every second part is in a `{% generation %}` block. None for a template without any.

        transformers' own account of them takes a time that grows with the square of the turns, and is off in a macro.
        """
        source, tags = _GENERATION.subn(r"\1call generated()\2", self.source_for(options))
        if not tags:
            return None
        source = _MARKING_TAGS + _END_OF_GENERATION.sub(r"\1endcall\2", source)
        return self._rendered(source, messages, options, for_an_answer=False, today=False).split(_TAG_MARK)

    def _rendered(
        self, source: str, messages: list[Message], options: Mapping[str, Any], *, for_an_answer: bool, today: bool
    ) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        arguments = self.variables | dict(options) | {"add_generation_prompt": for_an_answer}
        if "strftime_now" in source and not today:
            # Only the codes that a format can hold, since each step of a template's loop is slow.
            texts = [source, *(value for value in options.values() if isinstance(value, str))]
            codes = sorted(set(_DATE_CODE.findall(" ".join(texts))))
            arguments["training_day"] = [(code, TRAINING_DAY.strftime(code)) for code in codes]
            source = _FIXED_CLOCK + source
        try:
            return str(render_jinja_template([messages], **arguments | {"chat_template": source})[0][0])
        except Exception as error:  # a template may raise anything
            reason = " ".join(str(error).split())[:300]
            raise NotAConversation(f"is refused by the chat template ({reason})", OTHER_TEMPLATE) from error

    def _with_its_json(self, message: Message) -> Message:
        """Records have a call's arguments and a tool's answer as objects or as JSON text. A template wants one."""
        content = message["content"]
        if not isinstance(content, str) and not self._takes_as_a_tools_answer(content):
            message = message | {"content": json.dumps(content, ensure_ascii=False, default=str)}
        if not message.get("tool_calls"):
            return message
        calls = []
        for call in message["tool_calls"]:
            arguments = call["function"].get("arguments") or {}
            if isinstance(arguments, str) and not self._takes_arguments_as_text:
                arguments = from_json(arguments)
            elif not isinstance(arguments, str) and self._takes_arguments_only_as_text:
                arguments = json.dumps(arguments, ensure_ascii=False, default=str)
            calls.append(call | {"function": call["function"] | {"arguments": arguments}})
        return message | {"tool_calls": calls}

    def _probe(self, *messages: Message, for_an_answer: bool = False) -> str:
        with suppress(NotAConversation):
            return self.render(list(messages), {}, for_an_answer=for_an_answer)
        return ""

    def _probe_of_a_call(self, arguments: Any = None, answer: Any = None, *, is_finished: bool = False) -> str:
        """What follows the function's name. With the tool's answer, it runs to the next turn's opening, or its end."""
        if arguments is None:
            arguments = "{}" if self._takes_arguments_only_as_text else {}
        call = {"id": "call00001", "type": "function", "function": {"name": _FUNCTION, "arguments": arguments}}
        messages: list[Message] = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
        if answer is not None:
            messages.append({"role": "tool", "tool_call_id": "call00001", "content": answer})
        if is_finished:
            messages.append(_ANSWER)
        return self._probe(*messages, for_an_answer=messages[-1]["role"] == "tool").partition(_FUNCTION)[2]

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        return json.dumps(_OBJECT) in self._probe_of_a_call(json.dumps(_OBJECT))

    @cached_property
    def _takes_arguments_only_as_text(self) -> bool:
        return self._takes_arguments_as_text and not _shows_the_object(self._probe_of_a_call(_OBJECT))

    def _takes_as_a_tools_answer(self, value: Any) -> bool:
        return self._encodes_any_answer or (isinstance(value, Mapping) and self._shows_an_object_as_an_answer)

    @cached_property
    def _encodes_any_answer(self) -> bool:
        """As Llama 3.1's does, which would encode JSON text a second time."""
        return json.dumps(json.dumps(_OBJECT)) in self._probe_of_a_call(answer=json.dumps(_OBJECT))

    @cached_property
    def _shows_an_object_as_an_answer(self) -> bool:
        as_json = self._probe_of_a_call(answer=_OBJECT)
        return _shows_the_object(as_json) and as_json != self._probe_of_a_call(answer=list(_OBJECT))

    @cached_property
    def _added(self) -> re.Pattern[str]:
        return any_of(self.added_tokens)

    @cached_property
    def plain_turns(self) -> str:
        """A few turns without tools or reasoning, which show the tokens that only give structure."""
        return self._probe(_QUESTION, _ANSWER, _QUESTION)

    @cached_property
    def _after_an_earlier_answer(self) -> str:
        return self.plain_turns.partition(_ANSWER["content"])[2].partition(_QUESTION["content"])[0].lstrip()

    @cached_property
    def _end_of_the_last_turn(self) -> list[str]:
        """Several tokens may follow an answer. Some close its text, and some end the whole conversation."""
        after = self._probe(_QUESTION, _ANSWER).partition(_ANSWER["content"])[2].strip()
        tokens = self._added.findall(after)
        of_every_turn = self._after_an_earlier_answer
        for count in range(1, len(tokens) + 1):
            closing = "".join(tokens[:count])
            is_complete = tokens[count - 1] == self.variables.get("eos_token") or closing == after
            if is_complete and after.startswith(closing) and of_every_turn.startswith(closing):
                return [tokens[count - 1]]
        return tokens[:1]

    @cached_property
    def _before_and_after_a_tools_answer(self) -> tuple[list[str], list[str]]:
        """The tokens from the end of the call to the tool's answer, and from there to the assistant's next turn."""
        of_the_call = self._added.findall(self._probe_of_a_call())
        before, shown, after = self._probe_of_a_call(answer="probe_answer").partition("probe_answer")
        if not shown:
            return [], []
        # The prompt may go on with what no finished turn has, such as an empty block of thought.
        finished = self._probe_of_a_call(answer="probe_answer", is_finished=True).partition("probe_answer")[2]
        opening = [token for token in self._added.findall(after) if token in finished]
        return self._added.findall(before)[len(of_the_call) :], opening

    @property
    def next_role_ends_a_turn(self) -> bool:
        """As in GLM's format, which has no token for the end of a turn."""
        return not self._end_of_the_last_turn

    @cached_property
    def stop_tokens(self) -> list[str]:
        """With which the model hands the word over: first to the user, and last to a tool."""
        if self.next_role_ends_a_turn:
            of_the_user = self._added.match(self._after_an_earlier_answer)
            if not of_the_user:
                return []
            of_a_tool = [each for each in self._before_and_after_a_tools_answer[0] if each in self.special_tokens]
            return list(dict.fromkeys([of_the_user[0], *of_a_tool[:1]]))
        tokens = list(self._end_of_the_last_turn)
        after_a_call = self._added.findall(self._probe_of_a_call())
        if after_a_call and after_a_call[-1] in self.special_tokens and not set(after_a_call) & set(tokens):
            tokens.append(after_a_call[-1])
        return tokens

    @cached_property
    def ends_of_earlier_turns(self) -> list[str]:
        """In gpt-oss's format, an answer ends in another token once the conversation has gone on."""
        return self._added.findall(self._after_an_earlier_answer)[:1]

    @cached_property
    def turn_tokens(self) -> list[str]:
        """Those that begin and end turns and texts. Not all tokenizers call them special."""
        tokens = self._added.findall(self._probe(_SYSTEM, _QUESTION, _ANSWER, _QUESTION) or self.plain_turns)
        before, after = self._before_and_after_a_tools_answer
        tokens += [*before[:1], *after[-1:]]
        tokens = [token for token in tokens if not _REASONING_TAG.search(token)]
        named = [value for value in self.variables.values() if value in self.special_tokens]
        return list(dict.fromkeys([*self.stop_tokens, *tokens, *named]))

    @cached_property
    def typed(self) -> TypedTokens:
        return TypedTokens(self.special_tokens, self.turn_tokens)


def _with_reasoning_under_both_keys(message: Message) -> Message:
    """Templates read one or the other. Only newer versions of transformers fill both themselves."""
    given = [message[key] for key in REASONING_KEYS if key in message]
    if not given:
        return message
    reasoning = next(filter(None, given), given[0])  # a table's row may have an empty text under the other keys
    return message | {key: message.get(key) or reasoning for key in ("reasoning_content", "thinking")}


def _shows_the_object(text: str) -> bool:
    """And not as Python prints it, which is what becomes of an object that a template takes for text."""
    return "probe_key" in text and repr(_OBJECT) not in text
