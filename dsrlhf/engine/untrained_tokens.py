"""Finds the tokens that a LoRA run is to learn but that the model has no embeddings of its own for."""

from collections.abc import Collection

from deepspeed import zero

from dsrlhf.engine.world import World
from dsrlhf.models.network import Network
from dsrlhf.models.token_rows import add_token_rows, untrained_among, vocabulary_layers

_NAMED = 8


def train_untrained_tokens(network: Network, targets: Collection[int], world: World, allowed: bool) -> list[str]:
    """Collective, before DeepSpeed wraps the network. Returns what to tell the user."""
    tokenizer, model = network.source.chat.tokenizer, network.model
    added = tokenizer.added_tokens_decoder.keys() & set(targets)
    if not added:
        return []
    weights = list(dict.fromkeys(layer.weight for layer in vocabulary_layers(model)))
    with zero.GatheredParameters(weights):
        ids = world.on_main(lambda: untrained_among(model, added))
        if not ids:
            return []
        more = f" and {len(ids) - _NAMED} more" if len(ids) > _NAMED else ""
        found = f"The embeddings of {', '.join(tokenizer.convert_ids_to_tokens(ids[:_NAMED]))}{more} are untrained"
        if not allowed or network.head is None:
            fix = "model.lora_rank=0" if allowed else "model.train_token_rows=true in a new run"
            return [f"Warning: {found}, and LoRA cannot teach the model to write such a token. Set {fix}."]
        network.lora.trainable_token_indices = add_token_rows(model, ids, world.device)
    return [f"{found}, so their rows train beside the adapter."]
