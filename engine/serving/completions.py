"""`/v1/completions` and `/v1/chat/completions`.

A route refuses what it must, and then returns its steps. Each step does one token's work, and gives an event of the
stream or None. Without a stream the one event is the whole answer.
"""

import time
import uuid
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from pretrain_engine.serving.answer_text import Said, TextStream
from pretrain_engine.serving.decoding import Token, scored
from pretrain_engine.serving.options import ChatOptions, ChoiceOptions, CompletionOptions, Refusal
from pretrain_engine.serving.served_model import Decoding, Piece, Prompt, ServedModel, joined, tokens_in

type Json = dict[str, Any]
type Steps = Iterator[Json | None]


def completions(served: ServedModel, options: CompletionOptions) -> Steps:
    _require_a_stream_for_its_options(options)
    if options.best_of is not None and options.best_of < options.n:
        raise Refusal("`best_of` is less than `n`. Raise it, or remove it.", "best_of")
    if options.best_of not in (None, options.n) and options.stream:
        raise Refusal("`best_of` cannot be streamed. Remove it, or `stream`.", "best_of")
    given: Any = options.prompt
    if given == []:
        raise Refusal("`prompt` is an empty list. Give text, or tokens.", "prompt")
    is_one = isinstance(given, str) or isinstance(given[0], int)
    prompts = [served.plain_prompt(each) for each in ([given] if is_one else given)]
    decoding = served.decoding(options, prompts, options.max_tokens, options.logprobs or 0)
    return _completion_steps(served, options, prompts, decoding)


def _completion_steps(
    served: ServedModel, options: CompletionOptions, prompts: list[Prompt], decoding: Decoding
) -> Steps:
    head = _head(served, "cmpl", "text_completion")
    choices: list[Json] = []
    generated = 0
    for number, prompt in enumerate(prompts):
        echo = _echo(served, prompt, options)
        candidates = []
        for index in range(options.best_of or options.n):
            pieces: list[Piece] = []
            for piece in served.answer(prompt, decoding):
                chunk = None
                if options.stream:
                    choice = _text_choice(served, options, prompt, None if pieces else echo, [piece])
                    chunk = head | {"choices": [choice | {"index": number * options.n + index}]}
                pieces.append(piece)
                yield chunk
            generated += len(tokens_in(pieces))
            candidates.append(pieces)
        if len(candidates) > options.n:
            candidates.sort(key=_mean_logprob, reverse=True)
        if not options.stream:
            for pieces in candidates[: options.n]:
                choices.append(_text_choice(served, options, prompt, echo, pieces) | {"index": len(choices)})
    yield _last_event(head, options, choices, sum(len(prompt.ids) for prompt in prompts), generated)


def _mean_logprob(pieces: list[Piece]) -> float:
    return fmean([token.logprob for token in tokens_in(pieces)] or [0])


def _echo(served: ServedModel, prompt: Prompt, options: CompletionOptions) -> list[Piece] | None:
    """The prompt's tokens but the first, which nothing predicts. Empty if their log-probabilities are not wanted."""
    if not options.echo:
        return None
    if options.logprobs is None:
        return []
    stream = TextStream(served.tokenizer, [], keeps_special=True)
    first = stream.add(prompt.ids[0])
    offset = len(first) if prompt.text.startswith(first) else 0  # a start token is not in the text
    pieces = []
    for token in scored(served.model, prompt.ids, options.logprobs):
        pieces.append(Piece(Said(), token, offset))
        offset += len(stream.add(token.id))
    return pieces


def _text_choice(
    served: ServedModel, options: CompletionOptions, prompt: Prompt, echo: list[Piece] | None, pieces: list[Piece]
) -> Json:
    text = joined(pieces).content
    if echo is not None:
        text = prompt.text + text
    choice = {"text": text, "logprobs": None, "finish_reason": pieces[-1].finish_reason}
    if options.logprobs is None:
        return choice

    rows: list[tuple[Any, ...]] = []
    if echo is not None:
        rows.append((served.token_name(prompt.ids[0]), 0, None, None))
    for start, part in ((0, echo or []), (len(prompt.text), pieces)):
        for piece in part:
            if piece.token:
                ranked = [*piece.token.likeliest, (piece.token.id, piece.token.logprob)]
                likeliest = {served.token_name(token): logprob for token, logprob in ranked}
                rows.append((served.token_name(piece.token.id), start + piece.offset, piece.token.logprob, likeliest))
    columns = ("tokens", "text_offset", "token_logprobs", "top_logprobs")
    return choice | {"logprobs": {name: [row[at] for row in rows] for at, name in enumerate(columns)}}


def chat_completions(served: ServedModel, options: ChatOptions) -> Steps:
    _require_a_stream_for_its_options(options)
    if options.top_logprobs and not options.logprobs:
        raise Refusal("`top_logprobs` needs `logprobs`. Set that to true.", "top_logprobs")
    limits = {options.max_tokens, options.max_completion_tokens} - {None}
    if len(limits) > 1:
        raise Refusal("`max_tokens` and `max_completion_tokens` differ. Give one of them.", "max_tokens")
    prompt = served.chat_prompt(options.messages, options, options.reasoning_effort)
    decoding = served.decoding(options, [prompt], next(iter(limits), None), options.top_logprobs or 0)
    return _chat_steps(served, options, prompt, decoding)


def _chat_steps(served: ServedModel, options: ChatOptions, prompt: Prompt, decoding: Decoding) -> Steps:
    head = _head(served, "chatcmpl", "chat.completion.chunk" if options.stream else "chat.completion")
    choices = []
    generated = 0
    for index in range(options.n):
        pieces: list[Piece] = []
        calls = 0
        for piece in served.answer(prompt, decoding):
            chunk = None
            if options.stream:
                delta = _message(piece.said, first_call=calls)
                if pieces:
                    del delta["role"]
                chunk = head | {"choices": [_chat_choice(served, options, index, [piece]) | {"delta": delta}]}
            pieces.append(piece)
            calls += len(piece.said.calls)
            yield chunk
        generated += len(tokens_in(pieces))
        if not options.stream:
            choices.append(_chat_choice(served, options, index, pieces) | {"message": _message(joined(pieces))})
    yield _last_event(head, options, choices, len(prompt.ids), generated)


def _message(said: Said, first_call: int | None = None) -> Json:
    """A stream numbers its calls."""
    message: Json = {"role": "assistant", "content": said.content}
    if said.reasoning:
        message["reasoning_content"] = said.reasoning
    for number, call in enumerate(said.calls):
        entry: Json = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        if first_call is not None:
            entry["index"] = first_call + number
        message.setdefault("tool_calls", []).append(entry)
    return message


def _chat_choice(served: ServedModel, options: ChatOptions, index: int, pieces: list[Piece]) -> Json:
    logprobs = None
    if options.logprobs:
        tokens = tokens_in([piece for piece in pieces if not piece.is_an_end_token])
        logprobs = {"content": [_with_alternatives(served, token) for token in tokens]}
    return {"index": index, "logprobs": logprobs, "finish_reason": pieces[-1].finish_reason}


def _with_alternatives(served: ServedModel, token: Token) -> Json:
    def entry(number: int, logprob: float) -> Json:
        text = served.token_text(number)
        return {"token": served.token_name(number), "bytes": list(text.encode()) if text else None, "logprob": logprob}

    return entry(token.id, token.logprob) | {"top_logprobs": [entry(*each) for each in token.likeliest]}


def _require_a_stream_for_its_options(options: ChoiceOptions) -> None:
    if options.stream_options and not options.stream:
        raise Refusal("`stream_options` is for a stream. Set `stream` to true, or remove it.", "stream_options")


def _head(served: ServedModel, prefix: str, kind: str) -> Json:
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": served.name}


def _last_event(head: Json, options: ChoiceOptions, choices: list[Json], read: int, generated: int) -> Json | None:
    if options.stream and not (options.stream_options and options.stream_options.include_usage):
        return None
    usage = {"prompt_tokens": read, "completion_tokens": generated, "total_tokens": read + generated}
    return head | {"choices": choices, "usage": usage}
