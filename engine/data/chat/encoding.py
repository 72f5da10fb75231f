"""Turns conversations into token ids, and a mask of those that are predicted."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import batched

import numpy as np
import tokenizers

from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.data.chat.records import Conversation, NotAConversation, answer_of, reasoning_of
from pretrain_engine.data.chat.template import ChatTemplate, Rendered
from pretrain_engine.data.text.reading import Reading

_AT_ONCE = 256
_GIVE_A_TEMPLATE = "Give one as chat_template and its tokens as add_tokens, or --chat-template and --add-token."


class ChatEncoder:
    def __init__(self, tokenizer_json: str, eod: int, template: ChatTemplate | None) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json)
        self._eod = eod
        self._template = template
        self.left_out: Counter[str] = Counter()  # conversations, by what the template has not taken from them

    def encoded(
        self, conversations: Iterable[Conversation], reading: Reading
    ) -> Iterator[tuple[list[int], np.ndarray]]:
        for batch in batched(self._rendered(conversations, reading), _AT_ONCE):
            encodings = self._tokenizer.encode_batch([each.text for _, each in batch], add_special_tokens=False)
            for (conversation, rendered), encoding in zip(batch, encodings, strict=True):
                ids = encoding.ids
                mask = _touching(np.array(encoding.offsets).reshape(-1, 2), np.array(rendered.predicted))
                if self._template is None:
                    ids = [*ids, self._eod]
                    mask = np.append(mask, True)
                mask[:1] = False  # nothing comes before it
                if mask.any():
                    yield ids, mask
                else:
                    reading.fault(f"{conversation.place} has nothing to predict", "Give it a prompt and an answer")

    def _rendered(
        self, conversations: Iterable[Conversation], reading: Reading
    ) -> Iterator[tuple[Conversation, Rendered]]:
        for conversation in conversations:
            try:
                rendered = self._with_turns(conversation)
            except NotAConversation as error:
                reading.fault(f"{conversation.place} {error}", error.fix)
                continue
            turns = [message for message in conversation.messages if message["role"] == "assistant"]
            self.left_out["reasoning"] += any(reasoning_of(turn) not in rendered.text for turn in turns[:-1])
            self.left_out["last reasoning"] += reasoning_of(turns[-1]) not in rendered.text
            self.left_out["words"] += any(answer_of(turn) not in rendered.text for turn in turns)
            names = (str(tool.get("function", tool).get("name", "")) for tool in conversation.options.get("tools", ()))
            self.left_out["tools"] += any(name not in rendered.text for name in names)
            yield conversation, rendered

    def _with_turns(self, conversation: Conversation) -> Rendered:
        if self._template and not self._template.stop_tokens:
            cause = "The chat template ends an assistant's turn with no token of the tokenizer's, so it could not stop."
            raise ConfigError(Problem(cause, "Name the template's markers in add_tokens, or with --add-token."))
        if self._template:
            return self._template.with_turns(conversation)
        if not conversation.is_a_plain_pair:
            cause = f"{conversation.place} is a conversation, and the tokenizer has no chat template."
            raise ConfigError(Problem(cause, _GIVE_A_TEMPLATE))
        *prompt, completion = (message["content"] for message in conversation.messages)
        text = "".join([*prompt, completion])
        return Rendered(text, [(len(text) - len(completion), len(text))])


def _touching(offsets: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Which tokens have a character in one of the spans, which are in order."""
    nearest = np.searchsorted(spans[:, 1], offsets[:, 0], side="right").clip(max=len(spans) - 1)
    mask: np.ndarray = (offsets[:, 1] > spans[nearest, 0]) & (offsets[:, 0] < spans[nearest, 1])
    return mask
