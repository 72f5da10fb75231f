"""ASGI middleware that keeps every route but `/health` behind the API key. vLLM loads it too."""

import hmac
import os

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from pretrain_engine.serving.servers import API_KEY

_MESSAGE = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."


class RequireKey:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._key = os.environ.get(API_KEY, "")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._admits(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            error = {"message": _MESSAGE, "type": "invalid_request_error", "param": None, "code": "invalid_api_key"}
            await JSONResponse({"error": error}, 401)(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        if not self._key or scope["type"] == "lifespan" or scope["path"] == "/health":
            return True
        given = Headers(scope=scope).get("authorization", "").encode("latin-1")
        return hmac.compare_digest(given, f"Bearer {self._key}".encode())
