"""`dsrlhf eval`, `dsrlhf report` and `dsrlhf chat`."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import click

from dsrlhf.cli import options as opt
from dsrlhf.errors import InputError

_FLAGS = "files mt_bench model label rule function judge judge_url n temperature max_new_tokens limit".split()


def _models(words: tuple[str, ...]) -> tuple[str, ...]:
    if not 1 <= len(set(words)) == len(words) <= 2:
        raise InputError(f"Name one model, or two different ones, and not {' '.join(words) or 'none'}.")
    return words


@click.command(
    "eval",
    short_help="Measure a model on held-out prompts or MT-Bench, or compare two.",
    epilog="\b\nExamples:\n  dsrlhf eval outputs/sft outputs/ppo --data test.parquet --rule gsm8k -n 8\n"
    "  dsrlhf eval outputs/ppo --mt-bench mt_bench/ --judge NAME --judge-url http://127.0.0.1:8000/v1",
)
@click.option("--data", "files", multiple=True, metavar="FILE", help="Held-out prompts.")
@click.option("--mt-bench", metavar="FOLDER", help="Holds question.jsonl and judge_prompts.jsonl.")
@opt.reward_options
@click.option("-n", type=int, help="Responses per prompt, for pass@k. Default: 1.")
@click.option("--temperature", type=float, help="Default: 0 for one response, and 1 for several.")
@click.option("--max-new-tokens", type=int, help="Default: 1024.")
@click.option("--limit", type=int, help="Take only this many prompts.")
@click.option("--out", type=click.Path(path_type=Path), default="outputs/eval", show_default=True)
@click.argument("words", nargs=-1, metavar="MODEL [MODEL] [KEY=VALUE]...")
def evaluate(words: tuple[str, ...], out: Path, **options: Any) -> None:
    """Measure a model, or compare the second with the first, with 95% intervals.

    A MODEL is a hub name, or a model, run, adapter or checkpoint folder. KEY is one of eval.*, rollout.*, engine.*
    and data.chat_template_kwargs.*.
    """
    from dsrlhf.config.loading import load_eval_settings
    from dsrlhf.evaluation.marking import load_task
    from dsrlhf.files import claim, writing
    from dsrlhf.rewards.programs import Programs, check_parts

    overrides = [word for word in words if "=" in word and not Path(word).exists()]
    names = _models(tuple(word for word in words if word not in overrides))
    options["files"] = list(options["files"]) or None
    settings = load_eval_settings({f"eval.{name}": options[name] for name in _FLAGS}, options["config"], overrides)
    check_parts(settings.eval.parts())
    console, out = opt.console(), out.expanduser()
    with closing(Programs.load(settings.eval.parts())) as programs, ExitStack() as held:
        task = load_task(settings.eval, programs, settings.data.chat_template_kwargs)
        for note in task.notes:
            console.say(note)
        if (out / "status.json").exists():
            raise InputError(f"--out {out} is a run folder. Choose another, such as {out.parent / 'eval'}.")
        with writing(out, resumes=False):
            out.mkdir(parents=True, exist_ok=True)
            if opt.is_main_rank():
                held.callback(claim(out).release)

        from dsrlhf.evaluation.comparing import Evaluation
        from dsrlhf.evaluation.report.page import write_report
        from dsrlhf.evaluation.wording import table, verdict

        summary = Evaluation(settings, task, programs, out, console, options["trust_remote_code"]).run(names)
    said = verdict(summary)
    console.table(table(summary))
    console.say(said.headline, bold=True)
    console.say("\n".join(said.details))
    if opt.is_main_rank():
        console.say(f"\nResponses: {out / 'responses.parquet'}\nReport: {write_report([out])}")


@click.command(short_help="Write an HTML report of a run or a pipeline, or overlay several.")
@click.option("--out", type=click.Path(path_type=Path), metavar="FILE.html")
@click.argument("folders", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="RUN_DIR...")
def report(folders: tuple[Path, ...], out: Path | None) -> None:
    """Write a page about a run, a pipeline or an evaluation, finished or not.

    It goes to RUN_DIR/report.html. Several folders share their charts, in the first one's comparison.html.
    Over 15 MB of compressed responses go to a folder beside the page, such as report_rollouts/.
    """
    from dsrlhf.evaluation.report.page import write_report

    opt.console().say(f"Report: {write_report([folder.expanduser() for folder in folders], out and out.expanduser())}")


@click.command(short_help="Try a model, or two side by side, in the terminal.")
@click.option("--system", metavar="TEXT", help="A system prompt.")
@click.option("--temperature", type=click.FloatRange(0, 100), default=0.7, show_default=True, help="0 is greedy.")
@click.option("--max-new-tokens", type=click.IntRange(1), help="Default: 1024, or half the context.")
@opt.trust_option
@click.argument("names", nargs=-1, metavar="MODEL [MODEL]")
def chat(
    names: tuple[str, ...], system: str | None, temperature: float, max_new_tokens: int | None, trust_remote_code: bool
) -> None:
    """Try a model, or two side by side. A MODEL is a hub name, or a model, run, adapter or checkpoint folder."""
    _models(names)

    from dsrlhf.evaluation import chat as chatting
    from dsrlhf.models.saved import SavedModel

    models = [SavedModel.find(name, trust_remote_code) for name in names]
    chatting.chat(models, system, temperature, max_new_tokens, opt.console())
