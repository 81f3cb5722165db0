"""Policy optimisation against a reward: PPO (Schulman et al., 2017) and, by its settings, GRPO and its kin."""

from dsrlhf.config.stages import PPOSettings
from dsrlhf.engine.export import export
from dsrlhf.rl import metrics
from dsrlhf.rl.experience import make_experience
from dsrlhf.rl.setup import build_parts
from dsrlhf.runs.loop import Loop
from dsrlhf.trainers.evaluating import Evaluator
from dsrlhf.trainers.prompts import load_prompts
from dsrlhf.trainers.stage import Stage

HEADLINE = {
    "critic/score/mean": "score",
    "kl/per_sequence": "KL",
    "response_length/mean": "length",
    "val/score": "val score",
}


def train(settings: PPOSettings, stage: Stage) -> None:
    run = stage.run
    prompts = load_prompts(
        stage, settings.rollout.max_new_tokens, settings.data.max_prompt_length, settings.data.overlong
    )
    rl = build_parts(settings, prompts, stage.models, stage.inputs.programs, run)
    loop = Loop(run, rl.engines, len(prompts.train), rl.state)

    def train_step(step: int) -> int:
        guard = loop.interventions

        # Run the policy.
        rl.source.take_weights(version=step - 1)
        sampled = rl.source.rollout(step)
        run.save_responses("rollouts", step, metrics.response_rows(sampled))
        rollout = sampled.to_train_on()

        # Reward each action. The guard reads these metrics even if an update diverges.
        kl_coefs = rl.kl.at(step, guard)
        log_probs = rl.log_probs(rollout, step, kl_coefs)
        rewards = rl.rewards(rollout, log_probs, kl_coefs.penalty)
        run.record(metrics.score_metrics(sampled, run.world) | metrics.batch_metrics(rollout, rewards))
        run.record(metrics.kl_metrics(log_probs, rollout.mask) | kl_coefs.metrics)
        if prompts.by_source:
            run.record(metrics.source_scores("", sampled))
        loop.stop_point()

        # Fit the critic, and estimate advantages from the values that it had before.
        values = rl.critic.update(rollout, rewards, step, guard.critic_lr) if rl.critic else None
        experience = make_experience(rollout, log_probs, rewards, values, settings.algorithm, run)
        run.add_advantages(step, metrics.response_rows(sampled, experience.advantages))

        # Optimise the surrogate.
        if step > settings.trainer.critic_warmup:
            log_probs = rl.actor.update(experience, step, kl_coefs.loss, guard.actor_lr)
        run.record(metrics.kl_metrics(log_probs, rollout.mask) | metrics.gap_metrics(log_probs, rollout.mask))
        rl.kl.adapt(log_probs, rollout.mask)
        return sum(map(len, rollout.sequences))

    evaluator = Evaluator(settings.eval, stage, rl.generator, settings.rollout.stop) if settings.eval_parts() else None
    loop.train(prompts.total_steps, train_step, rl.validation, evaluator.when_due(prompts.order) if evaluator else None)
    rl.actor.engine.network.set_stop_tokens(stage.source.chat.stop_ids)
    export(rl.actor.engine, settings.output_dir, settings.trainer.export_merged)
    rl.validation.show_replies()
    run.summarise()
