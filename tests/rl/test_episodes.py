"""Episodes of several turns go through the step that plain prompts take."""

from unittest.mock import patch

import pytest
import torch
from transformers import AutoTokenizer

from dsrlhf.rl import source
from dsrlhf.rl.actor import Actor
from dsrlhf.rl.types import Observation
from tests.helpers import plain, running, tiny

OBSERVATION = [70, 80, 90]


class Asks:
    """Wants up to three replies, by the prompt's length, and pays 10 for each but the last."""

    def __init__(self, prompt):
        self.prompt, self.left = prompt, len(prompt.tokens) % 3

    def reset(self):
        return self.prompt

    def step(self, reply):
        self.left -= 1
        return (None, 0.0) if self.left < 0 else (Observation([tiny.user("more")], OBSERVATION), 10.0)


def test_only_sampled_tokens_are_trained_and_a_turns_reward_lands_on_it(ppo, files, reward_function, out):
    settings = ppo | reward_function("def reward(responses): return [1 for _ in responses]") | {"data.shuffle": False}
    settings |= {"algorithm.adv_estimator": "reinforce_plus_plus", "algorithm.normalize_advantages": False}
    with (
        patch.object(source, "SingleTurn", Asks),
        patch.object(Actor, "update", autospec=True, side_effect=Actor.update) as update,
    ):
        running.run("ppo", settings)
    experience = update.call_args.args[1]
    model, tokenizer = plain.load(files.policy), AutoTokenizer.from_pretrained(files.policy)
    stops = [4, *model.generation_config.eos_token_id]

    assert {len(episode.turns) for episode in experience.rollout.episodes} == {1, 2, 3}
    for index, (chat, episode) in enumerate(zip(tiny.PROMPTS, experience.rollout.episodes, strict=True)):
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        turns, actions, returns = 1 + len(ids) % 3, [], []
        for turn in range(turns):
            ids += OBSERVATION if turn else []
            reply = plain.sample(model, ids, (0, 1, 1, index, turn) if turn else (0, 1, 1, index), 1, 8, stops)
            actions += range(len(ids), len(ids) + len(reply))
            returns += [1 + 10 * (turns - 1 - turn)] * len(reply)
            ids += reply
        every = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        assert episode.tokens.ids.tolist() == ids
        assert episode.tokens.loss_mask.nonzero()[0].tolist() == actions
        assert [message["role"] for message in episode.messages] == ["user", "assistant"] * turns
        assert experience.advantages[index, : len(actions)].tolist() == returns
        log_probs = [every[at - 1, ids[at]].item() for at in actions]
        assert experience.log_probs.old[index, : len(actions)].tolist() == pytest.approx(log_probs, abs=1e-5)
        assert running.responses(out)[index]["score"] == returns[0]
