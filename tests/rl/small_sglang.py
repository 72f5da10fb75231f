"""The three routes of SGLang that the engine uses, on loopback. It really loads the weights and samples from them."""

import argparse
import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
import yaml
from transformers import AutoModelForCausalLM

# Loading patches transformers' classes for a moment. Two at once can leave weights untied for every later test.
_LOADING = threading.Lock()


class Server(ThreadingHTTPServer):
    """`mishaps` are what the next calls of /generate meet in turn: a status, "slow", "abort" or "restart"."""

    def __init__(self, port=0, key=None):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url, self.key, self.lock = f"http://127.0.0.1:{self.server_port}", key, threading.Lock()
        self.model, self.version, self.loads, self.requests, self.mishaps = None, "default", 0, 0, []
        self.admin_key = os.environ.get("SGLANG_ADMIN_API_KEY")
        self.random = torch.Generator().manual_seed(0)

    def handle_error(self, *_):
        """A client that has given up."""

    def update_weights_from_disk(self, body):
        with _LOADING:
            self.model = AutoModelForCausalLM.from_pretrained(body["model_path"])
        self.version, self.loads = body["weight_version"], self.loads + 1
        return {"success": True, "message": "", "num_paused_requests": 0}

    @torch.no_grad()
    def generate(self, body):
        options, ids, drawn, reason = body["sampling_params"], list(body["input_ids"]), [], "length"
        while len(drawn) < options["max_new_tokens"] and reason == "length":
            logs = (self.model(torch.tensor([ids])).logits[0, -1] / options["temperature"]).log_softmax(0)
            ids.append(int(torch.multinomial(logs.exp(), 1, generator=self.random)))
            drawn.append([float(logs[ids[-1]]), ids[-1], None])
            reason = "stop" if ids[-1] in options["stop_token_ids"] else reason
        self.requests += 1
        facts = {"finish_reason": {"type": reason}, "weight_version": self.version}
        return {"text": "", "meta_info": facts | ({"output_token_logprobs": drawn} if body["return_logprob"] else {})}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, status, content=None):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def do_GET(self):
        self._send(200 if self.path == "/health" else 404)

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key = server.key if self.path == "/generate" else server.admin_key
        if self.path != "/generate" and not key:
            return self._send(403, {"error": "Forbidden"})
        if key and self.headers["Authorization"] != f"Bearer {key}":
            return self._send(401, {"error": "Unauthorized"})
        mishap = server.mishaps.pop(0) if server.mishaps and self.path == "/generate" else None
        if isinstance(mishap, int):
            return self._send(mishap, {"error": {"message": "as planned"}})
        if self.path == "/generate":
            context, prompt = server.model.config.max_position_embeddings, len(body["input_ids"])
            if prompt + body["sampling_params"]["max_new_tokens"] >= context or prompt >= context - 6:
                return self._send(400, {"error": {"message": "exceeds the model's maximum context length"}})
        time.sleep(3 * (mishap == "slow"))
        with server.lock:
            server.version = "default" if mishap == "restart" else server.version
            answer = getattr(server, self.path[1:])(body)
        if mishap == "abort":
            answer["meta_info"]["finish_reason"] = {"type": "abort"}
        return self._send(200, answer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("tp-size", "model-path", "host", "port", "config"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--served-model-name")
    args = parser.parse_args()
    assert ":" not in (args.served_model_name or args.model_path), "the colon is reserved for LoRA adapters"
    server = Server(int(args.port), yaml.safe_load(Path(args.config).read_text())["api-key"])
    server.update_weights_from_disk({"model_path": args.model_path, "weight_version": "default"})
    server.serve_forever()
