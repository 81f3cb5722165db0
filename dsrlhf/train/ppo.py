"""Policy optimisation against a reward: PPO (Schulman et al., 2017) and, by its settings, GRPO and its kin."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from dsrlhf.config.stages import PPOSettings
from dsrlhf.engine.engine import Engine
from dsrlhf.engine.export import export
from dsrlhf.envs.starting import started_envs
from dsrlhf.errors import InputError
from dsrlhf.rewards.assembly import Assembly
from dsrlhf.rl import metrics
from dsrlhf.rl.correction import Correction
from dsrlhf.rl.critic import Critic
from dsrlhf.rl.episode import Envs
from dsrlhf.rl.experience import make_experience
from dsrlhf.rl.log_probs import LogProbPasses, plan_step
from dsrlhf.rl.roles import Roles, load_roles
from dsrlhf.rl.rollouts import RolloutQueue
from dsrlhf.rl.scoring import Scoring, VerlManager, sample_of, trainer_state
from dsrlhf.rl.token_rewards import KLControl, action_rewards, length_penalties, trajectory_rewards
from dsrlhf.rl.types import Prompts, Rollout
from dsrlhf.rl.update import Actor
from dsrlhf.rl.validation import Validation
from dsrlhf.run.checkpoints import Stateful
from dsrlhf.run.console import Column, Headline
from dsrlhf.run.loop import Loop
from dsrlhf.run.run import Run
from dsrlhf.sampling.builtin import BuiltinSampler
from dsrlhf.sampling.generator import Generator, GeneratorLoader, LengthLimits
from dsrlhf.train.evaluating import Evaluator
from dsrlhf.train.prompts import load_prompts
from dsrlhf.train.stage import Stage, training_plan

HEADLINE = Headline(
    training=[
        Column("critic/score/mean", "score"),
        Column("kl/per_token", "KL/token", ".4f"),
        Column("teacher/kl_per_token", "teacher KL"),
        Column("actor/entropy", "entropy"),
        Column("actor/grad_norm", "grad norm"),
        Column("actor/lr", "lr", ".1e", 7),
        Column("response_length/mean", "length", ".1f"),
        Column("response_length/clip_ratio", "cut", ".0%", 4),
        Column("episode/tool_calls", "calls", ".2f", 5),
    ],
    validation=[
        Column("val/score", "val score"),
        Column("val/independent", "val independent"),
        Column("val/teacher_kl_per_token", "val teacher KL"),
    ],
    results=["critic/score/mean", "kl/per_token", "teacher/kl_per_token", "response_length/mean"],
)
_MANY_CUT = 0.25  # of a step's responses


def train(settings: PPOSettings, stage: Stage) -> None:
    run = stage.run
    models = stage.models
    envs = _start_envs(settings, stage)
    prompts = _load_prompts(settings, stage, envs)
    has_images = stage.source.has_images or bool(envs.user) or bool(settings.eval_parts())
    generator_loader = GeneratorLoader(
        settings.rollout, stage.source, settings.data.max_length, stage.setup, has_images
    )
    roles = load_roles(settings, models, stage.inputs.reward_fns)
    generator = generator_loader.load(roles.actor, settings.output_dir, models.at_end, run.console.say)
    scoring = _scoring(settings, roles, envs, prompts)
    queue = _start_queue(settings, stage, prompts, generator, envs, scoring, roles)

    # With an environment, timing decides which replies share a batch, and so the last bits of the sampler's log-probs.
    # In fp32 those bits are all that there is to correct, so they are kept out of the update.
    in_fp32 = stage.setup.dtype == torch.float32
    ignores_gap = in_fp32 and bool(envs.user) and not settings.rollout.asks_for_correction
    sampler_is_exact = in_fp32 and not envs.user and isinstance(generator.sampler, BuiltinSampler)
    correction = Correction(settings.rollout, "old_log_probs" in settings.actor.loss.needs, ignores_gap)
    kl = KLControl(settings.algorithm, settings.actor, prompts.total_steps, settings.has_reference)
    passes = LogProbPasses(roles.actor, roles.reference, roles.teacher, settings.rollout, run)
    critic = Critic(roles.critic, settings, run) if roles.critic else None
    actor = Actor(roles.actor, settings, correction, roles.teacher, run)

    engines: dict[str, Engine[Any]] = {"actor": roles.actor}
    state: dict[str, Stateful] = {"kl": kl.controller}
    if roles.critic:
        engines["critic"] = roles.critic.engine
        state["critic"] = roles.critic
    loop = Loop(run, engines, len(prompts.train), state, files=[queue])
    run.console.say(
        training_plan(settings, engines, prompts.total_steps, len(prompts.order.batch(prompts.order.first_step)))
    )

    def train_step(step: int) -> int:
        guard = loop.interventions

        # Run the policy.
        sampled = queue.get(step, guard)
        run.save_responses("rollouts", step, metrics.response_rows(sampled, has_env=bool(envs.user)))
        rollout = sampled.to_train_on()

        # Reward each action.
        kl_coefs = kl.at(step, guard)
        plan = plan_step(settings, step, rollout, kl_coefs.penalty, sampler_is_exact)
        log_probs = passes(rollout, plan)
        penalties = length_penalties(rollout, settings.reward, settings.rollout.max_new_tokens)
        is_masked = rollout.for_actions(rollout.unfinished & settings.actor.mask_truncated_completions)
        rewards = action_rewards(rollout, penalties, kl.estimate(log_probs).masked_fill(is_masked, 0), kl_coefs.penalty)
        by_trajectory = trajectory_rewards(rollout, rewards, penalties)
        run.record(metrics.score_metrics(sampled, run.world) if scoring.gives_scores else {})
        run.record(metrics.batch_metrics(rollout, rewards) | kl_coefs.metrics)
        if prompts.by_source and scoring.gives_scores:
            run.record(metrics.source_scores("", sampled))
        if envs.user:
            run.record(metrics.episode_metrics(sampled))
        _warn_of_cut_responses(rollout, settings, run)
        loop.stop_point()

        try:
            # Fit the critic, and estimate advantages from the values that it had before.
            if settings.algorithm.skip_rejected:
                rollout = correction.without_rejected(rollout, log_probs)
            values = (
                critic.update(rollout, by_trajectory, step, guard.critic_lr, plan.infers_values) if critic else None
            )
            experience = make_experience(
                rollout, log_probs, rewards, by_trajectory, values, settings.algorithm, roles.teacher, run
            )
            run.add_advantages(step, metrics.response_rows(sampled, experience.advantages, bool(envs.user)))

            # Optimise the surrogate.
            if plan.updates_actor:
                log_probs = actor.update(experience, step, kl_coefs.loss, guard.actor_lr)
                passes.check_sampler(rollout, log_probs)
        finally:  # the guard reads the KL even if an update diverges
            run.record(metrics.kl_metrics(rollout, log_probs))
        run.record(metrics.gap_metrics(rollout, log_probs))
        kl.adapt(rollout, log_probs)
        return sum(map(len, rollout.sequences))

    between_steps = replace(generator, wait_until_free=queue.wait_until_idle)
    validation = Validation(
        prompts.val,
        between_steps,
        envs,
        scoring,
        settings.rollout,
        settings.trainer.seed,
        roles.actor,
        roles.teacher,
        run,
    )
    evaluator = None
    if settings.eval_parts():
        evaluator = Evaluator(settings.eval, stage, between_steps, envs, settings.rollout.stop)
    loop.train(prompts.total_steps, train_step, validation, evaluator.when_due(prompts.order) if evaluator else None)
    roles.actor.network.set_stop_tokens(stage.source.chat.stop_ids)
    export(roles.actor, settings.output_dir, settings.trainer.export_merged)
    validation.show_replies()
    run.summarise()


def _start_envs(settings: PPOSettings, stage: Stage) -> Envs:
    limits = LengthLimits(stage.length_limit(), settings.rollout.max_new_tokens)
    user = stage.models.closing.enter_context(started_envs(settings.env, stage.run.console.say, stage.inputs.callables))
    if user is None:
        return Envs(stage.source.chat, limits)
    user.is_only_reward = not (settings.reward.training_parts() or settings.teacher.model)
    if user.is_only_reward and not user.description.gives_rewards:
        own = "let the agent return one" if settings.env.agent else "give env.factory's class a `get_reward`"
        raise InputError(f"Nothing gives a reward. Set reward.function or reward.rule, or {own}.")
    user.takes_snapshots = stage.inputs.reward_fns.reads_environments
    envs = Envs(stage.source.chat, limits, user)
    if settings.reward.verl_manager and not settings.env.verl_agent:
        raise InputError("reward.verl_manager reads verl's episodes. Set env.verl_agent, or remove it.")
    stage.run.console.say(f"Environment: {user.summary}")
    return envs


def _load_prompts(settings: PPOSettings, stage: Stage, envs: Envs) -> Prompts:
    data = settings.data
    prompts = load_prompts(stage, settings.rollout.max_new_tokens, data.max_prompt_length, data.overlong, envs.user)
    if (warmup := settings.trainer.critic_warmup) >= prompts.total_steps:
        raise InputError(
            f"trainer.critic_warmup={warmup} leaves the actor none of the {prompts.total_steps} steps. Lower it."
        )
    return prompts


def _scoring(settings: PPOSettings, roles: Roles, envs: Envs, prompts: Prompts) -> Scoring:
    manager = settings.reward.verl_manager
    verls = VerlManager(manager, envs.chat, settings.trainer.experiment_name) if manager else None
    return Scoring(
        reward=roles.reward,
        independent=roles.independent_reward,
        ramp_steps=settings.reward.ramp_steps or prompts.total_steps,
        has_judge=any(part.kind == "judge" for part in settings.reward_parts()),
        env_gives_rewards=bool(envs.user and envs.user.description.gives_rewards),
        sample_of=verls or partial(sample_of, chat=envs.chat),
        state_at=partial(trainer_state, prompts),
    )


def _start_queue(
    settings: PPOSettings,
    stage: Stage,
    prompts: Prompts,
    generator: Generator,
    envs: Envs,
    scoring: Scoring,
    roles: Roles,
) -> RolloutQueue:
    late_scoring = None
    if settings.rollout.max_staleness:
        # Its thread gets a copy of whatever makes a collective call, and the rewards that need no device.
        generator = replace(generator, world=stage.run.world.for_another_thread())
        parts = settings.reward.training_parts()
        early = [part for part in parts if not part.loads_weights]
        assembly = Assembly(early, stage.inputs.reward_fns.of(early), folder=settings.output_dir)
        reward = assembly.start(early, generator.world, stage.models.engine, say=lambda line: None)
        late_scoring = scoring if len(early) < len(parts) else None
        has_judge = any(part.kind == "judge" for part in early)
        scoring = replace(scoring, reward=reward, has_judge=has_judge, is_partial=late_scoring is not None)
    queue = RolloutQueue(settings, prompts, generator, envs, scoring, late_scoring, roles.actor, stage.run)
    stage.models.at_end(queue.close)
    return queue


def _warn_of_cut_responses(rollout: Rollout, settings: PPOSettings, run: Run) -> None:
    if (share := rollout.unfinished.float().mean().item()) >= _MANY_CUT:
        limits = f"rollout.max_new_tokens={settings.rollout.max_new_tokens}"
        if settings.env.is_set:
            limits += f" or data.max_length={settings.data.max_length}"
        run.say_once(
            "cut", f"Warning: {share:.0%} of the responses were cut at {limits}. Raise that if they need more."
        )
