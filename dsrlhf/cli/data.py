"""`dsrlhf data ...` and `dsrlhf score`."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from tempfile import gettempdir
from typing import TYPE_CHECKING, Any

import click

from dsrlhf.cli import options as opt
from dsrlhf.errors import InputError

if TYPE_CHECKING:
    from dsrlhf.config.eval import SamplingSettings
    from dsrlhf.data.importing.conversion import Conversion
    from dsrlhf.data.importing.sources import Source
    from dsrlhf.eval.selecting import Select

_inputs = click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
_words = click.argument("words", nargs=-1, required=True, metavar="INPUT... [KEY=VALUE]...")
_out = click.option("--out", required=True, type=click.Path(path_type=Path), metavar="FILE.parquet")
_any_kind = click.option("--kind", type=opt.KINDS, help="Default: preference, feedback, sft or prompt, whichever fits.")


@click.group(short_help="Prepare, make, inspect and clean data, or sample pairs, best-of-n chats and pass rates.")
def data() -> None:
    """An INPUT is a JSON, JSON Lines, CSV, TSV, Excel, Arrow or Parquet file, a folder, a glob, a URL or a hub name."""


def _converted(
    sources: list["Source"], options: opt.Options, stack: ExitStack, near: Path | None = None
) -> "Conversion":
    from dsrlhf.data.importing.conversion import Conversion, guess_kind
    from dsrlhf.data.importing.prepare import require_rows

    reading = opt.reading(options)
    kind = options["kind"] or guess_kind(sources[0], reading, opt.choices(options, "sft"))
    scratch_parent = options["out"].expanduser().parent if options.get("out") else Path(gettempdir())
    conversion = stack.enter_context(
        Conversion.of(sources, reading, opt.choices(options, kind), near or scratch_parent)
    )
    require_rows(conversion)
    return conversion


@data.command(short_help="Convert files to a stage's Parquet schema.")
@_inputs
@click.option("--kind", required=True, type=opt.KINDS)
@_out
@opt.preset_option
@opt.split_options
@opt.drop_option
@opt.labels_option
@opt.gap_option
@opt.reading_options
def prepare(inputs: tuple[str, ...], **options: Any) -> None:
    """Convert data of any known layout, and account for every row.

    Rows that cannot be used go to NAME.rejects.jsonl. Duplicates and the like are counted, and kept unless you --drop
    them. A validation split never has a prompt on both sides.
    """
    from dsrlhf.data.importing.prepare import examine, report

    sources, _ = opt.inputs_and_overrides(inputs, options)
    output = opt.output(options, sources)
    with ExitStack() as stack:
        rows = _converted(sources, options, stack)
        opt.console().say("\n".join(report(rows, examine(rows), output)))


@data.command(short_help="Write the rows that your function makes, from nothing or from other files.")
@click.argument("function", metavar="FILE.py:NAME")
@click.argument("inputs", nargs=-1, metavar="[INPUT]...")
@click.option("--kind", required=True, type=opt.KINDS)
@_out
@opt.split_options
@opt.drop_option
@click.option(
    "--convention",
    type=click.Choice(["native", "trl"]),
    default="native",
    help="With trl, the rows are written as they are, for a stage with data.convention=trl.",
)
def make(function: str, inputs: tuple[str, ...], convention: str, **options: Any) -> None:
    """Call a function with the rows of each INPUT, as an iterator of dicts, and prepare the rows that it gives.

    They may be in any layout that `data prepare` knows. --seed seeds `random` and the like before the call.
    """
    from dsrlhf.data.importing import verbatim
    from dsrlhf.data.importing.cells import Choices
    from dsrlhf.data.importing.prepare import examine, report
    from dsrlhf.data.importing.sources import find_sources
    from dsrlhf.data.made_rows import write_made_rows

    groups = [find_sources([name], "INPUT", "train", opt.console().say) for name in inputs]
    output = opt.output(options, [source for group in groups for source in group])
    if convention == "trl" and (output.val_share or output.drop):
        raise InputError("--convention trl keeps every row. Remove --val-share and --drop; do that in your function.")
    as_prepare = prepare.make_context("prepare", [function], resilient_parsing=True).params | options
    with ExitStack() as stack:
        file = write_made_rows(function, groups, options["seed"], stack.enter_context(_work_folder(output.file)))
        if convention == "trl":
            lines = verbatim.copy([file], Choices(options["kind"], {"text": "text"}, verbatim=True), output.file)
        else:
            rows = _converted([file], as_prepare, stack)
            lines = report(rows, examine(rows), output)
        opt.console().say("\n".join(lines))


@data.command(short_help="Show lengths, what a limit drops, and a tokenised row.")
@_words
@click.option("--model", metavar="DIR_OR_NAME", help="Whose tokenizer and chat template to use. No weights load.")
@_any_kind
@click.option("--max-length", type=click.IntRange(2), default=2048, show_default=True)
@click.option("--max-new-tokens", type=click.IntRange(1), default=256, show_default=True, help="Reserved for a reply.")
@click.option("--row", type=click.IntRange(1), default=1, help="Which of the kept rows to show.")
@click.option("--chat-template", type=click.Path(exists=True, dir_okay=False), metavar="FILE.jinja")
@opt.trust_option
@opt.labels_option
@opt.reading_options
def inspect(words: tuple[str, ...], model: str | None, row: int, **options: Any) -> None:
    """Show the data as a stage would see it. A KEY is data.chat_template_kwargs.NAME."""
    from dsrlhf.config.loading import load_template_variables
    from dsrlhf.config.model_paths import check_model_folder
    from dsrlhf.data.importing.prepare import examine, report

    say = opt.console().say
    sources, overrides = opt.inputs_and_overrides(words, options)
    variables = load_template_variables("data inspect", overrides)
    if model:
        check_model_folder("--model", model)
    with ExitStack() as stack:
        rows = _converted(sources, options, stack)
        say("\n".join([f"Kind: {rows.kind}", *report(rows, examine(rows), None)]))
        if not model:
            say("For lengths in tokens and a tokenised row, add --model.")
            return
        from dsrlhf.cli.inspection import inspect
        from dsrlhf.models.saved import SavedModel

        source = SavedModel.of_any_kind(model, options["trust_remote_code"]).base
        source.key = "--model"
        source.chat_template = options["chat_template"] or source.chat_template
        source.template_variables |= variables
        say("\n".join(inspect(rows, source, options["max_length"], options["max_new_tokens"], row)))


@data.command(short_help="Find duplicates, overlap, bias and wrong labels.")
@_words
@click.option("--out", type=click.Path(path_type=Path), metavar="FILE.parquet", help="Without it, nothing is written.")
@opt.drop_option
@click.option("--val", multiple=True, metavar="INPUT", help="Validation data, to find the prompts that it shares.")
@click.option("--cross-validate", metavar="DIR_OR_NAME", help="Score with reward models trained from this one.")
@click.option("--folds", type=click.IntRange(2, 1000), default=3, show_default=True)
@opt.reward_options
@_any_kind
@opt.split_options
@opt.labels_option
@opt.reading_options
def clean(words: tuple[str, ...], **options: Any) -> None:
    """Report a data set's flaws, and with --drop and --out write it without them.

    Label noise is estimated from votes, or by a scorer: a teacher (--model, --rule or --function, with reward.* and
    engine.* settings), or --cross-validate (with settings of train-rm).
    """
    from dsrlhf.cli.scoring import label_scorer
    from dsrlhf.data.importing.prepare import examine, report
    from dsrlhf.data.importing.sources import find_sources

    sources, overrides = opt.inputs_and_overrides(words, options)
    val_sources = find_sources(options["val"], "--val", "validation", opt.console().say)
    if not options["out"] and (options["drop"] or options["val_share"] or options["val_out"]):
        raise InputError("--drop and a split need --out FILE.parquet.")
    output = opt.output(options, sources + val_sources) if options["out"] else None
    with ExitStack() as stack:
        scorer = label_scorer(options, overrides, stack)
        rows = _converted(sources, options, stack)
        if scorer and rows.kind != "preference":
            raise InputError(f"A scorer checks the labels of preference data, and this is {rows.kind} data.")
        held_out = _converted(val_sources, options | {"kind": rows.kind}, stack) if val_sources else None
        findings = examine(rows, held_out, scorer(rows) if scorer else None)
        if opt.is_main_rank():
            opt.console().say("\n".join(report(rows, findings, output)))


def _sampling_options(fewest: int) -> Callable[[Any], Any]:
    """`fewest` is the lowest -n."""
    return opt.combined(
        _words,
        click.option("--policy", required=True, metavar="DIR_OR_NAME", help="The model to sample from."),
        _out,
        click.option("-n", "--n", type=click.IntRange(fewest, 4096), help="Responses per prompt. Default: 4."),
        click.option("--max-new-tokens", type=click.IntRange(1, 2**24), help="Default: 256."),
        click.option("--max-length", type=click.IntRange(2), default=2048, show_default=True),
        click.option("--temperature", type=click.FloatRange(0, min_open=True), help="Default: 1."),
        opt.reward_options,
        opt.split_options,
        opt.preset_option,
        opt.reading_options,
    )


def _finite(_: click.Context, __: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise click.BadParameter("It must be a number.")
    return value


@data.command(short_help="Sample responses from a policy, score them, and write pairs.")
@_sampling_options(fewest=2)
@opt.gap_option
def pairs(min_gap: float, **options: Any) -> None:
    """Turn prompts and a rule, function or costly model into preference data, with no human label.

    KEY is one of reward.*, rollout.*, engine.* and data.chat_template_kwargs.*. The same command resumes.
    """
    from dsrlhf.eval import selecting

    _sample("data pairs", options, "preference", partial(selecting.pairs, min_gap=min_gap))


@data.command(short_help="Sample responses, and write each prompt's best as a chat for SFT.")
@_sampling_options(fewest=1)
@click.option("--min-score", type=float, callback=_finite, help="Leave out a prompt whose best response scores less.")
def best(min_score: float | None, **options: Any) -> None:
    """Write each prompt with the best of its responses, for `dsrlhf sft`. A response that was cut short never counts.

    KEY is one of reward.*, rollout.*, engine.* and data.chat_template_kwargs.*. The same command resumes.
    """
    from dsrlhf.eval import selecting

    def check(settings: "SamplingSettings") -> None:
        if min_score is not None:
            _refuse_ranking(settings, "--min-score")

    _sample("data best", options, "sft", partial(selecting.best, min_score=min_score), check)


@data.command("filter", short_help="Sample responses, and keep prompts by their pass rate.")
@_sampling_options(fewest=1)
@click.option("--min-score", type=float, callback=_finite, help="A response passes from here up. Default: if right.")
@click.option("--min-rate", type=click.FloatRange(0, 1), callback=_finite, help="The lowest kept. Default: above 0.")
@click.option("--max-rate", type=click.FloatRange(0, 1), callback=_finite, help="The highest kept. Default: below 1.")
def filter_prompts(min_score: float | None, min_rate: float | None, max_rate: float | None, **options: Any) -> None:
    """Keep the prompts that a policy solves only sometimes, with their columns and their `pass_rate`.

    KEY is one of reward.*, rollout.*, engine.* and data.chat_template_kwargs.*. The same command resumes.
    """
    from dsrlhf.eval import selecting

    kept = selecting.PassRates(min_rate, max_rate, min_score)

    def check(settings: "SamplingSettings") -> None:
        kept.require_possible(settings.rollout.n)
        _refuse_ranking(settings, "a pass rate")

    _sample("data filter", options, "prompt", partial(selecting.by_pass_rate, kept=kept), check)


def _refuse_ranking(settings: "SamplingSettings", what: str) -> None:
    for part in settings.reward.all_parts():
        if part.ranks:
            raise InputError(
                f"{part.prefix}.judge_mode=rank gives only places within a group, so {what} would mean nothing. Use "
                "score or rubric."
            )


def sampling_settings(command: str, options: opt.Options, overrides: list[str]) -> "SamplingSettings":
    from dsrlhf.config.eval import SamplingSettings

    flags = ("n", "max_new_tokens", "temperature")
    return opt.settings(SamplingSettings, command, options, overrides, {"rollout.n": 4}, rollout=flags)


def _sample(
    command: str,
    options: opt.Options,
    kind: str,
    select: "Select",
    check: Callable[["SamplingSettings"], None] = lambda settings: None,
) -> None:
    """Writes the rows of that `kind` that `select` makes of each prompt's scored responses."""
    from dsrlhf.config.model_paths import check_model_folder
    from dsrlhf.data.importing.prepare import examine, report, require_rows
    from dsrlhf.eval.offline import OfflineReward
    from dsrlhf.eval.selecting import selected

    sources, overrides = opt.inputs_and_overrides(options["words"], options)
    output = opt.output(options, sources)
    settings = sampling_settings(command, options, overrides)
    check(settings)
    check_model_folder("--policy", options["policy"])
    with ExitStack() as stack:
        scorer = stack.enter_context(OfflineReward(settings, opt.console(), options["trust_remote_code"]))
        folder = stack.enter_context(_work_folder(output.file))
        rows = _converted(sources, options | {"kind": "prompt"}, stack, folder)
        scorer.check_prompts(rows, options["policy"])
        from dsrlhf.eval.sampled import Sampling, scored_groups

        sampling = Sampling(options["policy"], settings, options["max_length"], options["seed"], folder)
        with closing(scored_groups(rows, sampling, scorer)) as groups:
            rows.become(kind, selected(rows, groups, select))
        scorer.wait_for_ranks()  # rank 0 goes on to remove the folder that they write in
        require_rows(rows)
        if opt.is_main_rank():
            scorer.console.say("\n".join(report(rows, examine(rows), output)))


@contextmanager
def _work_folder(out: Path) -> Iterator[Path]:
    """It outlasts a command that fails with responses saved."""
    from dsrlhf.files import claim, remove_folder, writing

    folder = out.with_name(f".{out.name}.sampling")
    with writing(folder, resumes=False):
        folder.mkdir(parents=True, exist_ok=True)
    if not opt.is_main_rank():
        yield folder
        return
    lock = claim(folder)
    is_done = False
    try:
        yield folder
        is_done = True
    finally:
        if is_done or not any(folder.glob("*.parquet")):
            remove_folder(folder)
        lock.release()


@click.command(short_help="Score a file's responses with any reward.")
@_words
@_out
@opt.reward_options
@click.option("--standardise", is_flag=True, help="Scale and clip a model's scores as PPO would.")
@opt.reading_options
def score(words: tuple[str, ...], standardise: bool, **options: Any) -> None:
    """Write the rows, in their order, with a `score` column and its parts.

    It reads `prompt`, `response` and, for rules, `ground_truth`. KEY=VALUE takes PPO's reward.* and engine.* settings.
    """
    from dsrlhf.eval import commands

    sources, overrides = opt.inputs_and_overrides(words, options, split=None)
    commands.score(
        sources,
        opt.given_settings(options, overrides, reward=opt.REWARD_FLAGS),
        options["config"],
        opt.output(options, sources).file,
        opt.console(),
        options["trust_remote_code"],
        standardise,
        reading=opt.reading(options),
        choices=opt.choices(options, "prompt"),
    )
