"""Renders a conversation with a chat template, and finds the assistant's turns in the result.

Few templates mark those turns, and some rewrite earlier ones, so rendering turn by turn would not add up to the whole.
Here the whole is rendered twice, the second time with marks around what the others have said. The assistant's turns lie
in the gaps: after the template's generation prompt, and up to its token for the end of a turn. Nothing that anyone has
typed lies where those two are looked for.
"""

import hashlib
import operator
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import count, groupby, takewhile
from typing import Any, NamedTuple, Self

from pretrain_engine.data.chat.records import Conversation, Message, NotAConversation, answer_of, with_parsed_arguments

# Code points that Unicode keeps for a program's own use.
_OPEN = "\ufdd1"
_CLOSE = "\ufdd2"
_END_OF_MARK = "\ufdd3"
_MARK = re.compile(f"([{_OPEN}{_CLOSE}])(\\d+){_END_OF_MARK}")
_OPEN_TAG = re.compile(r"[<\[][^\s<>\[\]]*\Z")
_QUESTION = {"role": "user", "content": "Question\ufdd4"}
_ANSWER = {"role": "assistant", "content": "Answer\ufdd4"}
_ARGUMENTS = '{"probe": 1}'
_OTHER_TEMPLATE = "Mend the record, or use another chat template"

type Span = tuple[int, int]  # of characters


class Rendered(NamedTuple):
    text: str
    predicted: list[Span]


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

    def render(self, messages: list[Message], options: Mapping[str, Any], *, for_an_answer: bool = False) -> str:
        """As `apply_chat_template` does."""
        from transformers.utils.chat_template_utils import render_jinja_template

        if not self._takes_arguments_as_text:
            messages = list(map(with_parsed_arguments, messages))
        source = self.source_for_tools if "tools" in options and self.source_for_tools else self.source
        arguments = self.variables | dict(options) | {"chat_template": source, "add_generation_prompt": for_an_answer}
        try:
            return str(render_jinja_template([messages], **arguments)[0][0])
        except Exception as error:  # a template may raise anything
            reason = " ".join(str(error).split())[:300]
            raise NotAConversation(f"is refused by the chat template ({reason})", _OTHER_TEMPLATE) from error

    def _probe(self, *messages: Message) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        with suppress(Exception):
            return str(render_jinja_template([list(messages)], chat_template=self.source, **self.variables)[0][0])
        return ""

    def _probe_of_a_call(self, arguments: Any, *later: Message) -> str:
        call = {"id": "call00001", "type": "function", "function": {"name": "probe_function", "arguments": arguments}}
        return self._probe(_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, *later)

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        return _ARGUMENTS in self._probe_of_a_call(_ARGUMENTS)

    @cached_property
    def _added(self) -> re.Pattern[str]:
        words = sorted((token for token in self.added_tokens if token.strip()), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, words)) or "(?!)")

    @cached_property
    def plain_turns(self) -> str:
        """A few turns without tools or reasoning, which show the tokens that only give structure."""
        return self._probe(_QUESTION, _ANSWER, _QUESTION)

    def _first_token_after_the_answer(self, text: str) -> list[str]:
        return self._added.findall(text.partition(_ANSWER["content"])[2].partition(_QUESTION["content"])[0])[:1]

    @cached_property
    def _end_of_the_last_turn(self) -> list[str]:
        return self._first_token_after_the_answer(self._probe(_QUESTION, _ANSWER))

    @cached_property
    def _next_roles(self) -> list[str]:
        """The user's token and then any of a tool's, if they follow the assistant's words at once."""
        of_the_user = self._added.match(self.plain_turns.partition(_ANSWER["content"])[2].lstrip())
        if not of_the_user:
            return []
        answered = self._probe_of_a_call({"probe": 1}, _QUESTION | {"role": "tool"})
        between = answered.rpartition("probe_function")[2].partition(_QUESTION["content"])[0]
        of_a_tool = [each for each in self._added.findall(between) if each in self.special_tokens]
        return list(dict.fromkeys([of_the_user[0], *of_a_tool[:1]]))

    @cached_property
    def stop_tokens(self) -> list[str]:
        """With which the model hands the word over. Some formats have none, and go on to the next role's token."""
        if not self._end_of_the_last_turn:
            return self._next_roles
        tokens = list(self._end_of_the_last_turn)
        after_a_call = self._added.findall(self._probe_of_a_call({"probe": 1}).partition("probe_function")[2])
        if after_a_call and after_a_call[-1] in self.special_tokens and not set(after_a_call) & set(tokens):
            tokens.append(after_a_call[-1])
        return tokens

    @cached_property
    def _ends_of_turn(self) -> list[str]:
        """An earlier turn may end in another token than the last."""
        return [*self.stop_tokens, *self._first_token_after_the_answer(self.plain_turns)]

    def with_turns(self, conversation: Conversation) -> Rendered:
        messages = conversation.messages
        text = self.render(messages, conversation.options)
        said = self._said_by_others(conversation, text)
        predicted = []
        for is_the_assistants, run in groupby(range(len(messages)), lambda at: messages[at]["role"] == "assistant"):
            numbers = list(run)
            if not is_the_assistants or not any(conversation.is_predicted[number] for number in numbers):
                continue
            spans = self._turns_between(conversation, text, said, numbers)
            for number, span in zip(numbers, spans, strict=True):
                _require_what_was_said(messages[number], text[span[0] : span[1]])
                if conversation.is_predicted[number]:
                    predicted.append(span)
        if predicted[-1][1] == len(text) and not text.endswith(tuple(self._ends_of_turn)):
            # In a format such as GLM's the next role's token ends a turn, and without it the model would never stop.
            text += self.stop_tokens[-1 if messages[-1].get("tool_calls") else 0]
            predicted[-1] = (predicted[-1][0], len(text))
        return Rendered(text, predicted)

    def _said_by_others(self, conversation: Conversation, text: str) -> dict[int, Span]:
        """Where the content of each message that is not the assistant's lies."""
        marked = self.render(list(map(_marked, conversation.messages, count())), conversation.options)
        if _MARK.sub("", marked) != text:
            raise NotAConversation("has a turn whose place in the chat template's text cannot be told", _OTHER_TEMPLATE)
        places: dict[int, list[int]] = {}
        removed = 0
        for mark in _MARK.finditer(marked):
            places.setdefault(int(mark[2]), []).append(mark.start() - removed)
            removed += len(mark[0])
        for number, message in enumerate(conversation.messages):
            if message["role"] != "assistant" and message["content"].strip() and number not in places:
                cause = f"has a turn of the role {message['role']!r}, which the chat template leaves out"
                raise NotAConversation(cause, _OTHER_TEMPLATE)
        return {number: (found[0], found[-1]) for number, found in places.items()}

    def _turns_between(
        self, conversation: Conversation, text: str, said: dict[int, Span], numbers: list[int]
    ) -> list[Span]:
        """Of the assistant's turns that follow each other, which are mostly one."""
        before = numbers[0] - 1
        after = numbers[-1] + 1
        has_neighbours = (before < 0 or before in said) and (after == len(conversation.messages) or after in said)
        if not has_neighbours:
            raise NotAConversation("has an empty turn beside the assistant's", "Give it some text")
        start = said[before][1] if before >= 0 else 0
        stop = len(text)
        if after in said:  # some templates move the system's turn into the last of the user's
            stop = min(first for first, _ in (said[after], said.get(0, said[after])) if first >= start)
        if before >= 0:
            opening = self._opening_after(conversation, before)
            gap = text[start:stop]
            # A template that does not trim what was said has its last spaces before the opening.
            content = conversation.messages[before]["content"]
            trailing = content[len(content.rstrip()) :]
            starts = [start + max(_shared(gap, opening), _shared(gap, trailing + opening))]
        else:
            starts = []
        header = self._header(conversation) if len(starts) < len(numbers) else ""
        for _ in numbers[len(starts) :]:
            found = text.find(header, starts[-1] if starts else start, stop)
            if not header or found < 0:
                cause = "has an assistant's turn that answers nobody, for which the chat template has no opening"
                raise NotAConversation(cause, _OTHER_TEMPLATE)
            starts.append(found + len(header))
        limits = [*(each - len(header) for each in starts[1:]), stop]
        return [(first, self._end_of_turn(text, first, limit)) for first, limit in zip(starts, limits, strict=True)]

    def _opening_after(self, conversation: Conversation, number: int) -> str:
        """What follows a message of that role when the model is asked to answer."""
        role = conversation.messages[number]["role"]
        key = repr((role, sorted((name, value) for name, value in conversation.options.items() if name != "tools")))
        if key not in self._openings:
            asked = [*conversation.messages[:number], conversation.messages[number] | {"content": _QUESTION["content"]}]
            prompt = self.render(asked, conversation.options, for_an_answer=True)
            self._openings[key] = prompt.rpartition(_QUESTION["content"])[2]
        return self._openings[key]

    @cached_property
    def _openings(self) -> dict[str, str]:
        return {}

    def _header(self, conversation: Conversation) -> str:
        """What opens an assistant's turn, without the end of the turn before."""
        asked = self.render([_QUESTION], conversation.options, for_an_answer=True).rpartition(_QUESTION["content"])[2]
        answered = self.plain_turns.partition(_QUESTION["content"])[2]
        opening = asked[: _shared(asked, answered)]
        for token in self._ends_of_turn:
            opening = opening.rpartition(token)[2]
        return opening.lstrip()

    def _end_of_turn(self, text: str, start: int, limit: int) -> int:
        """After the last such token, since the assistant may have spelt one itself."""
        if limit == len(text) and not self._end_of_the_last_turn:
            return limit
        turn = text[start:limit]
        ends = [start + turn.rfind(token) + len(token) for token in self._ends_of_turn if token in turn]
        if ends:
            return max(ends)
        if limit == len(text):
            return limit
        of_the_next_role = [each for each in self._added.finditer(text, start, limit) if each[0] in self.special_tokens]
        if not of_the_next_role:
            raise NotAConversation("has an assistant's turn that the chat template ends with no token", _OTHER_TEMPLATE)
        return of_the_next_role[-1].end()


def _shared(one: str, other: str) -> int:
    """The length of their common start, but not into a tag in which they part, such as <think> and <tool_call>."""
    length = sum(1 for _ in takewhile(bool, map(operator.eq, one, other)))
    if length == len(other):
        return length
    return len(_OPEN_TAG.sub("", other[:length]))


def _marked(message: Message, number: int) -> Message:
    """Inside any space at its ends, which many templates trim."""
    content = message["content"]
    core = content.strip()
    if message["role"] == "assistant" or not core:
        return message
    leading, _, trailing = content.partition(core)
    marked = f"{leading}{_OPEN}{number}{_END_OF_MARK}{core}{_CLOSE}{number}{_END_OF_MARK}{trailing}"
    return message | {"content": marked}


def _require_what_was_said(message: Message, turn: str) -> None:
    """A template may drop a turn's reasoning and its words beside a call, but never its answer or its calls."""
    if answer_of(message) not in turn and not message.get("tool_calls"):
        raise NotAConversation(
            "has an assistant's answer that the chat template changes or leaves out", _OTHER_TEMPLATE
        )
    for call in message.get("tool_calls", ()):
        if call["function"]["name"] not in turn:
            raise NotAConversation("has a tool call, which the chat template leaves out", _OTHER_TEMPLATE)
