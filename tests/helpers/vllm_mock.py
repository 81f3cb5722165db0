"""Answers as `vllm serve` 0.32 to 0.36 does, with plain transformers, and refuses what its source refuses."""

import base64
import io
import json
from contextlib import contextmanager
from urllib.parse import urlsplit

import numpy as np
import torch
from transformers import AutoTokenizer

from tests.helpers import mixtures, plain
from tests.helpers.loopback import QuietHandler, on_loopback
from tests.helpers.sglang_mock import LOCK

MOST_STOP_STRINGS = 4


class VLLM:
    """Takes all weights, and no adapter."""

    def __init__(self, path, load_format):
        self.tokenizer = AutoTokenizer.from_pretrained(path)
        self.model = None if load_format == "dummy" else plain.load(path)
        self.started_with = self.load_format = load_format
        self.weight_version = "default"
        self.device, self.chunks_prompts = "cuda", True
        self.reports_experts = False  # --enable-return-routed-experts, which vLLM's CPU build refuses
        self.perturbs = lambda seed: None  # the seed of other experts than the model's own, from a request's
        self.spoils = lambda routing: routing

    def answer(self, route, body):
        if route == "/server_info":
            model = {"logprobs_mode": "processed_logprobs", "max_model_len": 4096}
            lora, loader = {"max_lora_rank": 16}, {"load_format": self.started_with}
            config = {"model_config": model, "lora_config": lora, "load_config": loader}
            config["device_config"] = {"device": self.device}
            config["scheduler_config"] = {"enable_chunked_prefill": self.chunks_prompts}
            config["aux_output_config"] = {"enable_return_routed_experts": self.reports_experts, "max_bytes": None}
            config["weight_transfer_config"] = None
            return 200, {"vllm_config": config, "vllm_env": {"VLLM_MAX_STOP_STRINGS": MOST_STOP_STRINGS}}
        if route == "/collective_rpc":
            return getattr(self, body["method"])(*body.get("args", ()), **body.get("kwargs", {}))
        if route in ("/update_weight_version", "/weight_info"):
            self.weight_version = body.get("new_version", self.weight_version)
            return 200, {"weight_version": self.weight_version}
        if route == "/v1/completions":
            return self.complete(**body)
        return (200, {"success": True}) if route in ("/pause", "/resume", "/reset_prefix_cache") else (404, {})

    def update_config(self, overrides):
        self.load_format = overrides["load_config"]["load_format"]
        return 200, {"results": [None]}

    def reload_weights(self, weights_path):
        if self.load_format == "dummy":
            return 400, {"error": "Model reloading with `dummy` format"}
        self.model = plain.load(weights_path)
        return 200, {"results": [None]}

    @torch.no_grad()
    def complete(self, prompt, seed, temperature, max_tokens, stop_token_ids, stop, top_k, top_p, **more):
        assert (top_k, top_p) == (0, 1), "its log-probs would be among the tokens that are kept"
        if len(stop) > MOST_STOP_STRINGS or temperature > 2:
            return 400, {"error": "too many stop strings, or too high a temperature"}
        if not 0 <= (start := more.get("routed_experts_prompt_start", 0)) <= len(prompt):
            return 400, {"error": f"routed_experts_prompt_start must be between 0 and {len(prompt)}"}

        def is_over(reply):
            return any(text in self.tokenizer.decode(reply) for text in stop)

        reply = plain.sample(self.model, prompt, seed, temperature, max_tokens, stop_token_ids, 0, 1.0, is_over)
        logits, routing = mixtures.logits_and_routing(self.model, prompt + reply, self.perturbs(seed))
        log_probs = (logits[len(prompt) - 1 : -1] / temperature).log_softmax(-1)[range(len(reply)), reply].tolist()
        reason = "stop" if reply[-1] in stop_token_ids or is_over(reply) else "length"
        choice = {"token_ids": reply, "finish_reason": reason, "logprobs": {"token_logprobs": log_probs}}
        choice["routed_experts"] = None
        if self.reports_experts:
            np.save(file := io.BytesIO(), self.spoils(routing[start:].astype(np.uint8)))
            choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        return 200, {"choices": [choice]}


@contextmanager
def serving(path, load_format="auto"):
    mock = VLLM(path, load_format)

    class Handler(QuietHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            with LOCK:
                status, reply = mock.answer(urlsplit(self.path).path, body)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST

    with on_loopback(Handler) as address:
        mock.url = address
        yield mock
