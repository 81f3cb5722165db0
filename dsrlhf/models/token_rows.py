"""Rows of the embedding and the output head that train beside a LoRA adapter.

A base model's unused tokens often share one row. No adapter can then make it prefer one of them, such as its
end-of-turn token, to the others.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

ROWS = "token_rows"  # the parameter's name on its layer
_EQUAL_WITHIN = 0.1  # rows count as equal within this share of the median distance from the mean row
_ROWS_AT_ONCE = 4096


class TokenRows(NamedTuple):
    ids: Tensor  # [tokens]
    values: Tensor  # [tokens, width]; they take the place of those rows of the weight


def vocabulary_layers(model: Any) -> list[nn.Module]:
    """The embedding and the output head."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    return [layer for layer in layers if isinstance(getattr(layer, "weight", None), Tensor)]


@torch.no_grad()
def fill_with_mean(model: Any, ids: Collection[int]) -> None:
    """Those rows become the mean of the rows before them. The weights must be gathered.

    A new token is then never likelier than an average one, so the model writes what it wrote before (Hewitt, 2021).
    """
    for layer in vocabulary_layers(model):
        for table in layer.parameters(recurse=False):
            known = table[: min(ids)]
            total = torch.stack([part.sum(0, dtype=torch.float32) for part in known.split(_ROWS_AT_ONCE)]).sum(0)
            table[sorted(ids)] = (total / len(known)).to(table.dtype)


@torch.no_grad()
def untrained_among(model: Any, ids: Collection[int]) -> list[int]:
    """Those whose row is all but zero, the mean row, or another token's. The weights must be gathered."""
    found: set[int] = set()
    candidates = torch.tensor(sorted(ids))
    for weight in {layer.get_parameter("weight") for layer in vocabulary_layers(model)}:
        found.update(candidates[_is_untrained(weight, candidates.to(weight.device)).cpu()].tolist())
    return sorted(found)


def _is_untrained(weight: Tensor, ids: Tensor) -> Tensor:
    mean = sum(part.sum(0, dtype=torch.float32) for part in weight.split(_ROWS_AT_ONCE)) / len(weight)
    rows = weight[ids].float()
    nearest = torch.minimum(rows.norm(dim=1), (rows - mean).norm(dim=1))
    spreads = []
    for start in range(0, len(weight), _ROWS_AT_ONCE):
        others = weight[start : start + _ROWS_AT_ONCE].float() - mean
        is_itself = ids[:, None] == torch.arange(start, start + len(others), device=ids.device)
        nearest = nearest.minimum(torch.cdist(rows - mean, others).masked_fill(is_itself, torch.inf).amin(1))
        spreads.append(others.norm(dim=1))
    return nearest < _EQUAL_WITHIN * torch.cat(spreads).median()


@torch.no_grad()
def add_token_rows(model: Any, ids: list[int], device: torch.device) -> list[int] | dict[str, list[int]]:
    """The weights must be gathered. Returns `trainable_token_indices` for peft, which saves such rows alike."""
    layers = vocabulary_layers(model)  # a scorer has no head among them
    embedding = layers[0]
    copies = {layer.weight: nn.Parameter(layer.weight[ids].clone()) for layer in layers}  # type: ignore[index]
    for layer in layers:
        layer.register_parameter(ROWS, copies[layer.weight])
        vars(layer).update(token_ids=torch.tensor(ids, device=device), token_rows_on=True)
    slots = torch.full((len(embedding.get_parameter("weight")),), -1, device=device)
    slots[ids] = torch.arange(len(ids), device=device)
    embedding.forward = partial(_embed, embedding, embedding.forward, slots)
    if len(copies) == 1:
        return ids
    return {name: ids for name, layer in model.named_modules() if layer in layers}


def rows_of(layer: nn.Module) -> TokenRows | None:
    """None if it has none. Switched off, it has those of `keep_starting_rows`, or none."""
    state = vars(layer)
    if state.get("token_rows_on"):
        return TokenRows(state["token_ids"], getattr(layer, ROWS))
    return state.get("starting_rows")


def keep_starting_rows(model: Any, device: torch.device) -> None:
    for layer in vocabulary_layers(model):
        if rows := rows_of(layer):
            vars(layer)["starting_rows"] = TokenRows(rows.ids, rows.values.detach().to(device, copy=True))


def switch_token_rows(model: Any, on: bool) -> None:
    for layer in vocabulary_layers(model):
        if hasattr(layer, ROWS):
            vars(layer)["token_rows_on"] = on


def _embed(layer: nn.Module, frozen: Callable[[Tensor], Tensor], slots: Tensor, ids: Tensor) -> Tensor:
    embedded = frozen(ids)
    rows = rows_of(layer)
    if rows is None:
        return embedded
    slot = slots[ids]
    scale = torch.as_tensor(getattr(layer, "embed_scale", 1.0)).to(embedded.dtype)  # Gemma scales inside this layer
    return torch.where(slot[..., None] >= 0, nn.functional.embedding(slot.clamp(min=0), rows.values) * scale, embedded)
