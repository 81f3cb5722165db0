"""From settings to a reward that all ranks call together."""

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

from dsrlhf.config.reward import Part, ScaledOptions
from dsrlhf.engine.engine import Engine
from dsrlhf.engine.world import World
from dsrlhf.models.scorer import Classifier, ScoreScale, Usage
from dsrlhf.models.source import ModelSource
from dsrlhf.rewards.functions import FunctionReward, RewardFunctions, mix
from dsrlhf.rewards.llm_judge import LLMJudge
from dsrlhf.rewards.model import ModelReward
from dsrlhf.rewards.reward import Reward, Sample, Scores, WeightedSum

StartEngine = Callable[[Any, ModelSource], Engine[Any]]


class Assembly:
    """Builds rewards in two steps: the constructor checks the parts, and `start` loads their weights."""

    def __init__(
        self,
        parts: Collection[Part],
        reward_fns: RewardFunctions,
        source_of: Callable[[str, str], ModelSource] = ModelSource,
        folder: Path = Path("outputs"),
    ) -> None:
        """Refuses whatever configs and tokenizers can rule out. No weights load yet.

        `source_of` gives the model that a key names. Judges cache in `folder`.
        """
        self._reward_fns = reward_fns
        self._folder = folder
        local_judges = (part for part in parts if part.kind == "judge" and part.loads_weights)
        self._judge_sources = {part.key: source_of(part.key, part.value) for part in local_judges}
        self.judges: dict[str, LLMJudge] = {}
        self._usages = {
            part.key: Usage.of(source_of(part.key, part.value), part.options) for part in parts if part.kind == "model"
        }
        self.models: dict[str, ModelReward] = {}  # those started, by key

    def start(
        self, parts: Collection[Part], world: World, engine: StartEngine, say: Callable[[str], None], raw: bool = False
    ) -> WeightedSum:
        """With `raw`, a model's stored mean and standard deviation are not applied."""
        rewards: dict[str, Reward] = {}
        for part in parts:
            if part.kind == "model":
                rewards[part.key] = self.models[part.key] = self._start_model(part, engine, say, raw)
            elif part.kind == "judge":
                judge = LLMJudge(part, self._judge_sources.get(part.key), world, engine, self._folder, say)
                rewards[part.key] = self.judges[part.key] = judge
            else:
                rewards[part.key] = self._start_function(part, world, say)
        return mix(parts, rewards)

    def _start_function(self, part: Part, world: World, say: Callable[[str], None]) -> Reward:
        function = self._reward_fns.by_key[part.key]
        if not (isinstance(function, FunctionReward) and function.takes_whole_batch):
            return partial(_sharded, world, function)
        if world.size > 1 and not function.callable and not part.index:
            say(
                f"{part.setting} takes the whole batch, so rank 0 alone runs it. If it scores each response by itself, "
                f"set {part.prefix}.workers=1, and every rank scores its own."
            )
        return partial(_on_main, world, function)

    def _start_model(self, part: Part, engine: StartEngine, say: Callable[[str], None], raw: bool) -> ModelReward:
        usage = self._usages[part.key]
        options = part.options
        wants_scale = not raw and not options.probability
        scale = ScoreScale.stored_in(usage.source.config) if wants_scale else None
        clip = None
        if isinstance(options, ScaledOptions):
            clip = options.clip
            if options.std:
                scale = ScoreScale(options.mean or 0.0, options.std)
            if wants_scale and not scale:
                say(
                    f"{usage.source} stores no score mean and standard deviation, so its scores are used raw and "
                    f"{part.prefix}.clip does not apply. To standardise them, set {part.prefix}.mean and .std."
                )
        if usage.label is not None or usage.reads != "conversation":
            say(f"{usage}.")
        return ModelReward(
            engine(partial(Classifier.used, usage=usage), usage.source), scale, clip, usage.reads, options.probability
        )


def _sharded(world: World, reward: Reward, samples: list[Sample]) -> Scores:
    """Each sample is scored once, by the rank that generated it. So ranks agree even if a rule gives up on time."""
    mine = [samples[index] for index in world.share(len(samples))]
    return Scores.joined(world.on_each(lambda: _interruptibly(world, reward, mine) if mine else Scores([])))


def _on_main(world: World, reward: Reward, samples: list[Sample]) -> Scores:
    """With the whole batch, so that a function that compares responses sees the same on any rank count."""
    return world.on_main(lambda: _interruptibly(world, reward, samples))


def _interruptibly(world: World, reward: Reward, samples: list[Sample]) -> Scores:
    with world.interruptible():
        return reward(samples)
