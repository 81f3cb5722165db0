"""An RL run's prompts, tokenised and held to the length that leaves room for a response."""

from collections.abc import Sequence

from dsrlhf.data.conversations import with_variable_columns
from dsrlhf.data.examples import Prompt, prompt_example
from dsrlhf.errors import InputError
from dsrlhf.rl.setup import Prompts
from dsrlhf.trainers.stage import Stage


def load_prompts(stage: Stage, max_new_tokens: int, max_prompt_length: int | None) -> Prompts:
    limit = stage.length_limit()
    if max_new_tokens >= limit:
        raise InputError(
            f"rollout.max_new_tokens={max_new_tokens} leaves no room for a prompt in {limit} tokens. Lower it."
        )
    prompt_limit = min(limit - max_new_tokens, max_prompt_length or limit)

    def load(key: str) -> Sequence[Prompt]:
        columns = stage.inputs.programs.of(stage.settings.reward_parts(key)).columns
        variables = stage.settings.data.chat_template_kwargs
        examples = stage.examples(key, prompt_example, limit=prompt_limit)
        return examples.with_columns(lambda kept, row: Prompt.of(kept, with_variable_columns(row, variables), columns))

    train_set = load("data.train_files")
    val_set = list(load("data.val_files"))
    order, total_steps = stage.batch_order(len(train_set))
    return Prompts(train_set, val_set, order, total_steps)
