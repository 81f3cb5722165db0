"""PPO from its definition, one sequence and one token at a time. Nothing here imports dsrlhf."""

from statistics import fmean
from types import SimpleNamespace

import numpy as np
import torch
from transformers import AutoTokenizer

from tests.helpers.plain import OPTIM, Trained, load, optim_settings, sample, score

STEPS, N, MINI_BATCH, EPOCHS, NEW_TOKENS, WARMUP = 3, 2, 3, 2, 8, 1
TEMPERATURE, GAMMA, LAM, ENTROPY, PENALTY, VF_COEF, VALUE_CLIP = 0.7, 0.97, 0.9, 0.01, 0.5, 0.5, 0.05
KL_COEF, TARGET_KL, HORIZON, CLIP, SCORE_CLIP = 0.2, 0.001, 20, 0.05, 1.0
SETTINGS = {
    **optim_settings("actor.optim"),
    **optim_settings("critic.optim"),
    "trainer.max_steps": STEPS,
    "trainer.critic_warmup": WARMUP,
    "rollout.n": N,
    "rollout.max_new_tokens": NEW_TOKENS,
    "rollout.temperature": TEMPERATURE,
    "actor.ppo_mini_batch_size": MINI_BATCH,
    "actor.ppo_epochs": EPOCHS,
    "actor.entropy_coeff": ENTROPY,
    "actor.clip_ratio": CLIP,
    "critic.vf_coef": VF_COEF,
    "critic.cliprange_value": VALUE_CLIP,
    "reward.missing_eos_penalty": PENALTY,
    "reward.clip": SCORE_CLIP,
    "algorithm.gamma": GAMMA,
    "algorithm.lam": LAM,
    "algorithm.kl_ctrl.type": "adaptive",
    "algorithm.kl_ctrl.kl_coef": KL_COEF,
    "algorithm.kl_ctrl.target_kl": TARGET_KL,
    "algorithm.kl_ctrl.horizon": HORIZON,
}


def ppo(
    policy_path, reward_path, prompts, rank=0, mini_batch=MINI_BATCH, epochs=EPOCHS, auto=False, new_tokens=NEW_TOKENS
):
    """`auto` is algorithm.lam=auto, with the critic that comes with it."""
    tokenizer, reference, reward = (
        AutoTokenizer.from_pretrained(policy_path),
        load(policy_path),
        load(reward_path, True),
    )
    actor, critic = Trained(load(policy_path), rank), Trained(load(reward_path, True), rank, True)
    stops = [tokenizer.convert_tokens_to_ids("<|im_end|>"), *reference.generation_config.eos_token_id]
    mean, std = reward.config.dsrlhf_score["mean"], reward.config.dsrlhf_score["std"]

    def distribution(model, s):
        logits = model(input_ids=torch.tensor([s.prompt + s.reply])).logits[0, len(s.prompt) - 1 : -1]
        return torch.distributions.Categorical(logits=logits / TEMPERATURE)

    def log_probs(model, s):
        return distribution(model, s).log_prob(torch.tensor(s.reply))

    scorer, fit = critic.model.get_base_model() if rank else critic.model, SimpleNamespace(gain=1, offset=0)

    def hidden(s):
        return scorer.base_model(input_ids=torch.tensor([s.prompt + s.reply]))[0][0, len(s.prompt) - 1 : -1]

    def values(s):
        return (fit.gain * scorer.score(hidden(s))[:, 0] - mean) / std + fit.offset

    def discounted(terms, factor):
        return torch.stack([sum(factor**k * term for k, term in enumerate(terms[t:])) for t in range(len(terms))])

    @torch.no_grad()
    def calibrate(batch):
        returns = torch.cat([discounted(s.rewards, GAMMA) for s in batch])
        slope = np.clip(np.polyfit(torch.cat([values(s) for s in batch]), returns, 1)[0], 0, 1)
        step = OPTIM["lr"] * torch.cat([hidden(s) for s in batch]).abs().sum(1).mean().item() / std
        fit.gain = min(1, max(returns.std().item(), 0.5) / 2 / step)
        for weight in scorer.score.parameters():
            weight *= slope / fit.gain
        fit.offset = (returns - torch.cat([values(s) for s in batch])).mean().item()
        actor.calibration = slope, fit.gain

    beta, actor.texts = KL_COEF, []
    for step in range(1, STEPS + 1):
        batch = []
        for index, messages in enumerate(p for p in prompts for _ in range(N)):
            s = SimpleNamespace(group=index // N)
            s.prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            s.reply = sample(actor.model, s.prompt, (0, 1, step, index), TEMPERATURE, new_tokens, stops)
            finished = s.reply[-1] in stops
            text = tokenizer.decode(s.reply[:-1] if finished else s.reply)
            actor.texts.append(text)
            with torch.no_grad():
                raw = score(reward, tokenizer, [*messages, {"role": "assistant", "content": text.removeprefix(" ")}])
                s.score = min(max((raw.item() - mean) / std, -SCORE_CLIP), SCORE_CLIP)
                s.old = log_probs(actor.model, s)
                s.kl = s.old - log_probs(reference, s)
            s.rewards = -beta * s.kl
            s.rewards[-1] += s.score - (0 if finished else PENALTY)
            batch.append(s)
        if auto and step == 1:
            calibrate(batch)
        lam = max(0.95, 1 - 0.5 / fmean(len(s.reply) for s in batch)) if auto else LAM
        for s in batch:
            s.values = values(s).detach()
            deltas = s.rewards + GAMMA * torch.cat([s.values[1:], torch.zeros(1)]) - s.values
            s.advantages = discounted(deltas, GAMMA * lam)
            s.returns = discounted(s.rewards, GAMMA) if auto else s.advantages + s.values
        every = torch.cat([s.advantages for s in batch])
        log = {
            "critic/score/mean": fmean(s.score for s in batch),
            "critic/rewards/mean": fmean(s.rewards.sum().item() for s in batch),
            "kl/per_token": torch.cat([s.kl for s in batch]).mean().item(),
            "kl/per_sequence": fmean(s.kl.sum().item() for s in batch),
            "kl/coef": beta,
            "gae/lam": lam,
            "response_length/mean": fmean(len(s.reply) for s in batch),
        }
        beta *= 1 + np.clip(fmean(s.kl.mean().item() for s in batch) / TARGET_KL - 1, -0.2, 0.2) * len(batch) / HORIZON

        updates = []
        for epoch in range(epochs):
            order = (
                np.random.default_rng([0, step - 1, epoch]).permutation(len(prompts)) if epoch else range(len(prompts))
            )
            for start in range(0, len(prompts), mini_batch):
                mini = [s for s in batch if s.group in order[start : start + mini_batch]]
                old_values, returns, old, advantages = (
                    torch.cat([getattr(s, name) for s in mini]) for name in ("values", "returns", "old", "advantages")
                )
                new = torch.cat([values(s) for s in mini])
                near = old_values + (new - old_values).clamp(-VALUE_CLIP, VALUE_CLIP)
                loss = torch.max((new - returns) ** 2, (near - returns) ** 2).mean() / 2
                updates.append({"critic/vf_loss": loss.item(), "critic/grad_norm": critic.step(VF_COEF * loss)})
                if step <= WARMUP:
                    continue
                advantages = (advantages - every.mean()) / every.std()
                new = torch.cat([log_probs(actor.model, s) for s in mini])
                ratio = (new - old).exp()
                gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
                loss = -torch.where(advantages < 0, torch.max(gain, 3 * advantages), gain).mean()
                entropy = torch.cat([distribution(actor.model, s).entropy() for s in mini]).mean()
                updates[-1] |= {
                    "actor/pg_loss": loss.item(),
                    "actor/entropy": entropy.item(),
                    "actor/ppo_kl": (old - new).mean().item(),
                    "actor/grad_norm": actor.step(loss - ENTROPY * entropy),
                }
        actor.log.append(log | {name: fmean(update[name] for update in updates) for name in updates[0]})
    return actor.finish()
