"""Brings every rank's episodes to all. Ids and log-probs travel as tensors, and only the text is pickled."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dsrlhf.data.tokens import Tokens
from dsrlhf.engine.world import World
from dsrlhf.rl.types import Episode

_NO_TOKENS = Tokens.of([])


def gather_episodes(world: World, mine: Sequence[Episode]) -> list[Episode]:
    """Collective. In rank order."""
    if world.size == 1:
        return list(mine)
    texts = [episode for share in world.gather([_text_of(episode) for episode in mine]) for episode in share]
    integers = world.gather_rows([row for episode in mine for row in _integers_of(episode)], torch.int32)
    log_probs = world.gather_rows([torch.tensor(episode.sampler_log_probs) for episode in mine], torch.float32)
    parts = zip(texts, integers[0::3], integers[1::3], integers[2::3], log_probs, strict=True)
    return [_put_together(*of_episode) for of_episode in parts]


def _text_of(episode: Episode) -> Episode:
    turns = [replace(turn, completion=replace(turn.completion, ids=[], log_probs=[])) for turn in episode.turns]
    return replace(episode, prompt=replace(episode.prompt, tokens=_NO_TOKENS), turns=turns, tokens=_NO_TOKENS)


def _integers_of(episode: Episode) -> list[Tensor]:
    """Its ids, its action mask, and the lengths of its prompt and of each reply."""
    lengths = [len(episode.prompt.tokens), *(len(turn.completion.ids) for turn in episode.turns)]
    rows = (episode.tokens.ids, episode.tokens.loss_mask, lengths)
    return [torch.tensor(row, dtype=torch.int32) for row in rows]


def _put_together(text: Episode, ids: Tensor, is_action: Tensor, lengths: Tensor, log_probs: Tensor) -> Episode:
    tokens = Tokens(ids.numpy(), is_action.bool().numpy())
    prompt_length, *reply_lengths = lengths.tolist()
    actions = ids[is_action.bool()]
    replies = zip(text.turns, actions.split(reply_lengths), log_probs.split(reply_lengths), strict=True)
    turns = [
        replace(turn, completion=replace(turn.completion, ids=own_ids.tolist(), log_probs=own_log_probs.tolist()))
        for turn, own_ids, own_log_probs in replies
    ]
    return replace(text, prompt=replace(text.prompt, tokens=tokens.first(prompt_length)), turns=turns, tokens=tokens)
