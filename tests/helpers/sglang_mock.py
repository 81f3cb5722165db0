"""Answers as an SGLang 1.0 server does, with plain transformers. Routes, fields and replies follow its source."""

import json
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests.helpers import plain
from tests.helpers.loopback import QuietHandler, on_loopback

FIELDS = {
    "/model_info": set(),
    "/generate": {"input_ids", "sampling_params", "return_logprob", "lora_path"},
    "/update_weights_from_disk": {"model_path", "load_format", "flush_cache"},
    "/load_lora_adapter": {"lora_name", "lora_path"},
    "/unload_lora_adapter": {"lora_name"},
    "/flush_cache": set(),
}
# What a checkpoint's generation_config.json might make the server's defaults.
PREFERENCES = {"top_p": 0.5, "top_k": 3, "min_p": 0.1, "repetition_penalty": 1.5}
NEUTRAL = {"min_p": 0, "repetition_penalty": 1}
ADMIN_KEY = "an-admin-key"
ADMIN_ONLY = ("/update_weights_from_disk", "/load_lora_adapter", "/unload_lora_adapter")
LOCK = threading.Lock()  # for all servers: two threads in from_pretrained corrupt transformers' global state


class SGLang:
    def __init__(self, path, load_format):
        self.path, self.model, self.adapters = path, plain.load(path), {}
        self.tokenizer = AutoTokenizer.from_pretrained(path)
        self.requests = []  # route and body
        self.troubles = []  # for the next requests to /generate: a status, a pause in seconds, or "drop"
        self.api_key, self.admin_key = None, ADMIN_KEY
        self.reload_seconds = 0
        self.model_path = path  # of the weights that it has
        self.load_format = load_format  # as it was started
        self._cached = {}

    def refusal(self, route, authorization):
        """Each route takes one key, and the other will not do."""
        if route in ADMIN_ONLY and not self.admin_key:
            return 403, {"error": "Forbidden"}
        key = (self.admin_key or self.api_key) if route in (*ADMIN_ONLY, "/flush_cache") else self.api_key
        return (401, {"error": "Unauthorized"}) if key and authorization != f"Bearer {key}" else None

    def answer(self, route, body):
        self.requests.append((route, body))
        if route not in FIELDS:
            return 404, {"detail": "Not Found"}
        if body.keys() - FIELDS[route]:
            return 400, {"error": {"message": f"unknown fields in {body}"}}
        with LOCK:
            return getattr(self, route[1:])(**body)

    def model_info(self):
        return 200, {"model_path": self.model_path, "is_generation": True}

    def update_weights_from_disk(self, model_path, load_format=None, flush_cache=True):
        if (load_format or self.load_format) == "dummy":
            return 400, {"success": False, "message": "Failed to get model loader: DummyModelLoader."}
        time.sleep(self.reload_seconds)
        self.model_path = model_path
        self.model = plain.load(model_path if self.load_format == "dummy" else self.path)  # it has that shape
        for file in Path(model_path).glob("*.safetensors"):
            assert not self.model.load_state_dict(load_file(file), strict=False).unexpected_keys
        return 200, {"success": True, "message": "Succeeded to update model weights.", "num_paused_requests": 0}

    def load_lora_adapter(self, lora_name, lora_path):
        if lora_name in self.adapters:
            return 400, {"success": False, "error_message": f"{lora_name} is already loaded"}
        self.adapters[lora_name] = PeftModel.from_pretrained(plain.load(self.path), lora_path)
        return 200, {"success": True, "error_message": ""}

    def unload_lora_adapter(self, lora_name):
        return (200, {"success": True}) if self.adapters.pop(lora_name, None) else (400, {"success": False})

    def flush_cache(self):
        self._cached.clear()
        return 200, "Cache flushed.\n"

    @torch.no_grad()
    def generate(self, input_ids, sampling_params, return_logprob, lora_path=None):
        options = PREFERENCES | sampling_params
        if not NEUTRAL.items() <= options.items() or not PREFERENCES.keys() <= sampling_params.keys():
            return 400, {"error": {"message": "the request leaves a field to the server's preferences"}}
        if options["top_k"] == 0:
            return 400, {"error": {"message": "top_k must be -1 (disable) or at least 1"}}
        # In place of a prefix cache: until a flush, a prompt meets the weights that it first met.
        model = self._cached.setdefault((lora_path, *input_ids), self.adapters[lora_path] if lora_path else self.model)
        stops, temperature = options["stop_token_ids"], options["temperature"]

        def is_over(reply):
            return any(text in self.tokenizer.decode(reply) for text in options["stop"])

        seed, limit = options["sampling_seed"], options["max_new_tokens"]
        reply = plain.sample(
            model, input_ids, seed, temperature, limit, stops, options["top_k"], options["top_p"], is_over
        )
        # Its log-probs are from before top-k and top-p.
        logits = model(input_ids=torch.tensor([input_ids + reply])).logits[0, len(input_ids) - 1 : -1]
        log_probs = (logits / temperature).log_softmax(-1)[range(len(reply)), reply].tolist()
        ending = {"type": "stop", "matched": reply[-1]} if reply[-1] in stops or is_over(reply) else {"type": "length"}
        triples = [[log_prob, token, None] for log_prob, token in zip(log_probs, reply, strict=True)]
        return 200, {"output_ids": reply, "meta_info": {"finish_reason": ending, "output_token_logprobs": triples}}


@contextmanager
def serving(path, load_format="auto"):
    mock = SGLang(path, load_format)

    class Handler(QuietHandler):
        def do_POST(self):
            route = urlsplit(self.path).path
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            trouble = mock.troubles.pop(0) if route == "/generate" and mock.troubles else None
            if isinstance(trouble, float):
                return time.sleep(trouble)
            if trouble == "drop":
                return None
            refusal = (trouble, "\x1b[31mbusy") if trouble else mock.refusal(route, self.headers["Authorization"])
            status, reply = refusal or mock.answer(route, body)
            self.send_response(status)
            self.send_header("Content-Type", "text/plain" if isinstance(reply, str) else "application/json")
            self.end_headers()
            return self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

        do_GET = do_POST

    with on_loopback(Handler) as address:
        mock.url = address
        yield mock
