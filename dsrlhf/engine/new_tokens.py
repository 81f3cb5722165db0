"""Tokens that a model has no embeddings of its own for. Both functions are collective, before DeepSpeed wraps it."""

from collections.abc import Collection

from deepspeed import zero
from torch import nn

from dsrlhf.config.adapter import Adapter
from dsrlhf.engine.world import World
from dsrlhf.errors import InputError
from dsrlhf.models.network import Network
from dsrlhf.models.token_rows import add_token_rows, fill_with_mean, untrained_among, vocabulary_layers

_MAX_LISTED = 8  # tokens that a note lists


def fill_fresh_rows(network: Network) -> None:
    if network.source.fresh_rows:
        with zero.GatheredParameters(_vocabulary_weights(network), modifier_rank=0):
            fill_with_mean(network.model, network.source.fresh_rows)


def train_token_rows(
    network: Network, targets: Collection[int], adapter: Adapter | None, world: World, finds_untrained: bool
) -> list[str]:
    """Makes embedding rows train beside a LoRA adapter. Returns notes for the user.

    They are those of model.add_tokens, the starting adapter's and, if it `finds_untrained`, untrained `targets`.
    """
    tokenizer = network.source.chat.tokenizer
    model = network.model
    ids = set(tokenizer.convert_tokens_to_ids(network.source.added_tokens))
    if adapter:
        ids.update(adapter.token_ids())
    candidates = (tokenizer.added_tokens_decoder.keys() & set(targets)) - ids
    if not (ids or candidates):
        return []
    if max(ids, default=0) >= len(tokenizer):
        raise InputError("model.adapter has rows for tokens that it has no tokenizer for. Repeat its model.add_tokens.")
    can_train = network.head is not None or model.get_output_embeddings() is None
    if ids and not can_train:
        raise InputError(f"The output head of {network.source} cannot train by the row. Set model.lora_rank=0.")

    notes = []
    with zero.GatheredParameters(_vocabulary_weights(network)):
        if untrained := world.on_main(lambda: untrained_among(model, candidates) if candidates else []):
            more = f" and {len(untrained) - _MAX_LISTED} more" if len(untrained) > _MAX_LISTED else ""
            names = ", ".join(tokenizer.convert_ids_to_tokens(untrained[:_MAX_LISTED]))
            found = f"The embeddings of {names}{more} are untrained"
            if finds_untrained and can_train:
                ids.update(untrained)
                notes.append(f"{found}, so their rows train beside the adapter.")
            elif finds_untrained:
                raise InputError(
                    f"{found}, and the output head of {network.source} cannot train by the row. So LoRA cannot teach "
                    "it to write such a token. Set model.lora_rank=0."
                )
            else:
                notes.append(f"{found}. With model.train_token_rows=false, LoRA cannot teach the model to write them.")
        if ids:
            network.lora.trainable_token_indices = add_token_rows(model, sorted(ids), world.device)
    return notes


def _vocabulary_weights(network: Network) -> list[nn.Parameter]:
    layers = vocabulary_layers(network.model)
    return list(dict.fromkeys(table for layer in layers for table in layer.parameters(recurse=False)))
