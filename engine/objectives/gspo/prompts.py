"""The user's prompts: reading and checking the rows, and drawing them in an order that a resume continues."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pretrain_engine.config.errors import ConfigError, Problem, raise_if_any
from pretrain_engine.data.text.decoding import Lines
from pretrain_engine.data.text.reading import Reading, ReadOptions, is_unicode

_FORM = 'Write a row as {"prompt": "text"} or {"messages": [{"role": "user", "content": "text"}]}, with any "label".'
_NAMED = 3


@dataclass(frozen=True)
class Row:
    content: Mapping[str, Any]
    place: str  # where a user finds it

    @property
    def asked(self) -> Any:
        """Its text, or its messages. A table has both columns, with None in one."""
        if self.content.get("messages") is None:
            return self.content.get("prompt")
        return self.content["messages"]


def rows_in(rows: Iterable[Any]) -> list[Row]:
    return _checked([Row(row, f"prompts[{number}]") for number, row in enumerate(rows)], "prompts")


def missing_file(path: str | os.PathLike[str]) -> Iterator[Problem]:
    if not Path(path).expanduser().is_file():
        yield Problem(
            f"prompts={os.fspath(path)!r} is not a file.",
            "Give a JSONL file, with one row a line.",
            keywords=["prompts"],
        )


class _Strictly(Reading):
    def fault(self, problem: str, fix: str) -> None:
        raise ConfigError(Problem(f"{problem}.", f"{fix}."))


def rows_of_file(path: str) -> list[Row]:
    raise_if_any(missing_file(path))
    rows = []
    reading = _Strictly(ReadOptions())
    lines = Lines(path, reading)
    try:
        with Path(path).expanduser().open("rb") as file:
            lines.start(file)
            for whole in lines.whole():
                line = whole.removeprefix("\ufeff").strip()
                if not line or not lines.is_text(line):
                    continue
                try:
                    rows.append(Row(json.loads(line, strict=False), lines.where().rstrip(",")))
                except (ValueError, RecursionError) as error:
                    reason = getattr(error, "msg", error)
                    reading.fault(f"{lines.where()} is not valid JSON ({reason})", "Put one JSON object on each line")
    except OSError as error:
        raise ConfigError(Problem(f"{path} cannot be read: {error.strerror}.", "Check its permissions.")) from error
    return _checked(rows, path)


def _checked(rows: list[Row], name: str) -> list[Row]:
    if not rows:
        raise ConfigError(Problem(f"{name} has no rows.", _FORM))
    faults = [f"{row.place} {fault}." for row in rows if (fault := _fault_of(row))]
    if faults:
        more = f" So do {len(faults) - _NAMED:,} more." if len(faults) > _NAMED else ""
        raise ConfigError(Problem(f"{' '.join(faults[:_NAMED])}{more}", _FORM))
    return rows


def _fault_of(row: Row) -> str | None:
    if not isinstance(row.content, Mapping):
        return f"is {type(row.content).__name__}, not an object with keys"
    prompt = row.content.get("prompt")
    messages = row.content.get("messages")
    if (prompt is None) == (messages is None):
        keys = [str(key)[:40] for key in row.content][:10]
        if prompt is None:
            return f"has neither `prompt` nor `messages`, but {keys}"
        return "has both `prompt` and `messages`"
    if messages is None and not (isinstance(prompt, str) and prompt):
        if prompt == "":
            return "has an empty `prompt`"
        return f"has {type(prompt).__name__} as its `prompt`, not text"
    if prompt is None and not (isinstance(messages, list | tuple) and messages and all(map(_is_a_message, messages))):
        return "has `messages` that are not a list of objects with a `role` and a `content`"
    if is_unicode(_as_json(row.asked)):
        return None
    return "has half of a surrogate pair in its text"


def _is_a_message(message: Any) -> bool:
    return (
        isinstance(message, Mapping)
        and isinstance(message.get("role"), str)
        and (message.get("content") is not None or "tool_calls" in message)
    )


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True, default=lambda each: type(each).__name__)


def as_file(rows: list[Row]) -> str:
    """The JSONL that gives these rows back."""
    try:
        return "".join(json.dumps(dict(row.content)) + "\n" for row in rows)
    except (TypeError, ValueError) as error:
        raise ConfigError(
            Problem(f"A launch passes the prompts on as JSON, and cannot ({error}).", "Use plain values.")
        ) from error


@dataclass(frozen=True)
class Prompt:
    row: Row
    text: str
    ids: list[int]


class Prompts:
    """Each epoch is shuffled anew. A cursor counts the rows that were drawn, the skipped ones too."""

    def __init__(self, rows: list[Row], tokenizer: Any, seed: int, longest: int, *, adds_special_tokens: bool) -> None:
        self._rows = rows
        self._tokenizer = tokenizer
        self._seed = seed
        self._longest = longest
        self._adds_special_tokens = adds_special_tokens
        digest = hashlib.sha256()
        for row in rows:  # without the labels, which a user may mend between two runs
            digest.update(_as_json(row.asked).encode())
        self.count = len(rows)
        self.key = digest.hexdigest()
        chat = next((row for row in rows if not isinstance(row.asked, str)), None)
        if chat:
            self._rendered(chat)

    def _rendered(self, row: Row) -> Prompt:
        if isinstance(row.asked, str):
            return Prompt(row, row.asked, self._encoded(row.asked, self._adds_special_tokens))
        if not self._tokenizer.chat_template:
            raise ConfigError(
                Problem(
                    f"{row.place} has `messages`, and the tokenizer has no chat template, as a base model's has not.",
                    "Give the rows a `prompt` of plain text, or a tokenizer_model that has a template.",
                )
            )
        try:
            text = self._tokenizer.apply_chat_template(list(row.asked), tokenize=False, add_generation_prompt=True)
        except Exception as error:  # a template may raise anything
            raise ConfigError(
                Problem(f"The chat template refuses {row.place} ({error}).", "Mend its messages.")
            ) from error
        return Prompt(row, text, self._encoded(text, False))

    def _encoded(self, text: str, special: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=special, verbose=False))

    def draw(self, cursor: int, count: int) -> tuple[list[Prompt], list[Prompt]]:
        """The next `count` that fit, and those in between that do not."""
        from pretrain_engine.data.order import keyed_number, permuted  # it needs NumPy, and `plan` does not

        drawn: list[Prompt] = []
        skipped: list[Prompt] = []
        unfit: set[int] = set()
        while len(drawn) < count:
            epoch, index = divmod(cursor + len(drawn) + len(skipped), self.count)
            number = permuted(index, self.count, keyed_number(self._seed, "prompts", epoch))
            prompt = self._rendered(self._rows[number])
            if 0 < len(prompt.ids) <= self._longest:
                drawn.append(prompt)
                continue
            skipped.append(prompt)
            unfit.add(number)
            if len(unfit) == self.count:
                raise ConfigError(
                    Problem(
                        f"No prompt has 1 to {self._longest:,} tokens, which is seq_length less "
                        f"rollout_max_response_len. The shortest has {min(len(each.ids) for each in skipped):,}.",
                        "Change one of the two.",
                        keywords=["seq_length", "rollout_max_response_len"],
                    )
                )
        return drawn, skipped
