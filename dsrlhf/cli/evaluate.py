"""`dsrlhf eval`, `dsrlhf report` and `dsrlhf chat`."""

from pathlib import Path
from typing import Any

import click

from dsrlhf.cli import options as opt
from dsrlhf.errors import InputError

_EVAL_FLAGS = ("files", "mt_bench", *opt.REWARD_FLAGS, "n", "temperature", "max_new_tokens", "limit")


def _models_and_overrides(words: tuple[str, ...]) -> tuple[list[str], list[str]]:
    overrides = [word for word in words if "=" in word and not Path(word).exists()]
    return [word for word in words if word not in overrides], overrides


@click.command(
    "eval",
    short_help="Measure and compare models on held-out prompts, or reward models on pairs.",
    epilog="\b\nExamples:\n  dsrlhf eval outputs/sft outputs/ppo\n"
    "  dsrlhf eval outputs/sft outputs/ppo --data test.parquet --rule gsm8k -n 8\n"
    "  dsrlhf eval outputs/rm --data pairs.parquet\n"
    "  dsrlhf eval outputs/ppo --mt-bench mt_bench/ --judge NAME --judge-url http://127.0.0.1:8000/v1",
)
@click.option("--data", "files", multiple=True, metavar="FILE", help="Held-out prompts, or pairs. Default: the run's.")
@click.option("--mt-bench", metavar="FOLDER", help="Holds question.jsonl and judge_prompts.jsonl.")
@opt.reward_options
@click.option("--trust-run", is_flag=True, help="Use the code and addresses of a run that you did not start here.")
@click.option("-n", type=int, help="Responses per prompt, for pass@k. Default: 1.")
@click.option("--temperature", type=float, help="Default: 0 for one response, and 1 for several.")
@click.option("--max-new-tokens", type=int, help="Default: 1024.")
@click.option("--limit", type=int, help="Take only this many prompts or pairs.")
@click.option("--out", type=click.Path(path_type=Path), default="outputs/eval", show_default=True)
@click.argument("words", nargs=-1, metavar="MODEL... [KEY=VALUE]...")
def evaluate(words: tuple[str, ...], out: Path, trust_remote_code: bool, trust_run: bool, **options: Any) -> None:
    """Measure models, and compare each with the first, with 95% confidence intervals.

    A MODEL is a hub name, or a model, run, adapter or checkpoint folder. A run supplies its reward, environment and
    validation data, unless you name others. Reward models are judged on pairs. KEY is one of eval.*, reward.*, env.*,
    rollout.*, engine.*, data.prompt_key, data.convention and data.chat_template_kwargs.*.
    """
    from dsrlhf.eval import commands

    names, overrides = _models_and_overrides(words)
    given = opt.given_settings(options, overrides, eval=_EVAL_FLAGS)
    commands.evaluate(names, given, options["config"], out, opt.console(), trust_remote_code, trust_run=trust_run)


@click.command(short_help="Write an HTML report of a run, a pipeline or a sweep.")
@click.option("--out", type=click.Path(path_type=Path), metavar="FILE.html")
@click.option("--watch", "watches", is_flag=True, help="Keep the page current until Ctrl-C. It reloads by itself.")
@click.argument("folders", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="FOLDER...")
def report(folders: tuple[Path, ...], out: Path | None, watches: bool) -> None:
    """Write a page about a run, a pipeline or an evaluation, finished or not, or rank a folder of them.

    It goes to FOLDER/report.html. Several folders are compared in the first one's comparison.html.
    Over 15 MB of compressed responses go to a folder beside the page, such as report_rollouts/.
    """
    from dsrlhf.report.page import write_report
    from dsrlhf.report.watch import watch

    paths = [folder.expanduser() for folder in folders]
    out = out.expanduser() if out else None
    say = opt.console().say
    if watches:
        watch(paths, out, say)
    else:
        say(f"Report: {write_report(paths, out, say=say)}")


@click.command(short_help="Try a model, or two side by side, in the terminal.")
@click.option("--system", metavar="TEXT", help="A system prompt.")
@click.option("--temperature", type=click.FloatRange(0, 100), default=0.7, show_default=True, help="0 is greedy.")
@click.option("--max-new-tokens", type=click.IntRange(1), help="Default: 1024, or half the context.")
@opt.trust_option
@click.argument("words", nargs=-1, metavar="MODEL [MODEL] [env.KEY=VALUE]...")
def chat(
    words: tuple[str, ...], system: str | None, temperature: float, max_new_tokens: int | None, trust_remote_code: bool
) -> None:
    """Try a model, or two side by side. A MODEL is a hub name, or a model, run, adapter or checkpoint folder.

    With env.tools or env.factory, each line that you type starts an episode.
    """
    from dsrlhf.config.loading import load_env_settings
    from dsrlhf.envs.starting import started_envs

    names, overrides = _models_and_overrides(words)
    if len(names) not in (1, 2) or len(set(names)) < len(names):
        raise InputError(f"Name one model, or two different ones, and not {' '.join(names) or 'none'}.")
    env = load_env_settings("chat", overrides)
    if env.agent:
        raise InputError("env.agent leads its own conversation. See it play with `dsrlhf env check` or `dsrlhf eval`.")
    with started_envs(env, opt.console().say) as envs:
        from dsrlhf.cli import chat as chatting
        from dsrlhf.models.saved import SavedModel

        models = [SavedModel.find(name, trust_remote_code) for name in names]
        chatting.chat(models, system, temperature, max_new_tokens, opt.console(), envs)
