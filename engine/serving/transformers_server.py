"""transformers' own server, behind what it lacks: an API key, a model's name, and stopping as OpenAI's API does.

`python -m pretrain_engine.serving.transformers_server MODEL NAME HOST PORT`
"""

import hmac
import json
import os
import re
import sys
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import uvicorn
from starlette.requests import Request
from starlette.responses import JSONResponse

from pretrain_engine.data.tokenizer import load_tokenizer, stop_ids
from pretrain_engine.hf.stop_strings import StopStrings
from pretrain_engine.serving.servers import API_KEY

_CHATS = ("/v1/chat/completions", "/v1/responses")
_PASSED_ON = (*_CHATS, "/v1/completions")  # and none of its routes that load or unload models
_USUAL_TOKENS = 1024
_MODEL_FIELD = re.compile(rb'"model": ?"(?:[^"\\]|\\.)*"')  # within a string, these quotes would be escaped


class _Gate:
    def __init__(self, app: Any, name: str, key: str, tokenizer: Any, context: int | None, end_ids: list[int]) -> None:
        self._app = app
        self._name = name
        self._key = key
        self._tokenizer = tokenizer
        self._context = context
        self._end_ids = end_ids  # of a chat's turn

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/health":
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            path = "/v1" + scope["path"].removeprefix("/v1")  # a client's base URL often lacks it
            answer = await self._answer(path, Request(scope, receive))
            if isinstance(answer, JSONResponse):
                await answer(scope, receive, send)
                return
            unread = [{"type": "http.request", "body": answer}]

            async def replayed() -> Any:
                return unread.pop() if unread else await receive()

            headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(answer))]
            scope = scope | {"path": path, "raw_path": path.encode(), "headers": headers}
            stops = _stops_to_cut(json.loads(answer))
            await self._app(scope, replayed, lambda message: send(_cut_at(stops, self._renamed(message))))

    def _renamed(self, message: dict[str, Any]) -> dict[str, Any]:
        """The server's answers name the model by its folder. Each part of a stream is whole events."""
        if "headers" in message:
            return message | {"headers": [pair for pair in message["headers"] if pair[0] != b"content-length"]}
        field = b'"model":' + json.dumps(self._name).encode()
        return message | {"body": _MODEL_FIELD.sub(lambda _: field, message.get("body", b""))}

    async def _answer(self, path: str, request: Request) -> JSONResponse | bytes:
        """Or the body to pass on."""
        given = request.headers.get("authorization", "").encode("latin-1")
        if self._key and not hmac.compare_digest(given, f"Bearer {self._key}".encode()):
            return _error(401, "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")
        if path == "/v1/models":
            model = {"id": self._name, "object": "model", "created": 0, "owned_by": "pretrain-engine"}
            return JSONResponse({"object": "list", "data": [model]})
        if path not in _PASSED_ON:
            return _error(404, f"There is no {path}. Use {', '.join(_PASSED_ON)} or /v1/models.")
        if path in _CHATS and not self._tokenizer.chat_template:
            return _error(400, f"{self._name} is a base model: it has no chat template. Use /v1/completions.")
        try:
            body = await request.json()
            body.pop("model", None)  # there is one
        except (ValueError, AttributeError, TypeError):
            return _error(400, "The request's body is not a JSON object. Send one.")
        settings: dict[str, Any] = {"eos_token_id": self._end_ids} if path in _CHATS and self._end_ids else {}
        if body.get("temperature"):  # which it would ignore for a model that decodes greedily by default
            settings["do_sample"] = True
        if settings:
            body.setdefault("generation_config", json.dumps(settings))
        with suppress(Exception):  # what is wrong with a request is for the server to say
            self._fit(body)
        return json.dumps(body).encode()

    def _fit(self, body: dict[str, Any]) -> None:
        """The server would generate past the context, which ends a model that has learned positions."""
        if "messages" in body:
            text = self._tokenizer.apply_chat_template(
                body["messages"], body.get("tools"), tokenize=False, add_generation_prompt=True
            )
        else:
            text = body["prompt"]
        room = self._context - len(self._tokenizer.encode(text, verbose=False)) if self._context else 0
        if room > 0:
            asked = body.pop("max_completion_tokens", None) or body.get("max_tokens")
            body["max_tokens"] = min(asked or _USUAL_TOKENS, room)


def _stops_to_cut(body: dict[str, Any]) -> list[str]:
    """A stream has sent a stop string's start before anyone can know that it is one."""
    stop = None if body.get("stream") else body.get("stop")
    return [each for each in (stop if isinstance(stop, list) else [stop]) if each and isinstance(each, str)]


def _cut_at(stops: list[str], message: dict[str, Any]) -> dict[str, Any]:
    """The server leaves the stop string in its answer."""
    if not stops:
        return message
    with suppress(ValueError, KeyError, TypeError):  # the headers, or an error
        answer = json.loads(message["body"])
        for choice in answer["choices"]:
            holder, key = (choice["message"], "content") if "message" in choice else (choice, "text")
            kept, *rest = re.split("|".join(map(re.escape, stops)), holder[key])
            if rest:
                holder[key] = kept
                choice["finish_reason"] = "stop"
        return message | {"body": json.dumps(answer).encode()}
    return message


def _end_ids(model: str, tokenizer: Any) -> list[int]:
    from transformers import GenerationConfig

    known = tokenizer.eos_token_id
    with suppress(OSError):  # it has no such file
        known = GenerationConfig.from_pretrained(model).eos_token_id or known
    known = known if isinstance(known, list) else [known]
    return [each for each in dict.fromkeys([*known, *stop_ids(tokenizer)]) if each is not None]


def _error(status: int, message: str) -> JSONResponse:
    return JSONResponse({"error": {"message": message, "type": "invalid_request_error"}}, status)


def main(model: str, name: str, host: str, port: str) -> None:
    import torch
    from transformers import AutoConfig
    from transformers.cli.serve import Serve

    tokenizer = load_tokenizer(model).backend
    end_ids = _end_ids(model, tokenizer)
    config = uvicorn.Config
    context = getattr(AutoConfig.from_pretrained(model), "max_position_embeddings", None)

    def gated(app: Any, **options: Any) -> Any:
        return config(_Gate(app, name, os.environ.get(API_KEY, ""), tokenizer, context, end_ids), **options)

    with patch.object(uvicorn, "Config", gated):  # `Serve` builds its app and runs it in one call
        Serve(model, host=host, port=int(port), dtype="auto" if torch.cuda.is_available() else "float32")


if __name__ in ("__main__", "__mp_main__"):  # the second is the process in which the server runs the model
    patch("transformers.generation.utils.StopStringCriteria", StopStrings).start()
if __name__ == "__main__":
    main(*sys.argv[1:])
