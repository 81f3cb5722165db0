"""A causal language model as a policy: log-probs of the tokens that carry loss."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsrlhf.data.sequence import PackedBatch
from dsrlhf.errors import InputError
from dsrlhf.models.log_probs import (
    HeadQuery,
    chosen_and_kept_mass,
    chunked_kept_mass,
    chunked_log_probs,
    with_trained_rows,
)
from dsrlhf.models.network import ForwardPath, Network, Part
from dsrlhf.models.source import ModelSource, has_scalar_head
from dsrlhf.models.token_rows import rows_of

BANNED_LOGIT = -1e4  # minus infinity would make the entropy NaN


class TokenLogProbs(NamedTuple):
    log_probs: Tensor  # [loss tokens]
    entropy: Tensor  # [loss tokens]; zeros unless asked for


def load_language_model(source: ModelSource, dtype: torch.dtype) -> Any:
    if has_scalar_head(source.config):
        raise InputError(f"{source} is a reward model, and writes no replies. Name a language model.")
    model, missing = source.load(source.language_class, dtype)
    if missing:
        raise InputError(f"{source} has no weights for {min(missing)}. Use a complete causal language model.")
    return model


class Policy(Network):
    def __init__(self, source: ModelSource, dtype: torch.dtype) -> None:
        model = load_language_model(source, dtype)
        head = model.get_output_embeddings()
        super().__init__(source, model, head if type(head) is nn.Linear else None)
        if self.head is not None:
            # ZeRO-3 gathers a weight only while its module runs, and ranks must call that module equally often.
            # So the loop over chunks, whose count differs by rank, goes inside the head's forward.
            self.head.forward = partial(_head_forward, self.head)  # type: ignore[method-assign]

        # What Cohere, Granite and the Gemmas do to their logits. The start-up check catches any other treatment.
        config = model.config.get_text_config()
        self._scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        self._cap = getattr(config, "final_logit_softcapping", None) or getattr(config, "logits_soft_cap", None) or None

    def log_probs(self, batch: PackedBatch, temperature: float = 1.0, with_entropy: bool = False) -> TokenLogProbs:
        if self.path is not ForwardPath.OWN:
            return self._from_hidden(self.hidden_states(batch), batch, temperature, with_entropy)
        every = self.all_log_probs(batch, temperature)
        chosen = every.gather(1, batch.targets[:, None])[:, 0]
        # A model may rule tokens out with logits of minus infinity.
        entropy = -(every.exp() * every.clamp(min=-1e4)).sum(1) if with_entropy else torch.zeros_like(chosen)
        return TokenLogProbs(chosen, entropy)

    def log_probs_and_kept_mass(self, batch: PackedBatch, temperature: float, top_k: int, top_p: float) -> Tensor:
        """[loss tokens, 2], without a gradient: each log-prob, and the log of the mass that top-k and top-p keep."""
        if self.path is ForwardPath.OWN:
            return chosen_and_kept_mass(self.all_log_probs(batch, temperature), batch.targets, top_k, top_p).T
        query = HeadQuery(batch.targets, temperature, False, self._scale, self._cap, truncation=(top_k, top_p))
        return self._run_head(self.hidden_states(batch), batch, query).T

    def all_log_probs(self, batch: PackedBatch, temperature: float) -> Tensor:
        """[loss tokens, vocabulary]. That takes much memory, so the faster paths use it only for a few tokens."""
        if self.path is ForwardPath.OWN:
            logits = self.own_logits(batch)[batch.padded(self.pad_id)[1]][batch.loss_positions].float()
            return (logits / temperature).log_softmax(-1)

        def head(states: Tensor, part: Part) -> Tensor:
            assert self.head is not None
            return self.head(states).float().T  # `read` wants the tokens last

        logits = self._scale * self.read(self.hidden_states(batch), batch, batch.loss_positions, head).T
        if self._cap:
            logits = self._cap * (logits / self._cap).tanh()
        return (logits / temperature).log_softmax(-1)

    def _from_hidden(self, hidden: Tensor, batch: PackedBatch, temperature: float, with_entropy: bool) -> TokenLogProbs:
        query = HeadQuery(batch.targets, temperature, with_entropy, self._scale, self._cap)
        return TokenLogProbs(*self._run_head(hidden, batch, query))

    def _run_head(self, hidden: Tensor, batch: PackedBatch, query: HeadQuery) -> Tensor:
        def head(states: Tensor, part: Part) -> Tensor:
            assert self.head is not None
            return self.head(states, query=replace(query, targets=query.targets[part]))

        return self.read(hidden, batch, batch.loss_positions, head)

    def outputs(self, batch: PackedBatch) -> Tensor:
        return self.log_probs(batch).log_probs

    def outputs_from(self, hidden: Tensor, batch: PackedBatch) -> Tensor:
        return self._from_hidden(hidden, batch, 1.0, False).log_probs

    def ban_placeholders(self, device: torch.device) -> None:
        """As the samplers do. Such a token stands for a part of an image, and a policy has none to give it."""
        if self.head is not None and (ids := self.source.placeholder_ids):
            bias = torch.zeros(self.head.out_features).index_fill_(0, torch.tensor(ids), BANNED_LOGIT)
            vars(self.head)["ban"] = bias.to(device, self.head.weight.dtype)

    def set_stop_tokens(self, stop_ids: list[int]) -> None:
        """Make the exported model stop where its template ends a turn."""
        self.model.generation_config.eos_token_id = stop_ids[0] if len(stop_ids) == 1 else (stop_ids or None)


def _head_forward(head: nn.Linear, hidden: Tensor, query: HeadQuery | None = None) -> Tensor:
    trained = rows_of(head)
    ban = vars(head).get("ban")
    bias = head.bias if ban is None else ban if head.bias is None else head.bias + ban
    if query is None:
        logits = nn.Linear.forward(head, hidden)
        return with_trained_rows(logits if ban is None else logits + ban, hidden, bias, trained)
    if query.truncation:
        return chunked_kept_mass(hidden, head.weight, bias, query, trained)
    return chunked_log_probs(hidden, head.weight, bias, query, trained)
