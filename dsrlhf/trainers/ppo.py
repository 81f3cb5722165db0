"""Proximal policy optimisation against a reward, with a KL penalty towards the starting model."""

import torch

from dsrlhf.algorithms.kl import KLController
from dsrlhf.config.stages import PPOSettings
from dsrlhf.data.examples import Dropped, Kept, Prompt, prompt_example
from dsrlhf.data.tables import Row
from dsrlhf.engine.export import export
from dsrlhf.errors import InputError
from dsrlhf.rewards.gsm8k import expected_answer
from dsrlhf.rewards.reward import GROUND_TRUTH_COLUMNS
from dsrlhf.rollout.builtin import BuiltinSampler
from dsrlhf.trainers.ppo_responses import Responder, show_replies
from dsrlhf.trainers.ppo_roles import start_roles
from dsrlhf.trainers.ppo_update import estimate_advantages, update_actor, update_critic
from dsrlhf.trainers.stage import Stage

HEADLINE = {
    "critic/score/mean": "score",
    "kl/per_sequence": "KL",
    "response_length/mean": "length",
    "val/score": "val score",
}


def train(settings: PPOSettings, stage: Stage) -> None:
    run, control, warmup = stage.run, settings.algorithm.kl_ctrl, settings.trainer.critic_warmup
    train_set, val_set = _load_prompts(settings, stage)
    order, total_steps = stage.batch_order(len(train_set))
    if warmup >= total_steps:
        raise InputError(f"trainer.critic_warmup={warmup} leaves the actor none of the {total_steps} steps. Lower it.")
    roles = start_roles(settings, stage)
    responder = Responder(settings, roles, BuiltinSampler(roles.actor.network, stage.setup, settings.rollout), run)
    kl_control = KLController(control.kl_coef or 0.0, control.target_kl, control.horizon)

    before = after = responder.validate(val_set, 0) if val_set else None
    if before:
        run.record_start(before.validation_metrics())
    with run.training(total_steps) as steps:
        for step in steps:
            with run.timed("gen"):
                rollout = responder.generate([train_set[row] for row in order.batch(step)], step)
            with run.timed("reward"):
                scored = responder.score(rollout)
            run.save_responses("rollouts", step, scored.rows())

            scores = torch.tensor(scored.scores.total)
            experience = estimate_advantages(rollout, scores, kl_control.coef, roles, settings, run)
            metrics = experience.metrics() | scored.component_means() | {"kl/coef": kl_control.coef}
            kl_control.update(experience.kl, rollout.mask)

            with run.timed("update_critic"):
                metrics["critic/lr"] = roles.critic.engine.set_lr(step, total_steps)
                metrics |= update_critic(experience, roles, settings)
            if step > warmup:
                with run.timed("update_actor"):
                    metrics["actor/lr"] = roles.actor.set_lr(step - warmup, total_steps - warmup)
                    metrics |= update_actor(experience, roles, settings)

            if run.validation_due(step):
                with run.timed("testing"):
                    after = responder.validate(val_set, step)
                metrics |= after.validation_metrics()
            run.end_step(step, metrics, tokens=sum(map(len, rollout.sequences)))

    roles.actor.network.set_stop_tokens(stage.source.chat.stop_ids)
    export(roles.actor, settings.output_dir, settings.trainer.export_merged)
    if before and after:
        show_replies(run.console, before, after)
    run.summarise()


def _load_prompts(settings: PPOSettings, stage: Stage) -> tuple[list[Prompt], list[Prompt]]:
    limit, new_tokens = stage.length_limit(), settings.rollout.max_new_tokens
    if new_tokens >= limit:
        raise InputError(
            f"rollout.max_new_tokens={new_tokens} leaves no room for a prompt in {limit} tokens. Lower it."
        )
    columns = GROUND_TRUTH_COLUMNS if settings.reward.rule else frozenset()
    if stage.inputs.function:
        columns |= stage.inputs.function.columns

    def convert(row: Row) -> Kept[Prompt] | Dropped:
        if settings.reward.rule:
            expected_answer(row.values)  # a row that the rule cannot mark fails now, not hours in
        return prompt_example(row, stage.source.chat, limit - new_tokens, columns)

    return stage.examples("data.train_files", convert, columns), stage.examples("data.val_files", convert, columns)
