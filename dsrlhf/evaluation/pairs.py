"""`dsrlhf data pairs`: a policy answers each prompt several times, and a reward orders the answers into pairs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from dsrlhf.config.rollout_section import RolloutSettings
from dsrlhf.data.examples import Dropped, Prompt, prompt_example
from dsrlhf.data.importing.conversion import Conversion, Placed
from dsrlhf.data.importing.judgements import rated_pairs
from dsrlhf.data.importing.records import Unusable
from dsrlhf.errors import InputError
from dsrlhf.evaluation.judge import Judge, chunks
from dsrlhf.models.policy import Policy
from dsrlhf.models.source import ModelSource
from dsrlhf.rewards.reward import Sample
from dsrlhf.rollout.generator import Generator, LengthLimits
from dsrlhf.rollout.sampler import SamplingParams

_PROMPTS_AT_ONCE = 256


@dataclass(frozen=True)
class Sampling:
    policy: str
    rollout: RolloutSettings
    max_length: int
    seed: int
    min_gap: float


def sample_pairs(prompts: Conversion, sampling: Sampling, judge: Judge) -> Iterator[Placed]:
    """A prompt that gives no pair is reported in `prompts`."""
    for row in range(len(prompts.rows)):
        judge.check_row(*prompts.rows[row])
    settings = sampling.rollout
    judge.start()
    source = ModelSource("--policy", sampling.policy, judge.trust_remote_code)
    if (limit := source.length_limit(sampling.max_length) - settings.max_new_tokens) <= 0:
        raise InputError(f"--max-new-tokens {settings.max_new_tokens} leaves no room for a prompt. Lower it.")
    reward, chat = judge.reward, source.chat
    policy = judge.engine(partial(Policy, source))
    generator = Generator.builtin(policy, LengthLimits(limit + settings.max_new_tokens, settings.max_new_tokens))
    generator.sync()
    params = SamplingParams.of(settings)

    def usable() -> Iterator[tuple[Placed, Prompt]]:
        for placed in (prompts.rows[row] for row in range(len(prompts.rows))):
            made = prompt_example(placed[2], chat, limit)
            if isinstance(made, Dropped):
                prompts.report(placed, Unusable(made.reason.partition(" (")[0]))
            else:
                yield placed, Prompt.of(made, placed[2], judge.programs.columns)

    done = 0
    with judge.console.progress("prompts", len(prompts.rows)):
        for number, chunk in enumerate(chunks(usable(), _PROMPTS_AT_ONCE)):
            repeated = [prompt for _, prompt in chunk for _ in range(settings.n)]
            requests = [
                params.request(prompt.tokens.ids.tolist(), (sampling.seed, number, index))
                for index, prompt in enumerate(repeated)
            ]
            texts = [chat.decode_reply(completion.ids) for completion in generator.generate_together(requests)]
            scores = reward([Sample.of(p, t) for p, t in zip(repeated, texts, strict=True)])
            for group, (placed, prompt) in enumerate(chunk):
                span = slice(group * settings.n, (group + 1) * settings.n)
                distinct = [
                    (t, s)
                    for t, s in dict(zip(texts[span], scores.total[span], strict=True)).items()
                    if t.strip() and not math.isnan(s)
                ]
                pairs = list(rated_pairs([score for _, score in distinct], sampling.min_gap))
                if not pairs:
                    reason = "all score alike" if "".join(texts[span]).strip() else "are all empty"
                    prompts.report(placed, Unusable(f"its responses {reason}"))
                for better, worse in ((distinct[a], distinct[b]) for a, b in pairs):
                    chosen, rejected = (prompt.conversation.answered(text).messages for text, _ in (better, worse))
                    sides = {
                        "prompt": placed[2]["prompt"][: len(chosen) - 1],
                        "chosen": chosen[-1:],
                        "rejected": rejected[-1:],
                    }
                    yield *placed[:2], placed[2] | sides | {"chosen_score": better[1], "rejected_score": worse[1]}
            done += len(chunk)
            judge.console.advance(done, "", len(chunk))
