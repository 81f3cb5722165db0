"""The `dsrlhf` command."""

import json
import re
import shlex
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

import click

from dsrlhf.cli.compat import trl, verl
from dsrlhf.cli.data import data, score
from dsrlhf.cli.doctor import doctor
from dsrlhf.cli.env import env
from dsrlhf.cli.evaluate import chat, evaluate, report
from dsrlhf.cli.export import export
from dsrlhf.cli.launching import next_step, run_or_launch
from dsrlhf.cli.options import console, is_main_rank, local_rank
from dsrlhf.cli.plan import plan
from dsrlhf.cli.recipes import recipes
from dsrlhf.errors import DsrlhfError, InputError, Interrupted, naming_lost_ranks, printable, without_secrets

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

_dry_run = click.option("--dry-run", is_flag=True, help="Check the settings and print them resolved, as YAML.")
_overrides = partial(click.argument, "overrides", nargs=-1, metavar="[KEY=VALUE]...")


class _Commands(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        with without_secrets():
            return super().main(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with naming_lost_ranks():
                return super().invoke(ctx)
        except KeyboardInterrupt:
            error: DsrlhfError = Interrupted("Interrupted. What was saved is intact, and the same command goes on.")
        except DsrlhfError as raised:
            error = raised
        if not is_main_rank():
            # Usually rank 0 has the same error. It then reports it once, and the launcher ends this process.
            time.sleep(3)
        click.echo(f"Error: {printable(str(error))}", err=True)
        ctx.exit(error.exit_code)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="dsrlhf", message="dsrlhf %(version)s")
@local_rank
def main() -> None:
    """Post-train a language model with SFT, a reward model, DPO, KTO, GRPO or PPO, on one CPU or many GPUs.

    Rewards come from models, rules, code tests, judges or your own functions, for single replies or for agents with
    tools. `dsrlhf trl` and `dsrlhf verl` run those tools' commands as they are.

    To see it work: dsrlhf pipeline --recipe demo --out outputs/demo
    """


main.add_command(data)
main.add_command(env)
main.add_command(score)
main.add_command(evaluate)
main.add_command(report)
main.add_command(chat)
main.add_command(export)
main.add_command(verl)
main.add_command(trl)
main.add_command(recipes)
main.add_command(plan)
main.add_command(doctor)


@main.command("encoded", hidden=True)
@click.argument("word")
@click.pass_context
def _encoded(ctx: click.Context, word: str) -> None:
    from dsrlhf.engine.launcher import decode

    main(decode(word), prog_name=ctx.find_root().info_name)


def _print_resolved(tree: dict[str, Any], notices: list[str]) -> None:
    from dsrlhf.config.syntax import to_yaml

    click.echo(to_yaml(tree), nl=False)
    for notice in notices:
        click.echo(notice, err=True)


def _keys_starting(stage: str, _ctx: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    from dsrlhf.config.loading import fields
    from dsrlhf.config.stages import STAGES

    return [key for key in fields(STAGES[stage]) if key.startswith(typed)]


class _StageCommand(click.Command):
    """Its help lists settings. They are imported only then, so that the list of commands appears at once."""

    def __init__(self, *args: Any, stage: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stage = stage

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            from dsrlhf.config.loading import in_trls_terms
            from dsrlhf.config.stages import STAGES

            key = error.option_name.removeprefix("--").replace("-", "_")
            if translation := in_trls_terms(key, STAGES[self._stage].command):
                raise InputError(f"`{self.name}` has no option {error.option_name}. {translation}") from None
            raise

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from dsrlhf.config.loading import common_keys, fields
        from dsrlhf.config.stages import STAGES

        kind = STAGES[self._stage]
        known = fields(
            kind,
            given=[
                "model.processor_kwargs.NAME",
                "data.chat_template_kwargs.NAME",
                "rollout.engine_kwargs.NAME",
                "reward.parts.NAME.model",
            ],
        )
        common = common_keys(kind)
        groups = {"Common settings (--help-all shows the others)": common}
        if ctx.meta.get("help_all"):
            groups = {"Common settings": common, "Other settings": [key for key in known if key not in common]}
        for title, keys in groups.items():
            with formatter.section(title):
                formatter.write_dl([(key, _described(known[key])) for key in keys])
        super().format_epilog(ctx, formatter)


def _described(field: "FieldInfo") -> str:
    text = re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", field.description or "").replace("`", "")  # without Markdown
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    if len(choices) > 1:
        text += f". One of {', '.join(choices)}"
    if field.is_required():
        return f"{text}  [required]"
    if field.default in (None, [], {}):
        return text
    shown = field.default if isinstance(field.default, str) else json.dumps(field.default)
    return f"{text}  [default: {shown}]"


def _show_all_help(ctx: click.Context, _parameter: click.Parameter, asked: bool) -> None:
    if asked and not ctx.resilient_parsing:
        ctx.meta["help_all"] = True
        click.echo(ctx.get_help())
        ctx.exit()


def _stage_command(name: str, stage: str, summary: str, example: str) -> None:
    @main.command(
        name,
        cls=_StageCommand,
        stage=stage,
        short_help=summary,
        help=f"{summary}\n\nSettings are the defaults, then --config, then KEY=VALUE.",
        epilog=f"\b\nExample:\n  dsrlhf {name} {example}",
    )
    @click.option("--config", type=click.Path(path_type=Path), metavar="FILE.yaml", help="Settings as YAML.")
    @_dry_run
    @click.option(
        "--help-all",
        is_flag=True,
        is_eager=True,
        expose_value=False,
        callback=_show_all_help,
        help="Show every setting.",
    )
    @local_rank
    @_overrides(shell_complete=partial(_keys_starting, stage))
    def command(config: Path | None, dry_run: bool, overrides: tuple[str, ...]) -> None:
        from dsrlhf.config.loading import settings_for_command
        from dsrlhf.config.syntax import parse_overrides

        settings = settings_for_command(name, config, parse_overrides(overrides))
        if dry_run:
            if is_main_rank():
                _print_resolved(settings.model_dump(mode="json"), settings.notices())
            return
        run_or_launch(settings, [name, *([f"--config={config}"] if config else []), *overrides])


_stage_command(
    "sft",
    "sft",
    "Fine-tune a model on the assistant's turns of conversations.",
    "model.path=HuggingFaceTB/SmolLM2-135M data.train_files=chats.parquet",
)
_stage_command(
    "train-rm",
    "rm",
    "Train a Bradley-Terry reward model on preference pairs.",
    "model.path=outputs/sft/final data.train_files=pairs.parquet",
)
_stage_command(
    "dpo",
    "dpo",
    "Optimise a model on preference pairs directly, without a reward model.",
    "model.path=outputs/sft/final data.train_files=pairs.parquet",
)
_stage_command(
    "kto",
    "kto",
    "Optimise a model on replies that are marked good or bad.",
    "model.path=outputs/sft/final data.train_files=feedback.jsonl",
)
_stage_command(
    "grpo",
    "ppo",
    "Optimise a model against a reward, by comparing its replies to each prompt.",
    "model.path=outputs/sft/final reward.rule=math data.train_files=problems.jsonl",
)
_stage_command(
    "ppo",
    "ppo",
    "Optimise a model against a reward, with PPO or another estimator.",
    "model.path=outputs/sft/final reward.model=outputs/rm/final data.train_files=prompts.parquet",
)


@main.command(short_help="Run a recipe's stages in turn, skipping finished ones.")
@click.option("--recipe", required=True, metavar="NAME_OR_FILE", help="One of `dsrlhf recipes`, or a YAML file.")
@click.option("--out", type=click.Path(path_type=Path), help="Holds a folder per stage. Default: outputs/NAME.")
@click.option("--until", type=click.Choice(["sft", "rm", "dpo", "kto", "ppo"]), help="Stop after this stage.")
@_dry_run
@local_rank
@_overrides()
def pipeline(recipe: str, out: Path | None, until: str | None, dry_run: bool, overrides: tuple[str, ...]) -> None:
    """Run a recipe's stages in turn, each on the models of the ones before, skipping those that are finished.

    A KEY starts with its section: sft.optim.lr=1e-4, or common.model.lora_rank=16 for every stage.
    """
    from dsrlhf.cli.pipeline import check_commands, run_pipeline
    from dsrlhf.config.recipe import load_recipe, recipe_name

    loaded = load_recipe(recipe, (out or Path("outputs", recipe_name(recipe))).expanduser(), overrides, until)
    check_commands(loaded)
    stages = loaded.stages
    if dry_run:
        if is_main_rank():
            notices = [f"{settings.stage}: {notice}" for settings in stages for notice in settings.notices()]
            for stage, files in loaded.files.items():
                notices += [f"Before {stage}: {shlex.join(['dsrlhf', 'data', *file.words])}" for file in files]
            _print_resolved({settings.stage: settings.model_dump(mode="json") for settings in stages}, notices)
        return
    flags = (f"--{flag}={value}" for flag, value in (("recipe", recipe), ("out", out), ("until", until)) if value)
    run_pipeline(loaded, ["pipeline", *flags, *overrides])
    console().say(next_step(stages[-1]))


@main.command(short_help="Replay the guard over a metrics file.")
@click.argument("metrics", type=click.Path(path_type=Path), metavar="METRICS.jsonl")
@click.option("--json", "as_json", is_flag=True, help="Print the events, a JSON line each, and nothing else.")
@click.option("--config", type=click.Path(path_type=Path), metavar="FILE.yaml", help="Take its guard.* settings.")
@click.argument("overrides", nargs=-1, metavar="[guard.KEY=VALUE]...")
def diagnose(metrics: Path, as_json: bool, config: Path | None, overrides: tuple[str, ...]) -> None:
    """Say what the guard would have done over a metrics file or a run folder. It needs no model and no GPU."""
    from dsrlhf.cli.diagnose import diagnosis

    for line in diagnosis(metrics.expanduser(), config, overrides, as_json):
        click.echo(printable(line))
