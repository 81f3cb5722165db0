"""The settings for generating responses."""

import re
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from dsrlhf.config.marks import Common, Free, NotKept
from dsrlhf.config.sections import (
    Concurrency,
    Locations,
    Responses,
    Seconds,
    Section,
    Switch,
    TokenCount,
    as_json,
    as_list,
    check_address,
)
from dsrlhf.redaction import holds_secret

API_KEY = "DSRLHF_ROLLOUT_API_KEY"  # the environment variable that holds a server's key
SGLANG_ADMIN_KEY = "SGLANG_ADMIN_API_KEY"  # SGLang's server reads its own from there too
SERVERS = ("vllm-server", "sglang")
_AT_ONCE_ON_A_GPU = {"builtin": 1024, "vllm": 512}
_VLLM_TEMPERATURES = (0.01, 2.0)  # besides 0. It refuses a higher one, and silently raises a lower one
# The keys that only some samplers read.
SAMPLERS_OF = {
    **dict.fromkeys(
        ("tensor_model_parallel_size", "gpu_memory_utilization", "max_num_batched_tokens", "sleep_level"), ("vllm",)
    ),
    "engine_kwargs": ("vllm",),
    "enforce_eager": ("vllm", "builtin"),
    **dict.fromkeys(("url", "timeout_seconds", "retries"), SERVERS),
    "merge_lora": ("vllm", *SERVERS),
}
ENGINE_KWARGS = "rollout.engine_kwargs"
# Arguments of vLLM's that a run decides, each with what to set instead.
_DECIDED = {
    **dict.fromkeys(("model", "tokenizer", "revision", "hf_overrides"), "model.path"),
    **dict.fromkeys(("enable_lora", "max_lora_rank", "lora_target_modules"), "rollout.merge_lora"),
    **dict.fromkeys(
        ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "distributed_executor_backend"),
        "rollout.tensor_model_parallel_size",
    ),
    **dict.fromkeys(("logprobs_mode", "generation_config", "override_generation_config"), "rollout.temperature"),
    **{name: f"rollout.{name}" for name in ("max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization")},
    "enforce_eager": "rollout.enforce_eager",
    "enable_return_routed_experts": "rollout.routing_replay",
    "enable_sleep_mode": "rollout.sleep_level",
    "skip_tokenizer_init": "rollout.stop",
    "max_model_len": "data.max_length",
    "dtype": "engine.dtype",
    "seed": "trainer.seed",
    "trust_remote_code": "model.trust_remote_code",
    "hf_token": "the environment variable HF_TOKEN",  # which is never stored
}


def _with_newlines(text: str) -> str:
    """A shell, and YAML outside double quotes, leave a typed newline as a backslash and an n."""
    return text.replace("\\n", "\n")


def _server_of(url: str) -> str:
    return re.sub(r"(/v1(/chat/completions)?)?/*$", "", url).replace("://localhost", "://127.0.0.1")


def _bounds(entry: str) -> tuple[str, float, float]:
    statistic, *numbers = entry.split(":")
    is_known = re.fullmatch(r"(token|seq_sum|seq_mean|seq_max)_k[123]", statistic)
    is_ratio = statistic.endswith("k1")
    with suppress(ValueError):
        low, high = map(float, numbers if is_ratio else ["0", *numbers])
        if is_known and 0 <= low < high:
            return statistic, low, high
    raise ValueError(
        f"rollout.reject: {entry!r} is no bound. Write SCOPE_k1:LOW:HIGH, SCOPE_k2:HIGH or SCOPE_k3:HIGH, where SCOPE "
        "is token, seq_sum, seq_mean or seq_max."
    )


TopP = Annotated[float, Field(gt=0, le=1)]
TopK = Annotated[int, Field(ge=-1), AfterValidator(lambda count: max(count, 0))]
StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256), AfterValidator(_with_newlines)]], BeforeValidator(as_list)
]


class RolloutSettings(Section):
    name: Common[Free[NotKept[Literal["auto", "builtin", "vllm", "vllm-server", "sglang"]]]] = Field(
        "auto",
        description="The sampler. `auto` is vLLM where it is installed and there is a GPU, else the built-in one",
    )
    n: Common[Responses] = Field(1, description="Responses per prompt")
    max_new_tokens: Common[TokenCount] = Field(256, description="Longest response, its end-of-turn token included")
    temperature: Common[PositiveFloat] = Field(1.0, description="Applies to sampling and to all log-probs")
    top_p: TopP = Field(1.0, description="Nucleus sampling: keep the likeliest tokens, up to this probability")
    top_k: TopK = Field(0, description="Sample among this many likeliest tokens; 0 or -1 means all")
    stop: StopStrings = Field([], description="Text that ends a response and stays part of it, or a list of such texts")
    val_temperature: NonNegativeFloat | None = Field(
        None, description="For validation; 0 is greedy. Default: `rollout.temperature`"
    )
    val_top_p: TopP | None = Field(None, description="For validation. Default: `rollout.top_p`")
    val_top_k: TopK | None = Field(None, description="For validation. Default: `rollout.top_k`")
    val_n: Responses = Field(1, description="Responses per validation prompt")
    max_num_seqs: Free[Concurrency | None] = Field(
        None,
        description="Most responses decoded, or asked of a server, at once for each rank. Default: 1024 for `builtin` "
        "and 512 for `vllm` on a GPU, else 128",
    )
    importance_cap: NonNegativeFloat = Field(
        2.0, description="Cap on the importance weights that correct for the sampler's log-prob gap; 0 turns them off"
    )
    importance_level: Literal["token", "sequence"] = Field(
        "token", description="Whether a token's weight is its own ratio, or the product over its response"
    )
    importance_floor: PositiveFloat | None = Field(
        None, description="With it, a ratio below this or above the cap gives a weight of 0"
    )
    normalize_importance: bool = Field(False, description="Divide the importance weights by their mean over the step")
    reject: Locations = Field(
        [],
        description="Bounds on the gap, past which tokens or responses [get no loss](engine.md#rollout-correction)",
    )
    bypass_old_log_probs: bool = Field(False, description="Take the loss's ratio against the sampler's log-probs")
    max_logprob_gap: Free[PositiveFloat | None] = Field(
        None, description="A larger mean gap stops the run. Default: 0.01 in fp32, 0.3 in bf16"
    )
    max_staleness: Annotated[int, Field(ge=0, le=64)] = Field(
        0,
        description="By how many steps the sampler's weights may lag, so that it "
        "[generates during training](scaling.md#generating-while-training)",
    )
    partial_tokens: TokenCount | None = Field(
        None,
        description="A response that is unfinished after so many new tokens in a step "
        "[goes on in the next](scaling.md#partial-rollouts)",
    )
    routing_replay: Switch = Field(
        "auto",
        description="A mixture's update [takes the experts that the sampler chose](experts.md#routing-replay). "
        "`auto`: where the sampler can tell them",
    )
    weight_sync: Free[Literal["auto", "files", "direct"]] = Field(
        "auto",
        description="How a server gets weights: through the run folder, or "
        "[straight from the shards](scaling.md#direct-weight-transfer). `auto`: directly where it offers that, "
        "unless an adapter will do",
    )
    merge_lora: Free[bool] = Field(False, description="Send vLLM or a server merged weights, in place of the adapter")

    tensor_model_parallel_size: Free[NotKept[PositiveInt]] = Field(
        1, description="Ranks that share one copy of the model in `vllm`"
    )
    gpu_memory_utilization: Free[Annotated[float, Field(gt=0, lt=1)]] = Field(
        0.5, description="The share of each GPU that `vllm` takes while it generates"
    )
    max_num_batched_tokens: Free[PositiveInt] = Field(8192, description="Most tokens in one of `vllm`'s forward passes")
    sleep_level: Free[Annotated[int, Field(ge=0, le=2)] | None] = Field(
        None,
        description="During training `vllm`'s weights stay (0), are offloaded to the CPU (1) or are discarded (2). "
        "Default: 1 where only an adapter is sent, else 2",
    )
    enforce_eager: Free[bool] = Field(
        False, description="No CUDA graphs in `builtin` and `vllm`, and no compiling in `vllm`"
    )
    engine_kwargs: NotKept[Annotated[dict[str, Any], AfterValidator(as_json)]] = Field(
        {}, description="[An argument of vLLM's](scaling.md#vllms-own-arguments), such as `quantization`"
    )

    url: Free[NotKept[Locations]] = Field(
        [], description="The address of a `vllm-server` or `sglang` server, or a list of them"
    )
    timeout_seconds: Free[Seconds] = Field(600, description="How long a server may take over one request")
    retries: Free[NonNegativeInt] = Field(5, description="Retries of a failed request, with backoff")

    def sequences_at_once(self, sampler: str, device: str = "cpu") -> int:
        """At most. A sampler takes fewer if its memory is short."""
        usual = 128 if device == "cpu" else _AT_ONCE_ON_A_GPU.get(sampler, 128)
        return self.max_num_seqs or usual

    @property
    def asks_for_correction(self) -> bool:
        """Whether the user has said how to treat the log-prob gap, or expects more of it than rounding."""
        how = ("importance_cap", "importance_level", "importance_floor", "normalize_importance", "bypass_old_log_probs")
        return bool(self.changed(*how, "reject", "max_logprob_gap", "max_staleness", "partial_tokens"))

    def rejection_bounds(self) -> list[tuple[str, float, float]]:
        """Each entry of `reject` as its statistic, its lower bound and its upper one."""
        return list(map(_bounds, self.reject))

    def unused_by(self, sampler: str) -> list[str]:
        """The keys that are off their defaults, but that this sampler does not read."""
        return [key for key in self.changed(*SAMPLERS_OF) if sampler not in SAMPLERS_OF[key]]

    def allow_temperature(self, key: str, temperature: float | None) -> None:
        """For one that vLLM does not take, `auto` becomes the built-in sampler."""
        low, high = _VLLM_TEMPERATURES
        if not temperature or low <= temperature <= high or self.name not in ("auto", "vllm", "vllm-server"):
            return
        if self.name != "auto" or self.unused_by("builtin"):
            raise ValueError(
                f"{key}={temperature:g}: vLLM samples only at temperatures from {low:g} to {high:g}. Choose one of "
                "those, or rollout.name=builtin."
            )
        self.name = "builtin"

    def require_another_server(self, key: str, url: str | None) -> None:
        """For a teacher or a judge, which would otherwise answer with the weights that the sampler is sent."""
        if url and _server_of(url) in map(_server_of, self.url):
            raise ValueError(f"{key}={url} is the sampler's server, whose weights this run changes. Start another.")

    @model_validator(mode="after")
    def _keys_suit_the_sampler(self) -> Self:
        usual = "builtin" if self.max_staleness else "vllm"
        if unused := self.unused_by(usual if self.name == "auto" else self.name):
            key = unused[0]
            wanted = " or ".join(SAMPLERS_OF[key])
            raise ValueError(f"rollout.{key} does nothing with rollout.name={self.name}. Remove it, or use {wanted}.")
        for name in self.engine_kwargs.keys() & _DECIDED.keys():
            raise ValueError(f"{ENGINE_KWARGS}.{name} follows from the run's own settings. Use {_DECIDED[name]}.")
        if holds_secret(self.engine_kwargs):
            raise ValueError(f"{ENGINE_KWARGS} holds a secret, and settings are stored. Give it in the environment.")
        if self.name in SERVERS and not self.url:
            raise ValueError(f"rollout.name={self.name} needs rollout.url, such as http://127.0.0.1:8000.")
        if self.weight_sync == "direct" and self.name not in SERVERS:
            raise ValueError(
                f"rollout.weight_sync=direct does nothing with rollout.name={self.name}, which takes its weights "
                f"within the process. Remove it, or use {' or '.join(SERVERS)}."
            )
        for url in self.url:
            check_address("rollout.url", url, API_KEY)
        self.allow_temperature("rollout.temperature", self.temperature)
        self.allow_temperature("rollout.val_temperature", self.val_temperature)
        if 0 < self.importance_cap < 1:
            raise ValueError("rollout.importance_cap below 1 would shrink every token's weight. Use 0, or 1 and up.")
        importance_keys = self.changed("importance_level", "importance_floor", "normalize_importance")
        if importance_keys and not self.importance_cap:
            raise ValueError(f"rollout.{importance_keys[0]} does nothing with rollout.importance_cap=0. Remove one.")
        if (self.importance_floor or 0) > 1:
            raise ValueError("rollout.importance_floor above 1 would mask even tokens with no log-prob gap. Lower it.")
        if self.max_staleness and self.name not in ("auto", "builtin", *SERVERS):
            raise ValueError(
                f"rollout.name={self.name} takes turns with the trainer on its GPUs, and so cannot work ahead. For "
                "rollout.max_staleness, start `vllm serve` on other GPUs and set rollout.name=vllm-server."
            )
        lags = self.changed("max_staleness", "partial_tokens")
        if lags and not (self.importance_cap or self.bypass_old_log_probs):
            raise ValueError(f"With rollout.importance_cap=0, nothing would correct for rollout.{lags[0]}. Remove one.")
        self.rejection_bounds()
        return self
