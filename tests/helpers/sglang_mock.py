"""Answers as an SGLang 1.0 server does, with plain transformers. Routes, fields and replies follow its source."""

import base64
import json
import threading
import time
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.distributed_c10d as c10d
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoTokenizer

from dsrlhf.engine.launch import start
from tests.helpers import mixtures, plain
from tests.helpers.loopback import QuietHandler, on_loopback

DIRECT = {
    "/init_weights_update_group": {
        "master_address",
        "master_port",
        "rank_offset",
        "world_size",
        "group_name",
        "backend",
    },
    "/destroy_weights_update_group": {"group_name"},
    "/update_weight_version": {"new_version"},
    "/pause_generation": set(),
    "/begin_weight_update": set(),
    "/update_weights_from_distributed": {"names", "dtypes", "shapes", "group_name", "flush_cache"},
    "/end_weight_update": set(),
    "/continue_generation": set(),
}
ROUTING = {"return_routed_experts", "routed_experts_start_len"}
FIELDS = DIRECT | {
    "/model_info": set(),
    "/server_info": set(),
    "/generate": {"input_ids", "sampling_params", "return_logprob", "lora_path", *ROUTING},
    "/update_weights_from_disk": {"model_path", "load_format", "flush_cache"},
    "/load_lora_adapter": {"lora_name", "lora_path"},
    "/unload_lora_adapter": {"lora_name"},
    "/flush_cache": set(),
}
# What a checkpoint's generation_config.json might make the server's defaults.
PREFERENCES = {"top_p": 0.5, "top_k": 3, "min_p": 0.1, "repetition_penalty": 1.5}
NEUTRAL = {"min_p": 0, "repetition_penalty": 1}
ADMIN_KEY = "an-admin-key"
ADMIN_ONLY = ("/update_weights_from_disk", "/load_lora_adapter", "/unload_lora_adapter", *DIRECT)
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
        self.info = {"tp_size": 1, "dp_size": 1, "pp_size": 1, "enable_return_routed_experts": False}
        self.perturbs = lambda seed: None  # the seed of other experts than the model's own, from a request's
        self.weight_version, self.is_paused, self.groups = "default", False, {}
        self.received = None  # during an update
        self.blocks_to_live = None  # of updates. Then it takes no part in one, and hangs up on every request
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
        return 200, {"model_path": self.model_path, "is_generation": True, "weight_version": self.weight_version}

    def server_info(self):
        return 200, self.info

    def init_weights_update_group(self, master_address, master_port, rank_offset, world_size, group_name, backend):
        assert (master_address, world_size) == ("127.0.0.1", 2) and group_name not in self.groups
        timeout = timedelta(seconds=60)
        store, *_ = next(dist.rendezvous(f"tcp://{master_address}:{master_port}", rank_offset, 2, timeout=timeout))
        named = dist.PrefixStore(group_name, store)
        dist.is_initialized() or start()
        self.groups[group_name] = group = c10d._new_process_group_helper(
            2, rank_offset, [], dist.Backend(backend), named, group_name=group_name, timeout=timeout
        )[0]
        c10d._world.pg_map.pop(group)  # as the trainer may be this process
        return 200, {"success": True}

    def destroy_weights_update_group(self, group_name):
        return (200, {"success": True}) if self.groups.pop(group_name, None) else (400, {"success": False})

    def update_weight_version(self, new_version):
        self.weight_version = new_version
        return 200, {"success": True}

    def pause_generation(self):
        self.is_paused = True
        return 200, {"status": "ok"}

    def continue_generation(self):
        self.is_paused = False
        return 200, {"status": "ok"}

    def begin_weight_update(self):
        if self.received is not None:
            return 400, {"success": False, "message": "a weight-update session is already open"}
        self.received = {}
        return 200, {"success": True}

    def update_weights_from_distributed(self, names, dtypes, shapes, group_name, flush_cache=True):
        if self.received is None:
            return 400, {"success": False, "message": "must run between begin_weight_update() and end_weight_update()"}
        device = "cuda" if torch.cuda.is_available() else "cpu"
        for name, dtype, shape in zip(names, dtypes, shapes, strict=True):
            weight = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
            try:
                self.groups[group_name].broadcast([weight]).wait()
            except dist.DistBackendError as error:
                return 400, {"success": False, "message": f"Failed to update parameter online: {error}"}
            self.received[name] = weight.cpu().float()
        return 200, {"success": True}

    def end_weight_update(self):
        if self.received is None:
            return 400, {"success": False, "message": "no weight-update session is open"}
        received, self.received = self.received, None
        stored = load_file(Path(self.path, "model.safetensors"))
        assert received.keys() <= stored.keys()
        kind, config = type(self.model), self.model.config
        self.model = kind.from_pretrained(None, config=config, state_dict=stored | received, dtype=torch.float32).eval()
        return 200, {"success": True}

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
    def generate(self, input_ids, sampling_params, return_logprob, lora_path=None, **routed):
        assert not self.is_paused and self.received is None, "the request would wait for ever"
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
        logits, routing = mixtures.logits_and_routing(model, input_ids + reply, self.perturbs(seed))
        log_probs = (logits[len(input_ids) - 1 : -1] / temperature).log_softmax(-1)[range(len(reply)), reply].tolist()
        ending = {"type": "stop", "matched": reply[-1]} if reply[-1] in stops or is_over(reply) else {"type": "length"}
        triples = [[log_prob, token, None] for log_prob, token in zip(log_probs, reply, strict=True)]
        found = {"finish_reason": ending, "output_token_logprobs": triples}
        if routed.get("return_routed_experts") and self.info["enable_return_routed_experts"]:
            wanted = routing[routed.get("routed_experts_start_len", 0) :]
            found["routed_experts"] = base64.b64encode(wanted.astype(np.int32).tobytes()).decode()
        return 200, {"output_ids": reply, "meta_info": found}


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
            if route == "/update_weights_from_distributed" and mock.blocks_to_live:
                mock.blocks_to_live -= 1
            if trouble == "drop" or mock.blocks_to_live == 0:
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
