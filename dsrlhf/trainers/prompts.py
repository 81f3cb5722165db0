"""An RL run's prompts, tokenised and held to the length that leaves room for a response."""

from collections.abc import Sequence
from dataclasses import replace

from dsrlhf.data.conversations import with_variable_columns
from dsrlhf.data.examples import Prompt, prompt_example
from dsrlhf.data.token_cache import Examples, View
from dsrlhf.errors import InputError
from dsrlhf.rl.setup import Prompts
from dsrlhf.trainers.stage import Stage
from dsrlhf.trainers.stage_data import TRAIN, VAL


def load_prompts(stage: Stage, max_new_tokens: int, max_prompt_length: int | None, overlong: str) -> Prompts:
    limit = stage.length_limit()
    if max_new_tokens >= limit:
        raise InputError(
            f"rollout.max_new_tokens={max_new_tokens} leaves no room for a prompt in {limit} tokens. Lower it."
        )
    prompt_limit = min(limit - max_new_tokens, max_prompt_length or limit)

    def tokenised(key: str) -> Examples:
        return stage.data.examples(key, prompt_example, limit=prompt_limit, overlong=overlong)

    def as_prompts(key: str, examples: Examples) -> Sequence[Prompt]:
        columns = stage.inputs.programs.of(stage.settings.reward_parts(key)).columns
        variables = stage.settings.data.chat_template_kwargs
        prompts = examples.with_columns(
            lambda kept, row: Prompt.of(kept, with_variable_columns(row, variables), columns)
        )
        sources = stage.data.sources(key, examples)
        return View(len(prompts), lambda row: replace(prompts[row], source=sources.name_of(row)))

    train_set = tokenised(TRAIN)
    val_set = tokenised(VAL)
    order, total_steps = stage.data.batch_order(train_set)
    by_source = stage.data.sources(TRAIN, train_set).are_reported
    return Prompts(as_prompts(TRAIN, train_set), list(as_prompts(VAL, val_set)), order, total_steps, by_source)
