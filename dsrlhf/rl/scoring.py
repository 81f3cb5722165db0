"""From episodes to a rollout: what the run's rewards make of them."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from dsrlhf.algorithms.schedule import ramp
from dsrlhf.data.chat import ChatFormat
from dsrlhf.data.conversations import Message
from dsrlhf.data.image_tokens import without_images
from dsrlhf.data.template import with_calls_as_text
from dsrlhf.envs.protocol import Transcript
from dsrlhf.errors import InputError
from dsrlhf.rewards.llm_judge import TRUNCATED
from dsrlhf.rewards.reward import Reward, Sample, Scores, TrainerState, WeightedSum
from dsrlhf.rl.types import Episode, Prompts, Rollout
from dsrlhf.run.run import StepLog

HALFWAY = 0.5  # where weights move, scores under those of this point compare across steps


@dataclass(frozen=True)
class Scoring:
    reward: WeightedSum
    independent: Reward | None  # for validation only
    ramp_steps: int  # over which the weights move
    has_judge: bool
    env_gives_rewards: bool
    sample_of: Callable[[Episode], Sample]
    state_at: Callable[[int], TrainerState] = TrainerState  # once that many steps are done
    is_partial: bool = False  # whether further parts of the reward are added later

    def for_training(self, episodes: list[Episode], step: int, log: StepLog, known: Scores | None = None) -> Rollout:
        scored, failed = _whole_and_failed(episodes)
        steady = self.reward(self._samples(scored, step - 1), HALFWAY, known)
        rollout = Rollout(scored, self._with_env_rewards(steady, scored), failed=failed)
        if self.reward.final_weights:
            progress = ramp(0.0, 1.0, step, self.ramp_steps)
            log.record({f"reward_weight/{name}": weight for name, weight in self.reward.weights(progress).items()})
            scores = self._with_env_rewards(self.reward.weighed(steady, progress), scored)
            rollout = replace(rollout, scores=scores, steady=rollout.scores)
        return self._rated(rollout, "rollout", log)

    def completed(self, rollout: Rollout, step: int, log: StepLog) -> Rollout:
        """With the parts of the reward that it lacks."""
        return self.for_training([*rollout.episodes, *rollout.failed], step, log, known=rollout.scores)

    def for_validation(self, episodes: list[Episode], log: StepLog, step: int) -> Rollout:
        scored, failed = _whole_and_failed(episodes)
        samples = self._samples(scored, step)
        scores = self._with_env_rewards(self.reward(samples, HALFWAY), scored)
        independent = self.independent(samples) if self.independent else None
        return self._rated(Rollout(scored, scores, independent=independent, failed=failed), "val", log)

    @property
    def gives_scores(self) -> bool:
        """Distillation alone has none."""
        return bool(self.reward.parts) or self.env_gives_rewards

    def _samples(self, episodes: Sequence[Episode], steps_done: int) -> list[Sample]:
        state = self.state_at(steps_done)
        return [replace(self.sample_of(episode), state=state) for episode in episodes]

    def _with_env_rewards(self, scores: Scores, episodes: Sequence[Episode]) -> Scores:
        if self.env_gives_rewards or self.is_partial:  # something else gives a score where no function applies
            scores = _zero_where_unscored(scores)
        if not self.env_gives_rewards:
            return scores
        total = [score + episode.env_reward for score, episode in zip(scores.total, episodes, strict=True)]
        of_env: list[float | None] = [episode.env_reward for episode in episodes]
        return Scores(total, scores.components | {"env": of_env}, scores.extras)

    def _rated(self, rollout: Rollout, prefix: str, log: StepLog) -> Rollout:
        """Without the episodes to which no function applies, or for which a judge gave no verdict that can be read."""
        every = [scores for scores in (rollout.scores, rollout.independent) if scores]
        count = len(rollout.episodes)
        unscored = {row for scores in every for row in _unscored(scores)}
        rows = [row for row in range(count) if not any(math.isnan(scores.total[row]) for scores in every)]
        unreadable = count - len(rows) - len(unscored)
        truncated = _truncated_verdicts(rollout)
        if unreadable and not rows:
            raise InputError(
                f"None of the judge's {count} verdicts could be read, and {truncated} were cut short. See "
                "verdicts.jsonl; it must end with [[a rating]] within its judge_scale, or with what its judge_mode "
                "asks for. Raise its judge_max_tokens, or choose another judge."
            )
        if self.has_judge:
            log.record({f"{prefix}/unreadable_verdicts": 1 - (count - unreadable) / count})
            log.record({f"{prefix}/truncated_verdicts": truncated / count})
        if unscored:
            log.record({f"{prefix}/unscored_share": len(unscored) / count})
        if rows:
            return rollout.of_rows(rows)
        # A small batch may hold only rows that no function scores. Equal scores teach a group nothing, as in TRL.
        steady, independent = (each and _zero_where_unscored(each) for each in (rollout.steady, rollout.independent))
        return replace(rollout, scores=_zero_where_unscored(rollout.scores), steady=steady, independent=independent)


def trainer_state(prompts: Prompts, steps_done: int) -> TrainerState:
    per_epoch = prompts.order.steps_per_epoch
    epochs = math.ceil(prompts.total_steps / per_epoch)
    return TrainerState(steps_done, prompts.total_steps, steps_done / per_epoch, epochs)


def _unscored(scores: Scores) -> set[int]:
    """The rows to which no function applies. An unreadable verdict is NaN in its own part too."""

    def has_nan_part(row: int) -> bool:
        return any(math.isnan(values[row] or 0) for values in scores.components.values())

    return {row for row, total in enumerate(scores.total) if math.isnan(total) and not has_nan_part(row)}


def _zero_where_unscored(scores: Scores) -> Scores:
    unscored = _unscored(scores)
    return replace(scores, total=[0.0 if row in unscored else total for row, total in enumerate(scores.total)])


def _truncated_verdicts(rollout: Rollout) -> int:
    """How many episodes have a verdict that judge_max_tokens ended."""
    every = (scores.components for scores in (rollout.scores, rollout.independent) if scores)
    flags = [values for components in every for name, values in components.items() if name.endswith(f"/{TRUNCATED}")]
    return sum(any(row) for row in zip(*flags, strict=True))


def _whole_and_failed(episodes: Sequence[Episode]) -> tuple[list[Episode], list[Episode]]:
    return [episode for episode in episodes if not episode.error], [episode for episode in episodes if episode.error]


def sample_of(episode: Episode, chat: ChatFormat | None = None) -> Sample:
    """Its response is the episode's last reply. With `chat`, a lone reply is also decoded as TRL does it."""
    sample = replace(_texts_of(episode), group=episode.group, ids=episode.ids_after_prompt, snapshot=episode.snapshot)
    if chat and "prompt" in sample.columns and not sample.turns:  # a reward in TRL's form asks for that column
        return replace(sample, completion=_completion(episode, chat))
    return sample


def _completion(episode: Episode, chat: ChatFormat) -> str | list[Message]:
    """Without special tokens, and with the reasoning apart where the tokenizer knows how to find it."""
    tokenizer = chat.tokenizer
    ids = episode.ids_after_prompt
    text = str(tokenizer.decode(ids, skip_special_tokens=True))
    if isinstance(episode.prompt.columns["prompt"], str):
        return text
    if getattr(tokenizer, "response_template", None):
        with suppress(Exception):  # a response template is a program, and may raise anything
            parsed = tokenizer.parse_response(ids, prefix=without_images(episode.prompt.tokens.ids))
            content = (parsed.get("content") or "").removesuffix(tokenizer.eos_token or "")
            return [{"role": "assistant", **parsed, "content": content}]
    if len(reply := episode.messages[-1]) > 2:  # an environment has set its reasoning apart
        return [reply]
    return [{"role": "assistant", "content": text if chat.has_own_template else text.removeprefix(" ")}]


def _texts_of(episode: Episode) -> Sample:
    if episode.transcript:
        return _texts_of_agents(episode, episode.transcript)
    conversation = episode.prompt.conversation
    is_cut = episode.turns[-1].finish_reason == "length"
    if len(episode.turns) == 1 and not episode.calls:
        return Sample.of(episode.prompt, episode.response, is_cut)
    history = conversation.messages
    if history[-1]["role"] == "assistant":  # the first reply has gone on with it
        history = history[:-1]
    turns = episode.messages[len(history) :]
    replies = iter(episode.turns)
    texts = [next(replies).text if turn["role"] == "assistant" else turn["content"] for turn in turns]
    prompt = replace(conversation, messages=history)
    return Sample(
        prompt,
        episode.response,
        episode.prompt.columns,
        turns,
        episode.turns[-1].thinking_tag,
        "\n".join(texts),
        is_cut,
    )


def _texts_of_agents(episode: Episode, transcript: Transcript) -> Sample:
    """Its last conversation. The prompt is what precedes the first reply there."""
    messages, last = transcript.messages, episode.last_turn
    first = next(index for index, turn in enumerate(messages) if turn["role"] == "assistant")
    prompt = replace(episode.prompt.conversation, tools=transcript.tools)
    prompt = replace(prompt, messages=messages[:first] or prompt.messages)
    turns = messages[first:]
    is_reply = transcript.answer is None
    is_cut = is_reply and last.finish_reason == "length"
    sample = Sample(prompt, episode.response, episode.prompt.columns, (), last.thinking_tag * is_reply, is_cut=is_cut)
    if len(turns) == 1 and not last.calls and is_reply:
        return sample
    return replace(sample, turns=turns, episode_text="\n".join(with_calls_as_text(turn)["content"] for turn in turns))


@dataclass(frozen=True)
class VerlManager:
    """In place of `sample_of`, for a reward that was written for verl."""

    name: str
    chat: ChatFormat
    experiment_name: str | None

    def __call__(self, episode: Episode) -> Sample:
        """Its response is all that follows the prompt, with the tools' results and without special tokens."""
        columns = episode.prompt.columns
        extra_info = dict(columns.get("extra_info") or {})
        if self.name == "gdpo":
            extra_info["experiment_name"] = self.experiment_name
        if self.name == "naive":
            extra_info |= {"turn_scores": [], "tool_rewards": [], **episode.tool_fields}
            # The prompt, each reply, and the results between two replies.
            extra_info |= {"num_turns": 2 * len(episode.turns), "rollout_reward_scores": {}}
        text = self.chat.tokenizer.decode(episode.ids_after_prompt, skip_special_tokens=True)
        columns = columns | {"extra_info": extra_info}
        return replace(sample_of(episode), response=text, episode_text=text, columns=columns)
