"""Starts the workers of whichever kind of environment the settings name."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from dsrlhf.config.env import EnvSettings
from dsrlhf.envs.packing import Callables
from dsrlhf.envs.user_env import UserEnvs


@contextmanager
def started_envs(
    settings: EnvSettings, say: Callable[[str], None], callables: Callables | None = None
) -> Iterator[UserEnvs | None]:
    if not settings.is_set:
        yield None
        return
    settings.require_files()
    kind = UserEnvs
    if settings.agent:
        from dsrlhf.envs.agents.agent_env import Agents  # which loads torch

        kind = Agents
    with closing(kind(settings, say, callables)) as envs:
        yield envs
