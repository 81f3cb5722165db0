"""The routes of an SGLang server, as in SGLang 1.0."""

import base64
import json
import math
import os
import re
import shlex
from functools import partial
from pathlib import Path
from uuid import uuid4

import numpy as np

from dsrlhf.config.rollout import API_KEY, SGLANG_ADMIN_KEY, RolloutSettings
from dsrlhf.data.image_tokens import has_images
from dsrlhf.errors import InputError
from dsrlhf.models.source import ModelSource
from dsrlhf.sampling.broadcast import Broadcaster, Meeting, torch_group
from dsrlhf.sampling.sampler import Completion, Request, SamplerSetup
from dsrlhf.sampling.server import Client


def match_servers_nccl(rollout: RolloutSettings) -> None:
    """Before NCCL starts. SGLang turns this allocator off, and both ends of a broadcast must agree on it."""
    if rollout.name == "sglang" and rollout.weight_sync != "files":
        os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")


class SGLangServer:
    def __init__(self, url: str, source: ModelSource, options: SamplerSetup) -> None:
        self._source = source
        self._settings = options.rollout
        self._device = options.device
        self._workers = 0
        self._group_name = f"dsrlhf-{uuid4().hex[:12]}"
        self._may_be_mid_transfer = True
        self.takes_adapter = True
        self.why_no_routing: str | None = None
        self.why_not_direct: str | None = None
        command = f"{SGLANG_ADMIN_KEY}=KEY python -m sglang.launch_server --model-path {shlex.quote(source.path)}"
        if source.overrides:
            command += f" --json-model-override-args {shlex.quote(json.dumps(source.overrides))}"
        if source.is_resized or source.stored_format:
            command += " --load-format dummy"
        if options.wants_routing:
            command += " --enable-return-routed-experts"
        if options.adapter_rank:
            command += f" --enable-lora --max-lora-rank {options.adapter_rank} --lora-target-modules all"
        self.client = Client.of_sampler(url, options.rollout, command)
        # The routes that change weights take the admin key alone, and a server without one refuses them all.
        has_one_key = API_KEY in os.environ and SGLANG_ADMIN_KEY not in os.environ
        self._admin = Client.of_sampler(url, options.rollout, command, API_KEY if has_one_key else SGLANG_ADMIN_KEY)

    def connect(self) -> None:
        if not self.client.ask("/model_info").json["is_generation"]:
            raise self.client.error("serves a model that does not generate.")
        # No such adapter exists, so this changes nothing. The answer has `success` only if the key was taken.
        self._admin.ask("/unload_lora_adapter", {"lora_name": "dsrlhf-key-check"}, unless='"success"')
        info = self.client.ask("/server_info").json
        self._workers = info["tp_size"]
        if not info["enable_return_routed_experts"]:
            self.why_no_routing = "was started without --enable-return-routed-experts"
        if info["dp_size"] > 1 or info["pp_size"] > 1:
            self.why_not_direct = "has data or pipeline parallelism"
        elif self._device.type == "cpu" and self._settings.weight_sync == "auto":
            self.why_not_direct = "would get them from a CPU"

    def load_model(self, folder: Path) -> None:
        was_left_paused = self._end_abandoned_update()
        # It would take the loader that it started with. Its own flush does not wait for the server to be idle.
        body = {"model_path": str(folder), "load_format": "auto", "flush_cache": False}
        self._admin.ask("/update_weights_from_disk", body, once=True)
        if was_left_paused:
            self._admin.ask("/continue_generation", {})

    def _end_abandoned_update(self) -> bool:
        """A transfer that failed, in this run or an earlier one, is still open. Returns whether that may be so."""
        may_be_open, self._may_be_mid_transfer = self._may_be_mid_transfer, False
        if may_be_open:
            self._admin.ask("/end_weight_update", {}, unless='"success"', once=True)
        return may_be_open

    def join(self) -> Broadcaster:
        meeting = Meeting.with_server(self.client.url, self._workers)
        on_gpu = self._device.type == "cuda"
        body = meeting._asdict() | {"group_name": self._group_name, "backend": "nccl" if on_gpu else "gloo"}
        join = partial(torch_group, meeting, self._group_name, on_gpu, self._settings.timeout_seconds)
        return Broadcaster(self._device, join, partial(self._admin.ask, "/init_weights_update_group", body, once=True))

    def begin_update(self, version: str) -> None:
        self._admin.ask("/update_weight_version", {"new_version": version})
        self._admin.ask("/pause_generation", {})
        self._end_abandoned_update()
        self._may_be_mid_transfer = True
        self._admin.ask("/begin_weight_update", {}, once=True)

    def receive(self, names: list[str], dtypes: list[str], shapes: list[list[int]]) -> None:
        body = {"names": names, "dtypes": dtypes, "shapes": shapes, "group_name": self._group_name}
        self._admin.ask("/update_weights_from_distributed", body | {"flush_cache": False}, once=True)

    def end_update(self) -> None:
        self._admin.ask("/end_weight_update", {}, once=True)
        self._admin.ask("/continue_generation", {})
        self._may_be_mid_transfer = False

    def leave(self) -> None:
        self._admin.tell("/destroy_weights_update_group", {"group_name": self._group_name})

    def load_adapter(self, folder: Path) -> None:
        with self.client.parsing_response():
            info = self.client.ask("/model_info").json
            names = Path(info["model_path"]).name, str(info.get("weight_version"))
        if any(re.fullmatch(r"dsrlhf-[0-9a-f]{12}", name) for name in names):
            raise self.client.holds_other_weights()
        body = {"lora_name": folder.name, "lora_path": str(folder)}
        self._admin.ask("/load_lora_adapter", body, unless="already")  # by a try that timed out

    def unload_adapter(self, name: str) -> None:
        self._admin.tell("/unload_lora_adapter", {"lora_name": name})

    def clear_cache(self) -> None:
        self._admin.ask(f"/flush_cache?timeout={self._settings.timeout_seconds / 2:g}", {})  # it waits to be idle

    def complete(self, request: Request, adapter: str | None) -> Completion:
        if has_images(request.prompt):
            raise InputError("A prompt has an image, and rollout.name=sglang takes none. Use vllm-server.")
        sampling = {
            "max_new_tokens": request.limit(self._settings.max_new_tokens),
            "temperature": request.temperature,
            "stop_token_ids": self._source.chat.stop_ids,
            "sampling_seed": request.integer_seed,
            "top_p": request.top_p,
            "top_k": request.top_k or -1,
            "stop": list(request.stop),
            # Each of these would otherwise come from the server's own preferences.
            **{"min_p": 0.0, "min_new_tokens": 0, "n": 1, "ignore_eos": False},
            **{"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
        }
        body = {"input_ids": request.prompt, "sampling_params": sampling, "return_logprob": True}
        if request.routing_from is not None:
            body |= {"return_routed_experts": True, "routed_experts_start_len": request.routing_from}
        found = self.client.ask("/generate", body | ({"lora_path": adapter} if adapter else {})).json["meta_info"]
        if (reason := found["finish_reason"]["type"]) not in ("stop", "length"):
            raise self.client.error(f"cut a response short: {found['finish_reason']}.", "See its log.")
        log_probs, ids, _ = zip(*found["output_token_logprobs"], strict=True)
        # JSON has no NaN. SGLang takes its log-probs before top-k and top-p.
        numbers = [math.nan if value is None else value for value in log_probs]
        reported = found.get("routed_experts")
        routing = np.frombuffer(base64.b64decode(reported), np.int32) if reported else None
        return Completion(list(ids), numbers, reason, routing=routing)
