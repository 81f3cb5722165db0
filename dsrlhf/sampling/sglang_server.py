"""The routes of an SGLang server, as in SGLang 1.0."""

import json
import math
import os
import re
import shlex
from pathlib import Path

from dsrlhf.config.rollout import API_KEY, SGLANG_ADMIN_KEY
from dsrlhf.data.image_tokens import has_images
from dsrlhf.errors import InputError
from dsrlhf.models.source import ModelSource
from dsrlhf.sampling.sampler import Completion, Request, SamplerSetup
from dsrlhf.sampling.server import Client


class SGLangServer:
    def __init__(self, url: str, source: ModelSource, options: SamplerSetup) -> None:
        self._source = source
        self._settings = options.rollout
        command = f"{SGLANG_ADMIN_KEY}=KEY python -m sglang.launch_server --model-path {shlex.quote(source.path)}"
        if source.overrides:
            command += f" --json-model-override-args {shlex.quote(json.dumps(source.overrides))}"
        if source.is_resized or source.stored_format:
            command += " --load-format dummy"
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

    def load_model(self, folder: Path) -> None:
        # It would take the loader that it started with. Its own flush does not wait for the server to be idle.
        body = {"model_path": str(folder), "load_format": "auto", "flush_cache": False}
        self._admin.ask("/update_weights_from_disk", body, once=True)

    def load_adapter(self, folder: Path) -> None:
        with self.client.parsing_response():
            base = Path(self.client.ask("/model_info").json["model_path"])
        if re.fullmatch(r"dsrlhf-[0-9a-f]{12}", base.name):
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
        found = self.client.ask("/generate", body | ({"lora_path": adapter} if adapter else {})).json["meta_info"]
        if (reason := found["finish_reason"]["type"]) not in ("stop", "length"):
            raise self.client.error(f"cut a response short: {found['finish_reason']}.", "See its log.")
        log_probs, ids, _ = zip(*found["output_token_logprobs"], strict=True)
        # JSON has no NaN. SGLang takes its log-probs before top-k and top-p.
        return Completion(list(ids), [math.nan if value is None else value for value in log_probs], reason)
