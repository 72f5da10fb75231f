"""The prompt before each answer of a conversation, in a time that grows only as the conversation does.

To render all the turns before each answer would take a time that grows with the square of their number. So every few
turns the older ones are dropped, but only if the template is seen to open an answer alike without them. A turn that
has set a switch, such as /no_think, therefore stays for as long as the switch is set.
"""

from bisect import bisect_right
from contextlib import suppress
from typing import Any, NamedTuple

from pretrain_engine.data.chat.records import Message, NotAConversation, with_texts
from pretrain_engine.data.chat.template import ChatTemplate

_TURNS_BETWEEN_CUTS = 16
_MOST_TURNS_UNCUT = 512
_KEPT_OF_A_LONG_TEXT = 1000  # characters at each end
_ANY_QUESTION = {"role": "user", "content": "?"}


class _Cut(NamedTuple):
    """In the prompts for the answer at `turn` and for later ones, `kept` stands for the turns before `start`."""

    turn: int
    start: int
    kept: list[Message]
    options: dict[str, Any]


class AnswerPrompts:
    def __init__(self, template: ChatTemplate, messages: list[Message], options: dict[str, Any]) -> None:
        self._template = template
        self._messages = messages
        self._uncut = _Cut(0, 0, [], options)
        self._cuts = [self._uncut]
        if len(messages) > _TURNS_BETWEEN_CUTS:
            self._cut_where_harmless()

    def before(self, turn: int, *, for_an_answer: bool = True) -> str:
        latest = self._cuts[bisect_right(self._cuts, turn, key=lambda cut: cut.turn) - 1]
        if latest is not self._uncut:
            with suppress(NotAConversation):  # a template may hold a turn against one that has been dropped
                return self._template.render(self._turns(latest, turn), latest.options, for_an_answer=for_an_answer)
        _require_few_turns(turn)
        turns = self._messages[:turn]
        if turns:
            with suppress(NotAConversation):
                return self._template.render(turns, self._uncut.options, for_an_answer=for_an_answer)
        # The assistant speaks first, and no prompt can be rendered. Its turn opens as one after a question does.
        return self._template.render([*turns, _ANY_QUESTION], self._uncut.options, for_an_answer=for_an_answer)

    def _turns(self, cut: _Cut, turn: int) -> list[Message]:
        return [*cut.kept, *self._messages[cut.start : turn]]

    def _cut_where_harmless(self) -> None:
        system = self._messages[:1] if self._messages[0]["role"] in ("system", "developer") else []
        system = with_texts(system, _shortened)
        options = with_texts(self._uncut.options, _shortened)
        if "tools" in options:
            options["tools"] = options["tools"][:1]

        question: list[Message] = []
        exchange: list[Message] = []  # the latest answer, after the user's turn that led to it
        last_answer = 0
        last_try = 0
        for turn, message in enumerate(self._messages):
            if message["role"] == "user":
                question = [message]
            if message["role"] != "assistant":
                continue
            if exchange and turn - last_try >= _TURNS_BETWEEN_CUTS:
                last_try = turn
                _require_few_turns(turn - self._cuts[-1].turn)
                cut = _Cut(turn, last_answer + 1, [*system, *with_texts(exchange, _shortened)], options)
                if self._open_alike(self._cuts[-1], cut, turn):
                    self._cuts.append(cut)
            exchange = [*question, message]
            last_answer = turn

        # A template may also count the turns, which a cut need not show at once.
        if len(self._cuts) > 1 and not self._open_alike(self._uncut, self._cuts[-1], last_answer):
            self._cuts = [self._uncut]

    def _open_alike(self, one: _Cut, other: _Cut, turn: int) -> bool:
        """For the answer at `turn`, and for one to a further question: a switch may not show after a tool's turn."""
        try:
            for more in ([], [self._messages[turn], _ANY_QUESTION]):
                if self._opening(one, turn, more) != self._opening(other, turn, more):
                    return False
        except NotAConversation:
            return False
        return True

    def _opening(self, cut: _Cut, turn: int, more: list[Message]) -> str:
        prompt = self._template.render([*self._turns(cut, turn), *more], cut.options, for_an_answer=True)
        return self._template.opening_of(prompt)


def _require_few_turns(uncut: int) -> None:
    if uncut > _MOST_TURNS_UNCUT:
        cause = f"has an answer whose prompt in the chat template depends on more than {_MOST_TURNS_UNCUT} turns"
        raise NotAConversation(cause, "Split it into shorter conversations")


def _shortened(text: str) -> str:
    if len(text) <= 2 * _KEPT_OF_A_LONG_TEXT:
        return text
    return text[:_KEPT_OF_A_LONG_TEXT] + text[-_KEPT_OF_A_LONG_TEXT:]
