"""`dsrlhf env check`."""

from pathlib import Path

import click

from dsrlhf.cli import options as opt
from dsrlhf.errors import InputError


@click.group(short_help="Try an environment before training in it.")
def env() -> None:
    """Try an environment before training in it."""


@env.command(
    epilog="\b\nExample:\n  dsrlhf env check model.path=outputs/sft/final data.train_files=prompts.parquet \\\n"
    "    env.tools=tools.py:search reward.rule=exact"
)
@click.option("--config", type=click.Path(path_type=Path), metavar="FILE.yaml", help="Settings as YAML.")
@click.option("--prompts", type=click.IntRange(1, 1024), default=4, show_default=True, help="Groups to play.")
@click.option("--show", type=click.IntRange(0), default=2, show_default=True, help="Transcripts to print.")
@opt.local_rank
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
def check(config: Path | None, prompts: int, show: int, overrides: tuple[str, ...]) -> None:
    """Play a few episodes with the settings of `dsrlhf ppo`, and train nothing.

    It shows the tools' schemas, transcripts with the tokens that would carry loss, how long calls take, and whether
    rewards differ within a group. It exits with 1 if the environment is down.
    """
    from dsrlhf.config.loading import load_settings
    from dsrlhf.config.stages import PPOSettings
    from dsrlhf.train.preflight import check_inputs

    settings = load_settings(PPOSettings, config, overrides)
    if not settings.env.is_set:
        raise InputError("There is no environment to check. Set env.tools, env.factory or env.agent.")
    inputs = check_inputs(settings)

    from dsrlhf.cli.env_check import check_env

    check_env(settings, inputs, prompts, show)
