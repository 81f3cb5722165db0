"""An RL run's prompts, tokenised and held to the length that leaves room for a response."""

import json
from collections.abc import Sequence
from dataclasses import replace

from dsrlhf.data.conversations import with_variable_columns
from dsrlhf.data.examples import Kept, Prompt, Values, prompt_example
from dsrlhf.data.tables import column_names
from dsrlhf.data.token_cache import Examples, View
from dsrlhf.envs.user_env import UserEnvs
from dsrlhf.envs.verl_env import env_prompt_example, with_tools_of_row
from dsrlhf.errors import InputError
from dsrlhf.rl.types import Prompts
from dsrlhf.train.data import TRAIN, VAL
from dsrlhf.train.stage import Stage


def load_prompts(
    stage: Stage, max_new_tokens: int, max_prompt_length: int | None, overlong: str, envs: UserEnvs | None
) -> Prompts:
    limit = stage.length_limit()
    if max_new_tokens >= limit:
        raise InputError(
            f"rollout.max_new_tokens={max_new_tokens} leaves no room for a prompt in {limit} tokens. Lower it."
        )
    prompt_limit = min(limit - max_new_tokens, max_prompt_length or limit)

    tools = json.dumps(envs.tools) if envs and envs.tools else ""
    agent = (envs.settings.verl_agent if envs else None) or ""
    if agent == "single_turn_agent" and not any("agent_name" in column_names(file) for file in stage.data.files(TRAIN)):
        raise InputError(
            "No row would get the tools, as data.train_files has no column `agent_name`. Set "
            "env.verl_agent=tool_agent. In verl's keys, that is "
            "actor_rollout_ref.rollout.agent.default_agent_loop=tool_agent."
        )

    def env_columns(key: str) -> set[str]:
        if envs is None:
            return set()
        return set[str]().union(*(envs.columns_among(column_names(file), file) for file in stage.data.files(key)))

    def tokenised(key: str) -> Examples:
        options: dict[str, int | str] = {"limit": prompt_limit, "overlong": overlong, "tools": tools}
        if not tools:
            return stage.data.examples(key, prompt_example, env_columns(key), **options)
        return stage.data.examples(key, env_prompt_example, env_columns(key), default_agent=agent, **options)

    def as_prompts(key: str, examples: Examples) -> Sequence[Prompt]:
        reward_fns = stage.inputs.reward_fns.of(stage.settings.reward_parts(key))
        columns = reward_fns.columns_among(stage.data.column_names(key)) | env_columns(key)
        variables = stage.settings.data.chat_template_kwargs

        def prompt(kept: Kept, row: Values) -> Prompt:
            return Prompt.of(kept, with_tools_of_row(with_variable_columns(row, variables), tools, agent), columns)

        prompts = examples.with_columns(prompt)
        sources = stage.data.sources(key, examples)
        return View(len(prompts), lambda row: replace(prompts[row], source=sources.name_of(row), number=int(row) + 1))

    train_set = tokenised(TRAIN)
    val_set = tokenised(VAL)
    order, total_steps = stage.data.batch_order(train_set)
    by_source = stage.data.sources(TRAIN, train_set).are_reported
    return Prompts(as_prompts(TRAIN, train_set), list(as_prompts(VAL, val_set)), order, total_steps, by_source)
