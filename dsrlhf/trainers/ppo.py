"""Policy optimisation against a reward: PPO and, by its settings, GRPO, RLOO, REINFORCE++, DAPO and GSPO."""

from collections.abc import Sequence
from functools import partial

from dsrlhf.config.stages import PPOSettings
from dsrlhf.data.examples import Prompt, prompt_example
from dsrlhf.engine.export import export
from dsrlhf.errors import InputError
from dsrlhf.rollout.start import start_sampler
from dsrlhf.runs.loop import Loop
from dsrlhf.trainers.evaluating import Evaluator
from dsrlhf.trainers.ppo_experience import Spared, estimate_advantages
from dsrlhf.trainers.ppo_kl import KLWeights
from dsrlhf.trainers.ppo_responses import Responder
from dsrlhf.trainers.ppo_roles import start_roles
from dsrlhf.trainers.ppo_sampling import sample_and_score
from dsrlhf.trainers.ppo_scored import Scored, show_replies
from dsrlhf.trainers.ppo_update import train_actor, train_critic
from dsrlhf.trainers.stage import Stage

HEADLINE = {
    "critic/score/mean": "score",
    "kl/per_sequence": "KL",
    "response_length/mean": "length",
    "val/score": "val score",
}


def train(settings: PPOSettings, stage: Stage) -> None:
    run, warmup = stage.run, settings.trainer.critic_warmup
    train_set, val_set = _load_prompts(settings, stage)
    order, total_steps = stage.batch_order(len(train_set))
    if warmup >= total_steps:
        raise InputError(f"trainer.critic_warmup={warmup} leaves the actor none of the {total_steps} steps. Lower it.")
    roles = start_roles(settings, stage)
    sampler, weights = start_sampler(settings, roles.actor, stage.at_end, run.console.say)
    responder = Responder(settings, roles, sampler, run, weights)
    kl = KLWeights(settings, total_steps)
    loop = Loop(run, roles.in_training, len(train_set), {"kl": kl.controller})

    def train_step(step: int) -> int:
        steer = loop.interventions
        scored = sample_and_score(responder, train_set, order, step)
        run.save_responses("rollouts", step, scored.rows())

        rollout, scores = scored.to_train_on()
        kl_coefs = kl.at(step, steer)
        spared = Spared.at(rollout, kl_coefs.penalty, roles, sampler, settings)
        experience = estimate_advantages(rollout, scores, kl_coefs.penalty, roles, settings, run, spared)
        figures = scored.training_metrics() | kl_coefs.metrics
        run.record(experience.metrics() | figures)  # for the guard, should an update diverge
        loop.stop_point()

        if roles.critic:
            with loop.updating("critic"):
                run.record({"critic/lr": roles.critic.engine.set_lr(step, total_steps, steer.critic_lr)})
                experience, metrics = train_critic(experience, roles, settings)
            run.record(experience.metrics() | figures | metrics)
        if step > warmup:
            with loop.updating("actor"):
                run.record({"actor/lr": roles.actor.set_lr(step - warmup, total_steps - warmup, steer.actor_lr)})
                experience, metrics = train_actor(experience, roles, settings, kl_coefs.loss)
            run.record(experience.metrics() | figures | metrics)
        kl.controller.update(experience.kl, rollout.mask)
        return sum(map(len, rollout.sequences))

    shown: dict[int, Scored] = {}

    def validate(step: int) -> dict[str, float]:
        scored = responder.validate(val_set, step)
        if step in (0, total_steps):
            shown[step] = scored
        return responder.rated(scored, "val").validation_metrics()

    evaluate = Evaluator(settings.eval, stage, responder.speaker).when_due(order) if settings.eval_parts() else None
    loop.train(total_steps, train_step, validate, evaluate)
    roles.actor.network.set_stop_tokens(stage.source.chat.stop_ids)
    export(roles.actor, settings.output_dir, settings.trainer.export_merged)
    if len(shown) == 2 and not run.ending:
        show_replies(run.console, shown[0], shown[total_steps])
    run.summarise()


def _load_prompts(settings: PPOSettings, stage: Stage) -> tuple[Sequence[Prompt], list[Prompt]]:
    limit, new_tokens = stage.length_limit(), settings.rollout.max_new_tokens
    if new_tokens >= limit:
        raise InputError(
            f"rollout.max_new_tokens={new_tokens} leaves no room for a prompt in {limit} tokens. Lower it."
        )

    prompt_limit = min(limit - new_tokens, settings.data.max_prompt_length or limit)

    def load(key: str) -> Sequence[Prompt]:
        columns = stage.inputs.programs.of(settings.reward_parts(key)).columns
        convert = partial(prompt_example, chat=stage.source.chat, limit=prompt_limit, columns=columns)
        return stage.examples(key, convert)

    return load("data.train_files"), list(load("data.val_files"))
