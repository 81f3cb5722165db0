"""`eval` and `score`, for the command line and for Python. Under a launcher, every rank makes the same calls."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import gettempdir
from typing import Any

from dsrlhf.config.eval import EvalCommandSettings, PairEvalSettings
from dsrlhf.config.loading import fields, load_command_settings
from dsrlhf.config.reward import ScoringSettings
from dsrlhf.config.sections import typed
from dsrlhf.config.syntax import Flat, read_yaml
from dsrlhf.data import images
from dsrlhf.data.image_rows import ImageRules
from dsrlhf.data.importing.cells import Choices
from dsrlhf.data.importing.conversion import Conversion
from dsrlhf.data.importing.direct import stage_choices
from dsrlhf.data.importing.readers import Reading
from dsrlhf.data.importing.sources import Source, find_sources, shown
from dsrlhf.data.ownership import require_outside, require_own
from dsrlhf.envs.starting import started_envs
from dsrlhf.errors import InputError
from dsrlhf.eval.of_run import with_run_settings
from dsrlhf.eval.offline import OfflineReward, score_file
from dsrlhf.eval.reward_models import PairTask, is_reward_model, judge_reward_models
from dsrlhf.eval.scoring import load_task
from dsrlhf.eval.summary import RESULT_FILES, Summary, conclusion, table
from dsrlhf.files import claim, writing
from dsrlhf.report.page import write_report
from dsrlhf.rewards.functions import RewardFunctions, check_parts
from dsrlhf.run.console import Console

Callables = Mapping[str, Callable[..., Any]]  # a script's, by their entry in a setting


def evaluate(
    names: Sequence[str],
    given: Flat,
    config: Path | None,
    out: Path,
    console: Console,
    trust_remote_code: bool = False,
    callables: Callables | None = None,
    trust_run: bool = False,
) -> Summary:
    """Language models on prompts, or reward models on pairs. `given` are dotted settings, which override `config`."""
    if not names or len(set(names)) < len(names):
        raise InputError(f"Name one model, or several different ones, and not {' '.join(names) or 'none'}.")
    given = (read_yaml(config) if config else {}) | given
    out = out.expanduser()
    scorers = [name for name in names if is_reward_model(name, trust_remote_code)]
    if not scorers:
        summary = _of_policies(names, given, out, console, trust_remote_code, callables, trust_run)
    elif len(scorers) == len(names):
        summary = _of_reward_models(names, given, out, console, trust_remote_code, trust_run)
    else:
        raise InputError(
            f"{scorers[0]} is a reward model, and does not compare with a language model. To score responses with it, "
            f"write --model {scorers[0]}."
        )
    outcome = conclusion(summary)
    console.table(table(summary))
    console.say(outcome.headline, bold=True)
    console.say("\n".join(outcome.details))
    if _is_main_rank():
        rows = "Scores" if scorers else "Responses"
        console.say(f"\n{rows}: {out / summary.rows_file}\nReport: {write_report([out])}")
    return summary


def _of_policies(
    names: Sequence[str],
    given: Flat,
    out: Path,
    console: Console,
    trust_remote_code: bool,
    callables: Callables | None,
    trust_run: bool,
) -> Summary:
    # A run's convention suits its own prompts. Other files may hold as text what it saw as chats.
    may_not_suit = bool(given.get("eval.files")) and "data.convention" not in given
    given, notes = with_run_settings(names, given, trust_run)
    for note in notes:
        console.say(note)
    settings = load_command_settings(EvalCommandSettings, "eval", given)
    parts = settings.parts()
    check_parts(parts)
    with closing(RewardFunctions.load(parts, callables)) as reward_fns, ExitStack() as stack:
        envs = stack.enter_context(started_envs(settings.env, console.say, callables))
        if envs and not (parts or envs.description.gives_rewards):
            raise InputError("The environment gives no reward. Name one, with --rule, --function, --model or --judge.")
        if envs:
            envs.takes_snapshots = reward_fns.reads_environments
            envs.is_only_reward = not parts
        data = settings.data
        convention = "undecided" if may_not_suit and data.convention == "trl" else data.convention
        rules = ImageRules.of_models(*names, fetches=data.fetch_images)
        task = load_task(settings.eval, reward_fns, data.chat_template_kwargs, rules, envs, data.prompt_key, convention)
        for note in task.notes:
            console.say(note)
        task.notes += notes
        stack.enter_context(_claimed(out, settings.eval.files))

        from dsrlhf.eval.comparing import Evaluation  # it imports torch

        return Evaluation(settings, task, reward_fns, out, console, trust_remote_code, envs).run(names)


def _of_reward_models(
    names: Sequence[str], given: Flat, out: Path, console: Console, trust_remote_code: bool, trust_run: bool
) -> Summary:
    if keys := (given.keys() & fields(EvalCommandSettings, given=given).keys()) - fields(PairEvalSettings).keys():
        raise InputError(
            f"{names[0]} is a reward model, which is judged on pairs. {min(keys)} does nothing there. Remove it."
        )
    given, notes = (given, []) if given.get("eval.files") else with_run_settings(names, given, trust_run)
    prompt_key = given.pop("data.prompt_key", None)  # only the run can have set these three
    given.pop("data.convention", None)
    fetches = typed(given.pop("data.fetch_images", False))
    choices = stage_choices("preference", {"prompt": prompt_key} if prompt_key else {})
    settings = load_command_settings(PairEvalSettings, "eval", given)
    sources = find_sources(settings.eval.files, "eval.files", "test", notes.append)
    with Conversion.of(sources, Reading(), choices, Path(gettempdir())) as data:
        rules = ImageRules.of_models(*names, fetches=fetches)
        task = PairTask(data, ", ".join(map(shown, sources)), settings.eval.limit, rules)
        task.notes += notes
        with _claimed(out, settings.eval.files):
            return judge_reward_models(names, task, settings, out, console, trust_remote_code)


@contextmanager
def _claimed(out: Path, inputs: Sequence[str]) -> Iterator[None]:
    if (out / "status.json").exists():
        raise InputError(f"--out {out} is a run folder. Choose another, such as {out.parent / 'eval'}.")
    results = [out / name for name in RESULT_FILES]
    require_own([*results, out / "report.html", out / ".lock"], "Or choose another --out.")
    require_outside({file: Path(file) for file in inputs}, results, "Choose another --out.")
    with ExitStack() as stack:
        with writing(out, resumes=False):
            out.mkdir(parents=True, exist_ok=True)
            if _is_main_rank():
                stack.callback(claim(out).release)
        stack.enter_context(images.kept_in(out / images.FOLDER))
        yield


def score(
    sources: Sequence[Source],
    given: Flat,
    config: Path | None,
    out: Path,
    console: Console,
    trust_remote_code: bool = False,
    standardise: bool = False,
    callables: Callables | None = None,
    reading: Reading | None = None,
    choices: Choices | None = None,
    each_rank_writes: bool = False,
) -> None:
    """Rank 0 writes the Parquet file `out`, or else each rank its own."""
    settings = load_command_settings(ScoringSettings, "score", (read_yaml(config) if config else {}) | given)
    writes = each_rank_writes or _is_main_rank()
    with OfflineReward(settings, console, trust_remote_code, not standardise, callables) as scorer:
        console.say(score_file(sources, reading or Reading(), choices or Choices("prompt"), scorer, out, writes))


def _is_main_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"
