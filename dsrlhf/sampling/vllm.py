"""vLLM inside each training process. It shares the device with the trainer, and sleeps while that trains."""

import copy
import inspect
import math
import os
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

import torch
from pydantic import TypeAdapter, ValidationError

from dsrlhf.config.rollout import ENGINE_KWARGS
from dsrlhf.data.image_tokens import has_images, spans_of
from dsrlhf.data.images import open_image
from dsrlhf.engine.launch import is_one_node
from dsrlhf.engine.memory import free_memory
from dsrlhf.engine.setup import EngineSetup
from dsrlhf.engine.world import World
from dsrlhf.errors import DsrlhfError, InputError, did_you_mean, first_line
from dsrlhf.models.multimodal import is_multimodal
from dsrlhf.models.policy import Policy
from dsrlhf.sampling.sampler import (
    WITHOUT_REPLAY,
    Completion,
    FinishReason,
    NamedTensors,
    Request,
    Sampler,
    SamplerSetup,
    require_same_prompt,
    vllm_sampling,
)

_CPU_CACHE_BYTES = 2**30
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_ABOUT_THE_NETWORK = re.compile(r"gloo|connect|socket|timed out", re.IGNORECASE)
_ABOUT_ROUTING = re.compile(r"AuxOutput|routed.experts", re.IGNORECASE)


class VLLMSampler(Sampler):
    def __init__(self, policy: Policy, setup: EngineSetup, options: SamplerSetup) -> None:
        self._source = policy.source
        self._world = setup.world
        self._settings = options.rollout
        self.is_collective = options.rollout.tensor_model_parallel_size > 1
        level = options.rollout.sleep_level
        self._sleep_level = level if level is not None else 1 if options.adapter_rank else 2
        self._has_images = options.has_images
        self._adapter: Any = None
        self._asleep = False
        _prepare_environment(setup.world.device)
        free_memory()
        try:
            import vllm

            if setup.world.device.type == "cpu":
                keep_weights_unpacked()
            with _undoing_side_effects(setup.world.device), TemporaryDirectory(prefix="dsrlhf-") as folder:
                policy.source.chat.tokenizer.save_pretrained(folder)  # it may have more tokens than the model's own
                arguments = _engine_arguments(policy, setup, options) | _users_arguments(options.rollout.engine_kwargs)
                self._llm = self._start(partial(vllm.LLM, **arguments, tokenizer=folder), policy)
        except (ImportError, ValueError, TypeError, RuntimeError, AssertionError) as error:
            cause = _cause(error)
            fix = _fix_for(cause, bool(options.adapter_rank))
            if options.rollout.engine_kwargs:
                fix = f"Check {ENGINE_KWARGS}. {fix}"
            raise InputError(f"vLLM cannot start with {policy.source}: {cause}\n{fix}") from None
        spare_process_group(self._llm)
        self.sleep()

    def _start(self, start: Callable[..., Any], policy: Policy) -> Any:
        """Whether it can report a mixture's experts depends on its device, runner and kernels. So it is asked."""
        if not policy.replay:
            return start()
        try:
            llm = start(enable_return_routed_experts=True)
        except ValueError as error:
            if not _ABOUT_ROUTING.search(_cause(error)):
                raise
            self.why_no_routing = f"vLLM says: {_cause(error).removeprefix('Value error, ').removesuffix('.')}"
        else:
            self.routing = policy.replay.form
            return llm
        free_memory()
        return start()

    def load_tensors(self, named_tensors: NamedTensors) -> None:
        with self._loading():
            stream = iter(named_tensors)
            self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": stream})
            deque(stream, maxlen=0)  # every rank must take part in every gather

    def load_folder(self, folder: Path, world: World) -> None:
        from vllm.lora.request import LoRARequest

        with self._loading():
            previous = self._adapter
            if previous:
                self._llm.llm_engine.remove_lora(previous.lora_int_id)
            # Under an id that it has seen, vLLM may serve the old adapter.
            self._adapter = LoRARequest(folder.name, previous.lora_int_id + 1 if previous else 1, str(folder))
            try:
                self._llm.llm_engine.add_lora(self._adapter)
            except ValueError as error:
                refusal = f"vLLM refuses the adapter: {first_line(error)} Set rollout.merge_lora=true."
                raise InputError(refusal) from None

    @contextmanager
    def _loading(self) -> Iterator[None]:
        """Its cache wakes last, which leaves room for gathering the weights."""
        self._wake("weights")
        yield
        if not self._llm.reset_prefix_cache():
            raise DsrlhfError("vLLM would not clear its prefix cache, which holds the results of the old weights.")
        if self._has_images:
            self._llm.llm_engine.reset_encoder_cache()  # the tower may have trained, or slept
        self._wake("kv_cache")
        self._asleep = False

    def _wake(self, part: str) -> None:
        if not self._asleep:
            return
        free_memory()  # vLLM maps its own memory, and cannot use what torch keeps cached
        try:
            self._llm.wake_up([part])
        except RuntimeError as error:
            if "out of memory" not in str(error).lower():
                raise
            raise DsrlhfError(
                "vLLM found no room to wake up beside the trainer. Lower rollout.gpu_memory_utilization, or see what "
                "`dsrlhf plan` suggests. The same command then resumes."
            ) from None

    def generate(self, requests: list[Request]) -> list[Completion]:
        from vllm import SamplingParams

        # The ranks of a tensor-parallel group must be given the same requests, in the same order.
        size = self._settings.tensor_model_parallel_size
        group, place = divmod(self._world.rank, size)
        shares = self._world.gather(requests)[group * size : (group + 1) * size] if size > 1 else [requests]
        together = [request for share in shares for request in share]
        if not together:
            return []
        limit = self._settings.max_new_tokens
        pictures = cache(open_image)
        outputs = self._llm.generate(
            [self._prompt(request, pictures) for request in together],
            [SamplingParams(**vllm_sampling(r, limit, self._source), detokenize=bool(r.stop)) for r in together],
            lora_request=self._adapter,
            use_tqdm=False,
        )
        for request, output in zip(together, outputs, strict=True):
            if has_images(request.prompt):
                require_same_prompt(output.prompt_token_ids, request.prompt, self._source, "Use rollout.name=builtin.")
        start = sum(map(len, shares[:place]))
        mine = zip(requests, outputs[start:], strict=False)
        try:
            return [_completion(asked, output.outputs[0]).with_routing(asked, self.routing) for asked, output in mine]
        except ValueError as error:
            raise DsrlhfError(f"The experts that vLLM chose cannot be replayed: {error}. {WITHOUT_REPLAY}") from None

    def _prompt(self, request: Request, pictures: Callable[[str], Any]) -> dict[str, Any]:
        if not has_images(request.prompt):
            return {"prompt_token_ids": list(request.prompt)}
        keys = [span.key for span in spans_of(request.prompt)]
        return {
            "prompt_token_ids": self._source.chat.require_images().unexpanded(request.prompt),
            "multi_modal_data": {"image": list(map(pictures, keys))},
            "multi_modal_uuids": {"image": keys},  # or it hashes the pixels, for each request
        }

    def sleep(self) -> None:
        if self._sleep_level and not self._asleep:
            self._llm.sleep(self._sleep_level)
            self._asleep = True

    def close(self) -> None:
        from vllm.distributed import destroy_model_parallel

        # Asleep, vLLM has unmapped its memory. Shutting down, or the interpreter's exit, would release it again.
        with suppress(DsrlhfError):  # no room, which is then what ended the run
            self._wake("weights")
            self._wake("kv_cache")
        if sys.exception() and self._world.device.type != "cpu":
            return  # closing an NCCL group could wait for ranks that are still waiting for this one
        self._llm.collective_rpc("shutdown")
        destroy_model_parallel()


def _completion(request: Request, output: Any) -> Completion:
    log_probs = [found[token].logprob for token, found in zip(output.token_ids, output.logprobs, strict=True)]
    reason: FinishReason = "stop" if output.finish_reason == "stop" else "length"
    return Completion(list(output.token_ids), log_probs, reason, request.truncates, output.routed_experts)


def _engine_arguments(policy: Policy, setup: EngineSetup, options: SamplerSetup) -> dict[str, Any]:
    from vllm import EngineArgs
    from vllm.config.lora import MaxLoRARanks

    source = policy.source
    rollout = options.rollout
    length = options.max_length
    rank = options.adapter_rank
    sequences = min(
        rollout.sequences_at_once("vllm", setup.world.device.type) * rollout.tensor_model_parallel_size,
        rollout.max_num_batched_tokens,
    )
    arguments: dict[str, Any] = {
        "model": source.weights,
        "load_format": "auto" if rank else "dummy",  # the first sync brings every weight
        "dtype": setup.dtype,
        "hf_overrides": source.overrides,
        "trust_remote_code": source.trust_remote_code,
        "skip_tokenizer_init": not (rollout.stop or options.has_images),  # for stop strings, and its processor
        "generation_config": "vllm",  # not the checkpoint's
        "logprobs_mode": "processed_logprobs",  # the default leaves the temperature out
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": rollout.tensor_model_parallel_size,
        "seed": 0,
        "max_model_len": length,
        "max_num_seqs": sequences,
        "max_num_batched_tokens": min(rollout.max_num_batched_tokens, sequences * length),
        "gpu_memory_utilization": rollout.gpu_memory_utilization,
        "enable_prefix_caching": True,
        "enable_sleep_mode": rollout.sleep_level != 0,
        "enforce_eager": rollout.enforce_eager,
        # Its own all-reduce shares buffers between processes, and exits without a word if they are expandable.
        "disable_custom_all_reduce": _has_expandable_segments(),
    }
    if options.has_images:
        arguments |= {"limit_mm_per_prompt": {"video": 0, "audio": 0}, "mm_processor_kwargs": source.processor_changes}
    elif is_multimodal(source.config):
        arguments["language_model_only"] = True  # it then builds no encoder, and keeps no room for images
    if timeout := setup.world.timeout:
        seconds = math.ceil(timeout.total_seconds())
        arguments |= {"distributed_timeout_seconds": seconds, "cpu_distributed_timeout_seconds": seconds}
    if rank:
        room = min((allowed for allowed in get_args(MaxLoRARanks) if allowed >= rank), default=rank)
        layers = sorted({name.rpartition(".")[2] for name in policy.lora.target_modules})
        arguments |= {"enable_lora": True, "max_lora_rank": room, "lora_target_modules": layers}
    if setup.world.device.type == "cpu":
        arguments |= {"enforce_eager": True, "enable_sleep_mode": False, "kv_cache_memory_bytes": _CPU_CACHE_BYTES}
        # It crashes when it splits the prompt of a seeded request, by rewinding a generator as only CUDA's can be.
        arguments["enable_chunked_prefill"] = False
        arguments["max_num_batched_tokens"] = max(arguments["max_num_batched_tokens"], length)
    if any(field.name == "enable_extensible_kv_cache" for field in fields(EngineArgs)):
        arguments["enable_extensible_kv_cache"] = False  # from vLLM 0.34; it would size the cache by what is free now
    return arguments


def _users_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """A copy, as vLLM writes into the objects that it is given."""
    from vllm import LLM, EngineArgs

    types = {field.name: field.type for field in fields(EngineArgs)}
    known = [*types, *inspect.signature(LLM).parameters]
    arguments = copy.deepcopy(given)
    for name, value in given.items():
        if name not in known:
            raise InputError(f"{ENGINE_KWARGS}.{name}: vLLM has no such argument.{did_you_mean(name, known)}")
        if value is not None and types.get(name) in (bool, bool | None):  # to vLLM, the text "no" may be true
            try:
                arguments[name] = TypeAdapter(bool).validate_python(value)
            except ValidationError:
                raise InputError(f"{ENGINE_KWARGS}.{name}={value!s:.60}: write true or false.") from None
    return arguments


def _has_expandable_segments() -> bool:
    return any(re.search(r"expandable_segments\s*:\s*True", os.environ.get(name, "")) for name in _ALLOCATOR_VARIABLES)


def _prepare_environment(device: torch.device) -> None:
    """vLLM reads these as it is imported."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")  # it warns at every sync of layers that have no weights
    if is_one_node():
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    if device.type == "cpu":
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # compiling needs a C++ compiler


def keep_weights_unpacked() -> None:
    """On a CPU, oneDNN keeps private copies of some weights, which a sync misses. Only a private flag turns it off."""
    from vllm import _custom_ops

    _custom_ops._supports_onednn = False


def spare_process_group(llm: Any) -> None:
    """Once garbage, vLLM would shut down and take the trainer's process group along. Its finalizer is private."""
    llm.llm_engine.engine_core._finalizer.detach()


@contextmanager
def _undoing_side_effects(device: torch.device) -> Iterator[None]:
    """Starting vLLM reseeds torch and leaves it one thread. On a CPU it rewrites the count of local ranks."""
    local_ranks = os.environ.get("LOCAL_WORLD_SIZE")
    threads = torch.get_num_threads()
    set_num_threads = torch.set_num_threads  # on a CPU, vLLM replaces it with one that does nothing
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
    set_num_threads(threads)
    os.environ.pop("LOCAL_WORLD_SIZE", None)
    os.environ.update({"LOCAL_WORLD_SIZE": local_ranks} if local_ranks else {})


def _cause(error: Exception) -> str:
    """pydantic's first line only counts the errors, and Gloo's last names the address."""
    text = str(error.errors()[0]["msg"]) if hasattr(error, "errors") else str(error)
    return " ".join(text.split())[:1000] or type(error).__name__


def _fix_for(cause: str, has_adapter: bool) -> str:
    if "memory" in cause.lower():
        return "See what `dsrlhf plan` says of memory."
    if _ABOUT_THE_NETWORK.search(cause):
        return (
            "Its ranks meet over Gloo. Set GLOO_SOCKET_IFNAME on every node to the interface that reaches the others."
        )
    merging = " rollout.merge_lora=true," if has_adapter else ""
    return f"Try{merging} another rollout.tensor_model_parallel_size or rollout.name=builtin."
