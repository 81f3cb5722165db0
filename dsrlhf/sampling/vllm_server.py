"""The routes of `vllm serve`, as in vLLM 0.32 to 0.36."""

import base64
import importlib.util
import io
import json
import shlex
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from dsrlhf.data.image_tokens import has_images, spans_of
from dsrlhf.data.images import url_of
from dsrlhf.models.source import ModelSource
from dsrlhf.sampling.broadcast import Broadcaster, Meeting, vllm_group
from dsrlhf.sampling.sampler import Completion, Request, SamplerSetup, require_same_prompt, vllm_sampling
from dsrlhf.sampling.server import Client

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those that --max-lora-rank takes
# Ends the version's name during a transfer. No route tells whether one is open, and to find out by an error would put
# the replies of several workers out of step.
_OPEN = "-open"


class VLLMServer:
    def __init__(self, url: str, source: ModelSource, options: SamplerSetup) -> None:
        self._source = source
        self._settings = options.rollout
        self._rank = options.adapter_rank
        self._max_length = options.max_length
        self._device = options.device
        self._most_stop_strings = 0
        self.takes_adapter = False
        self.why_no_routing: str | None = None
        self.why_not_direct: str | None = None
        command = f"VLLM_SERVER_DEV_MODE=1 vllm serve {shlex.quote(source.path)} --logprobs-mode processed_logprobs"
        if (address := urlsplit(url)).hostname in ("127.0.0.1", "localhost"):
            # It would listen on every interface, and its routes for weights take no key.
            command += f" --host 127.0.0.1 --port {address.port or 80}"
        if source.overrides:
            command += f" --hf-overrides {shlex.quote(json.dumps(source.overrides))}"
        if source.is_resized or source.stored_format:
            command += " --load-format dummy"
        self._has_images = options.has_images
        if options.has_images:
            command += " --enable-scale-out"
        if options.has_images and source.processor_changes:
            command += f" --mm-processor-kwargs {shlex.quote(json.dumps(source.processor_changes))}"
        on_gpu = options.device.type == "cuda"
        if options.wants_routing and (on_gpu or options.rollout.routing_replay is True):
            command += " --enable-return-routed-experts"
        if options.rollout.weight_sync == "direct" or (
            options.rollout.weight_sync == "auto" and on_gpu and not self._rank
        ):
            command += f" --weight-transfer-config {shlex.quote(json.dumps({'backend': 'nccl'}))}"
        if self._rank:
            room = next((rank for rank in _LORA_RANKS if rank >= self._rank), self._rank)
            command = f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 {command} --enable-lora --max-lora-rank {room}"
        self.client = Client.of_sampler(url, options.rollout, command)

    def connect(self) -> None:
        info = self.client.ask("/server_info?config_format=json").json
        self._most_stop_strings = info["vllm_env"]["VLLM_MAX_STOP_STRINGS"]
        config = info["vllm_config"]
        model = config["model_config"]
        lora = config["lora_config"]
        length = self._max_length
        if model["logprobs_mode"] != "processed_logprobs":
            raise self.client.error("reports log-probs that leave the temperature out.")
        self.takes_adapter = bool(lora and lora["max_lora_rank"] >= self._rank)
        if model["max_model_len"] < length:
            fix = f"Start it with --max-model-len {length}, or lower data.max_length."
            raise self.client.error(f"reads only {model['max_model_len']} tokens.", fix)
        device = config["device_config"].get("device")  # deprecated, and the only one that it reports
        if device == "cpu" and config["scheduler_config"]["enable_chunked_prefill"]:
            problem = "runs on a CPU, where it crashes when it splits a seeded request's prompt."
            raise self.client.error(problem, "Start it with --no-enable-chunked-prefill.")
        self._note_offers(config, device)
        if self._rank and not self.takes_adapter and (self.why_not_direct or self._settings.weight_sync == "files"):
            raise self.client.error(
                f"takes no adapter of rank {self._rank}. Restart it, or set rollout.merge_lora=true."
            )
        if config["load_config"]["load_format"] == "dummy" and self._rank and self.takes_adapter:
            raise self.client.error("has random weights, and this run sends only an adapter.")
        if config["load_config"]["load_format"] not in ("auto", "hf", "safetensors") and not self._rank:
            # A reload would take the loader that the server started with.
            loader = {"method": "update_config", "args": [{"load_config": {"load_format": "auto"}}]}
            self.client.ask("/collective_rpc", loader)

    def _note_offers(self, config: dict[str, Any], device: str | None) -> None:
        reports = config.get("aux_output_config") or {}
        if not reports.get("enable_return_routed_experts"):
            self.why_no_routing = "was started without --enable-return-routed-experts"
        elif reports.get("object_key_prefix"):
            self.why_no_routing = "puts the experts into an object store"
        backend = (config.get("weight_transfer_config") or {}).get("backend")
        if backend != "nccl":
            self.why_not_direct = "was started without NCCL in --weight-transfer-config"
        elif (device == "cpu") != (self._device.type == "cpu"):
            self.why_not_direct = "runs on another kind of device than the trainer"
        elif not importlib.util.find_spec("vllm"):
            self.why_not_direct = "needs vLLM on the trainer's side too: pip install 'dsrlhf[vllm]'"

    def load_model(self, folder: Path) -> None:
        self._pause(folder.name)
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        self.client.ask("/collective_rpc", reload, once=True)
        self.client.ask("/resume", {})

    def _pause(self, version: str) -> None:
        """Its cache takes all the memory that the weights leave. Only while paused does it lend that to a reload."""
        was_left_open = self._version().endswith(_OPEN)  # by a run that ended in the middle of a transfer
        self.client.ask("/pause?clear_cache=true", {})
        if was_left_open:  # after a block that failed it counts as closed, but only a finish resets the layers
            self.client.ask("/start_weight_update", {}, unless="already active", once=True)
            self.client.ask("/finish_weight_update", {}, once=True)
        self._name_version(version)

    def _version(self) -> str:
        with self.client.parsing_response():
            return str(self.client.ask("/weight_info").json["weight_version"])

    def _name_version(self, version: str) -> None:
        self.client.ask("/update_weight_version", {"new_version": version})

    def join(self) -> Broadcaster:
        with self.client.parsing_response():
            meeting = Meeting.with_server(self.client.url, self.client.ask("/get_world_size").json["world_size"])
        ask = partial(self.client.ask, "/init_weight_transfer_engine", {"init_info": meeting._asdict()}, once=True)
        return Broadcaster(self._device, partial(vllm_group, meeting), ask)

    def begin_update(self, version: str) -> None:
        self._pause(version + _OPEN)
        self.client.ask("/start_weight_update", {}, once=True)

    def receive(self, names: list[str], dtypes: list[str], shapes: list[list[int]]) -> None:
        info = {"names": names, "dtype_names": dtypes, "shapes": shapes}
        self.client.ask("/update_weights", {"update_info": info}, once=True)

    def end_update(self) -> None:
        self.client.ask("/finish_weight_update", {"weight_version": self._version().removesuffix(_OPEN)}, once=True)
        self.client.ask("/resume", {})

    def leave(self) -> None:
        self.client.tell("/shutdown_weight_transfer_engine", {})

    def load_adapter(self, folder: Path) -> None:
        if self._version().startswith("dsrlhf-"):
            raise self.client.holds_other_weights()
        self.client.ask("/resume", {})  # someone may have left it paused
        body = {"lora_name": folder.name, "lora_path": str(folder)}
        self.client.ask("/v1/load_lora_adapter", body, unless="already been loaded")  # by a try that timed out

    def unload_adapter(self, name: str) -> None:
        self.client.tell("/v1/unload_lora_adapter", {"lora_name": name})

    def clear_cache(self) -> None:
        if self._has_images:
            self.client.ask("/reset_encoder_cache", {})  # the tower may have trained
        for attempt in range(self._settings.retries + 1):
            time.sleep(attempt)
            if self.client.ask("/reset_prefix_cache", {}).json["success"]:
                return
        raise self.client.error("would not clear its prefix cache.", "No other client may use it during a run.")

    def complete(self, request: Request, adapter: str | None) -> Completion:
        sampling = vllm_sampling(request, self._settings.max_new_tokens, self._source)
        sampling["stop"] = request.stop[: self._most_stop_strings]  # the generator cuts the response at the others
        if has_images(request.prompt):
            (choice,) = generate_after_images(self.client, self._source, request.prompt, sampling, adapter)["choices"]
            log_probs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        else:
            body: dict[str, Any] = {"model": adapter, "prompt": request.prompt}  # None is the base model
            body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
            (choice,) = self.client.ask("/v1/completions", sampling | body).json["choices"]
            log_probs = choice["logprobs"]["token_logprobs"]
        if (reason := choice["finish_reason"]) not in ("stop", "length"):
            raise self.client.error(f"cut a response short: {reason}.", "See its log.")
        reported = None if request.routing_from is None else choice.get("routed_experts")
        routing = np.load(io.BytesIO(base64.b64decode(reported))) if reported else None
        return Completion(choice["token_ids"], log_probs, reason, request.truncates, routing)


def generate_after_images(
    client: Client, source: ModelSource, ids: Sequence[int], sampling: dict[str, Any], model: str | None
) -> Any:
    """By the one route that takes both token ids and images."""
    keys = [span.key for span in spans_of(ids)]
    body = {
        "model": model,
        "token_ids": source.chat.require_images().unexpanded(ids),
        "content_parts": [{"type": "image_url", "url": url_of(key), "uuid": key} for key in keys],
        "sampling_params": sampling,
        "return_token_ids": True,
    }
    answer = client.ask("/inference/v1/generate", body).json
    fix = f"Start it with --mm-processor-kwargs {shlex.quote(json.dumps(source.processor_changes))}."
    require_same_prompt(answer["prompt_token_ids"], ids, source, fix)
    return answer
