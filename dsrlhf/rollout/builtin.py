"""The built-in sampler. It decodes on a plain copy of the policy, so ranks need not talk or stop together.

The copy exists only between `sync` and `sleep`. Nothing comes from the checkpoint's generation_config.json but its
stop tokens: responses follow the distribution that the trainer computes, truncated only as a request asks.
"""

import copy
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from enum import Enum, auto
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from dsrlhf.algorithms.truncation import truncated
from dsrlhf.config.rollout_section import RolloutSettings
from dsrlhf.engine.memory import free_memory
from dsrlhf.engine.out_of_memory import is_out_of_memory
from dsrlhf.engine.setup import EngineSetup
from dsrlhf.errors import DsrlhfError, InputError
from dsrlhf.models.kv_cache import CACHED
from dsrlhf.models.network import ForwardPath
from dsrlhf.models.policy import Policy
from dsrlhf.rollout.decoders import Decoder, OwnDecoder, PackedDecoder, cuda_graph
from dsrlhf.rollout.sampler import Completion, Request
from dsrlhf.rollout.stop_strings import has_just_stopped

# Mean log-prob error against an uncached forward that rounding explains.
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.15}
# MKL has a kernel of its own for up to eight rows, but uses it only on Intel's CPUs.
_FEW_ROWS = range(2 if "AMD" in torch.cpu.get_capabilities().get("cpu_name", "") else 9, 49)


class Way(Enum):
    """Of decoding, fastest first."""

    GRAPHED = auto()  # packed, with CUDA graphs
    PACKED = auto()
    PADDED = auto()
    BY_LENGTH = auto()  # only prompts of one length go together


class BuiltinSampler:
    def __init__(self, policy: Policy, setup: EngineSetup, settings: RolloutSettings) -> None:
        self._source, self._settings = policy.source, settings
        self._device, self._dtype, self._setup = setup.world.device, setup.dtype, setup
        self._most_sequences = settings.max_num_seqs
        with init_empty_weights(include_buffers=False):
            self._model = AutoModelForCausalLM.from_config(
                copy.deepcopy(policy.source.config),
                dtype=setup.dtype,
                attn_implementation=policy.own_attention,
                trust_remote_code=policy.source.trust_remote_code,
            ).eval()
        for name, buffer in list(self._model.named_buffers(remove_duplicate=False)):
            self._assign(name, buffer)
        if self._device.type == "cpu" and setup.dtype == torch.float32:
            for module in self._model.modules():
                if type(module) is nn.Linear:
                    module.forward = partial(_few_rows_linear, module)  # type: ignore[method-assign]
        self._own_attention, packs = policy.own_attention, policy.path is ForwardPath.PACKED
        graphs = packs and self._device.type == "cuda" and not settings.enforce_eager
        self._ways = [Way.GRAPHED] * graphs + [Way.PACKED] * packs + [Way.PADDED, Way.BY_LENGTH]
        self.way: Way | None = None  # settled at the first sync

    def _assign(self, name: str, tensor: Tensor) -> None:
        owner, _, leaf = name.rpartition(".")
        module = self._model.get_submodule(owner)
        tensor = tensor if tensor.is_meta else tensor.to(self._device)
        is_parameter = isinstance(getattr(module, leaf), nn.Parameter)
        setattr(module, leaf, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)

    def sync(self, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in named_tensors:
            self._assign(name, tensor)
        if not self.way:
            self._choose_way()

    def _choose_way(self) -> None:
        for way in self._ways:
            self.way = way
            if self._decodes_correctly((6, 6, 6) if way is Way.BY_LENGTH else (9, 3, 6)):
                self._use_attention()
                return
        raise InputError(f"{self._source} gives other outputs with a KV cache than without, so PPO cannot use it.")

    @property
    def _packs(self) -> bool:
        return self.way in (Way.GRAPHED, Way.PACKED)

    def _use_attention(self, own: bool = False) -> None:
        self._model.set_attn_implementation(CACHED if self._packs and not own else self._own_attention)

    def _decoder(self, longest_reply: int) -> Decoder:
        if not self._packs:
            return OwnDecoder(self._model, pads=self.way is Way.PADDED)
        record = cuda_graph if self.way is Way.GRAPHED else None
        return PackedDecoder(self._model, self._setup.token_budget, longest_reply, record)

    def sleep(self) -> None:
        for name, parameter in list(self._model.named_parameters(remove_duplicate=False)):
            self._assign(name, parameter.to("meta"))

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        done: dict[int, Completion] = {}
        while len(done) < len(requests):
            try:
                for members in self._batches(requests, done):
                    limits = [self._settings.max_new_tokens] * len(members)
                    replies = self._decode([requests[index] for index in members], limits, self._source.chat.stop_ids)
                    done.update(zip(members, replies, strict=True))
                break
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            self._decode_fewer_than(len(members))
        return [done[index] for index in range(len(requests))]

    def _decode_fewer_than(self, count: int) -> None:
        """Decoding makes no collective call, so a rank that runs out of memory there recovers by itself."""
        if count == 1:
            raise DsrlhfError("Out of memory while generating one response. Lower rollout.max_new_tokens.")
        self._most_sequences = count // 2
        reason = f"Out of memory while rank {self._setup.world.rank} decoded {count} responses at once."
        self._setup.memory.report(f"{reason} Going on with {self._most_sequences}.", None, False)
        free_memory()

    def _batches(self, requests: Sequence[Request], done: Container[int] = ()) -> Iterator[list[int]]:
        """Prompts of similar length go together. In a padded prefill each counts once against the token budget."""
        budget = math.inf if self._packs else self._setup.token_budget
        waiting = (index for index in range(len(requests)) if index not in done)
        order = sorted(waiting, key=lambda index: (-len(requests[index].prompt), requests[index].prompt))
        for _, alike in groupby(order, key=lambda index: self.way is not Way.BY_LENGTH or len(requests[index].prompt)):
            members: list[int] = []
            prompts: set[tuple[int, ...]] = set()
            for index in alike:
                prompts.add(requests[index].prompt)
                over_budget = len(prompts) > 1 and len(prompts) * len(requests[members[0]].prompt) > budget
                if over_budget or len(members) == self._most_sequences:
                    yield members
                    members, prompts = [], {requests[index].prompt}
                members.append(index)
            yield members

    @torch.inference_mode()
    def _decode(self, requests: Sequence[Request], limits: Sequence[int], stop_ids: Sequence[int]) -> list[Completion]:
        def tensor(values: Any, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.as_tensor(values, dtype=dtype, device=self._device)

        prompts = {prompt: row for row, prompt in enumerate(dict.fromkeys(request.prompt for request in requests))}
        chat = self._source.chat
        decoder = self._decoder(max(limits))
        logits = decoder.start(list(prompts))

        draws = tensor(np.stack([np.random.default_rng(r.seed).random(max(limits)) for r in requests]), torch.float64)
        temperatures = tensor([request.temperature for request in requests], torch.float32)
        ids: list[list[int]] = [[] for _ in requests]
        log_probs: list[list[float]] = [[] for _ in requests]
        stopped = [False] * len(requests)
        active = list(range(len(requests)))
        rows = [prompts[request.prompt] for request in requests]  # each active request's, in the decoder
        logits = logits[rows]
        for position in range(max(limits)):
            going_on = [requests[index] for index in active]
            tokens, chosen = _sample(logits, going_on, temperatures[active], draws[active, position])
            for index, token, log_prob in zip(active, tokens.tolist(), chosen.tolist(), strict=True):
                ids[index].append(token)
                log_probs[index].append(log_prob)
                stopped[index] = token in stop_ids or has_just_stopped(chat, ids[index], requests[index].stop)
            going = [row for row, index in enumerate(active) if not stopped[index] and len(ids[index]) < limits[index]]
            if not going:
                break
            logits = decoder.advance([rows[row] for row in going], tokens[going])
            active = [active[row] for row in going]
            rows = list(range(len(going)))
        return [
            Completion(ids[index], log_probs[index], "stop" if stopped[index] else "length")
            for index in range(len(requests))
        ]

    @torch.no_grad()
    def _decodes_correctly(self, lengths: Sequence[int]) -> bool:
        """Whether a few tokens, decoded in a batch that shrinks, have the log-probs of the model's plain forward."""
        random = np.random.default_rng(0)
        vocabulary = self._source.token_count
        requests = [Request(tuple(random.integers(vocabulary, size=n).tolist()), (n,), 1.0) for n in lengths]
        try:
            self._use_attention()
            completions = self._decode(requests, limits=(1, 3, 2), stop_ids=())
        except torch.OutOfMemoryError:
            raise
        except Exception:  # any failure of a model's code means that this way of decoding does not suit it
            return False
        self._use_attention(own=True)
        # The second prompt is the most padded, and outlives the others.
        ids = torch.tensor([[*requests[1].prompt, *completions[1].ids]], device=self._device)
        expected = (
            self._model(input_ids=ids).logits[0, -4:-1].float().log_softmax(-1).gather(1, ids[0, -3:, None])[:, 0]
        )
        return bool((expected.cpu() - torch.tensor(completions[1].log_probs)).abs().mean() <= _TOLERANCE[self._dtype])


def _few_rows_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """For a few rows, a CPU's fp32 matrix product is up to three times as fast with the weight on the left."""
    if inputs.shape[:-1].numel() not in _FEW_ROWS:
        return nn.Linear.forward(layer, inputs)
    outputs = layer.weight.mm(inputs.flatten(0, -2).t()).t().contiguous().view(*inputs.shape[:-1], -1)
    return outputs if layer.bias is None else outputs + layer.bias


def _sample(logits: Tensor, requests: Sequence[Request], temperatures: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """A token per row, by inverting its cumulative distribution at a uniform draw, and its log-prob among all."""
    greedy = temperatures == 0
    log_probs = (logits.float() / torch.where(greedy, 1, temperatures)[:, None]).log_softmax(-1)
    probs = log_probs.exp()
    for top_k, top_p in {(request.top_k, request.top_p) for request in requests if request.truncates}:
        rows = [row for row, request in enumerate(requests) if (request.top_k, request.top_p) == (top_k, top_p)]
        probs[rows] = truncated(probs[rows], top_k, top_p)
    cumulative = probs.cumsum(-1, dtype=torch.float64)
    drawn = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)[:, 0]
    tokens = torch.where(greedy, log_probs.argmax(-1), drawn.clamp(max=logits.shape[1] - 1))
    return tokens, log_probs.gather(1, tokens[:, None])[:, 0]
