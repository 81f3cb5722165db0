"""PPO's critic-free relatives and DPO from their papers, one sequence at a time. Nothing here imports dsrlhf."""

from statistics import fmean, stdev
from types import SimpleNamespace

import torch
from transformers import AutoTokenizer

from tests.helpers.plain import Trained, chatml_ids, load, optim_settings, sample

STEPS, N, NEW_TOKENS, MINI_BATCH = 3, 3, 8, 3
REWARD = "def reward(responses): return [float(len(text) % 3 == 0) for text in responses]"
SHARED = {
    **optim_settings("actor.optim"),
    "rollout.n": N,
    "rollout.max_new_tokens": NEW_TOKENS,
    "actor.ppo_mini_batch_size": MINI_BATCH,
    "actor.clip_ratio_low": 0.01,
    "actor.clip_ratio_high": 0.02,
    "guard.enabled": False,
}
VARIANTS = {
    "grpo": {
        "algorithm.adv_estimator": "grpo",
        "actor.kl_loss_coef": 0.5,
        "actor.loss_agg_mode": "seq-mean-token-mean",
    },
    "grpo-undivided": {
        "algorithm.adv_estimator": "grpo",
        "algorithm.norm_adv_by_std_in_grpo": False,
        "actor.loss_agg_mode": "seq-mean-token-sum",
        "actor.kl_loss_coef": 0.1,
        "actor.kl_loss_final_coef": 0.9,
        "actor.kl_loss_type": "k3+",
    },
    "rloo": {"algorithm.adv_estimator": "rloo", "algorithm.kl_ctrl.kl_coef": 0.1, "algorithm.kl_ctrl.final_coef": 0.9},
    "reinforce++": {
        "algorithm.adv_estimator": "reinforce_plus_plus",
        "algorithm.gamma": 0.9,
        "algorithm.kl_ctrl.kl_coef": 0.5,
    },
    "dapo": {
        "algorithm.adv_estimator": "grpo",
        "actor.use_kl_loss": False,
        "algorithm.filter_groups.max_num_gen_batches": 1,
        "reward.overlong_buffer": 4,
        "reward.overlong_penalty": 0.5,
    },
    "gspo": {
        "algorithm.adv_estimator": "grpo",
        "actor.loss_mode": "gspo",
        "actor.use_kl_loss": False,
        "actor.clip_ratio_low": 3e-4,
        "actor.clip_ratio_high": 4e-4,
    },
    "cispo": {"algorithm.adv_estimator": "grpo", "actor.loss_mode": "cispo", "actor.use_kl_loss": False},
    "reinforce++baseline": {
        "algorithm.adv_estimator": "reinforce_plus_plus_baseline",
        "algorithm.kl_ctrl.kl_coef": 0.5,
    },
}


def _log_probs(model, prompt, reply):
    logits = model(input_ids=torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(reply)), reply]


def _set_advantages(name, groups):
    for group in groups:
        totals = [s.rewards.sum().item() for s in group]
        for place, s in enumerate(group):
            if name == "reinforce++":
                steps = range(len(s.reply))
                s.advantage = torch.stack([sum(0.9 ** (k - t) * s.rewards[k] for k in steps[t:]) for t in steps])
            elif name == "reinforce++baseline":
                s.advantage = torch.full([len(s.reply)], totals[place] - fmean(totals))
            elif name == "rloo":
                s.advantage = totals[place] - fmean(totals[:place] + totals[place + 1 :])
            else:
                s.advantage = (totals[place] - fmean(totals)) / (
                    1 if name == "grpo-undivided" else stdev(totals) + 1e-6
                )
    if name.startswith("reinforce++"):
        every = torch.cat([s.advantage for group in groups for s in group])
        for s in (s for group in groups for s in group):
            s.advantage = (s.advantage - every.mean()) / every.std()


def _loss(name, model, batch, moving_coef):
    rows, band = [], (0.9997, 1.0004) if name == "gspo" else (0.99, 1.02)
    for s in batch:
        new = _log_probs(model, s.prompt, s.reply)
        ratio = (new - s.old).mean(0, keepdim=True).exp() if name == "gspo" else (new - s.old).exp()
        loss = -torch.min(ratio * s.advantage, ratio.clamp(*band) * s.advantage)
        if name != "gspo":
            loss = torch.where(torch.as_tensor(s.advantage) < 0, loss.clamp(max=-3 * s.advantage), loss)
        if name == "cispo":
            loss = -ratio.detach().clamp(*band) * s.advantage * new
        if name == "grpo":
            loss = loss + 0.5 * ((s.reference - new).exp() - (s.reference - new) - 1)
        if name == "grpo-undivided":
            loss = loss + moving_coef * (new - s.reference) ** 2 / 2
        rows.append(loss)
    if name in ("grpo", "gspo", "grpo-undivided"):
        return sum(row.sum() if name == "grpo-undivided" else row.mean() for row in rows) / len(rows)
    return torch.cat(rows).mean()


def critic_free(name, path, prompts, rank=0, reference_path=None, mini_batch=MINI_BATCH):
    tokenizer, reference, actor = (
        AutoTokenizer.from_pretrained(path),
        load(reference_path or path),
        Trained(load(path), rank),
    )
    stops = [tokenizer.convert_tokens_to_ids("<|im_end|>"), *load(path).generation_config.eos_token_id]
    actor.texts = []
    for step, moving_coef in zip(range(1, STEPS + 1), (0.1, 0.5, 0.9), strict=True):
        groups = [[] for _ in prompts]
        for index in range(N * len(prompts)):
            s = SimpleNamespace()
            s.prompt = tokenizer.apply_chat_template(prompts[index // N], add_generation_prompt=True)["input_ids"]
            s.reply = sample(actor.model, s.prompt, (0, 1, step, index), 1, NEW_TOKENS, stops)
            actor.texts.append(tokenizer.decode(s.reply[:-1] if s.reply[-1] in stops else s.reply))
            s.score = float(len(actor.texts[-1]) % 3 == 0)
            with torch.no_grad():
                s.old, s.reference = (_log_probs(model, s.prompt, s.reply) for model in (actor.model, reference))
            s.rewards = -{"rloo": moving_coef, "reinforce++": 0.5, "reinforce++baseline": 0.5}.get(name, 0) * (
                s.old - s.reference
            )
            s.rewards[-1] += s.score - (name == "dapo") * 0.5 * max(0, len(s.reply) - 4) / 4
            groups[index // N].append(s)
        log = {"critic/score/mean": fmean(s.score for group in groups for s in group)}
        if name == "dapo":
            groups = [group for group in groups if 0 < sum(s.score for s in group) < N]
            log["rollout/kept_prompts"] = len(groups)
        _set_advantages(name, groups)
        minis = [
            [s for group in groups[at : at + mini_batch] for s in group] for at in range(0, len(groups), mini_batch)
        ]
        norms = [actor.step(_loss(name, actor.model, mini, moving_coef)) for mini in minis]
        actor.log.append(log | {"actor/grad_norm": fmean(norms)})
    return actor.finish()


def dpo(path, pairs, rank=0, beta=0.3, reference_path=None):
    tokenizer, reference, trained = (
        AutoTokenizer.from_pretrained(path),
        load(reference_path or path),
        Trained(load(path), rank),
    )

    def log_ratio(prompt, reply):
        ids = chatml_ids(tokenizer, prompt + reply)[0].tolist()[:-1]  # up to the end of the turn
        start = len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])
        ours, theirs = (_log_probs(model, ids[:start], ids[start:]).sum() for model in (trained.model, reference))
        return ours - theirs.detach()

    def loss_of(rows):
        chosen, rejected = (
            torch.stack([log_ratio(r["prompt"], r[side]) for r in rows]) for side in ("chosen", "rejected")
        )
        return -torch.sigmoid(beta * (chosen - rejected)).log().mean()

    for _ in range(STEPS):
        loss = loss_of(pairs)
        trained.log.append({"train/loss": loss.item(), "train/grad_norm": trained.step(loss)})
    trained.log[-1]["val/loss"] = loss_of(pairs[:3]).item()
    return trained.finish()
