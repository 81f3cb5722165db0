"""What is wrong with a run, ranked, each with the settings to change.

The evidence is what the guard did, what its rules see in hindsight, and what only the whole folder shows: the changes
on held-out data, by source too, and the timings.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import NamedTuple

from dsrlhf.config.stages import STAGES
from dsrlhf.report.advice import advice_for, ruled_out
from dsrlhf.report.outcome import (
    Shift,
    comparison,
    is_from_training_reward_model,
    pair_accuracy,
    ranking,
    score_change,
    teacher_change,
    teacher_trend,
    trend,
)
from dsrlhf.report.record import Record, has_score, is_overlapped
from dsrlhf.run.console import duration
from dsrlhf.run.guard.events import Event, Interventions, describe
from dsrlhf.run.guard.history import INDEPENDENT, SCORE, VAL_TEACHER_KL
from dsrlhf.run.guard.problems import Finding, Impact, Problem, Suggestion
from dsrlhf.run.guard.rules import RULES

_OPPOSITES = {"raise": "lower", "lower": "raise"}
_NOUNS = {
    "stop": "stop",
    "pause": "pause",
    "rollback": "rollback",
    "adjust": "adjustment",
    "warn": "warning",
    "oom": "out-of-memory error",
}
_PROBLEM_OF_RULE = {rule.name: rule.problem for rule in RULES} | {"unavailable": Problem.UNAVAILABLE}
# Healthy runs get these warnings too, so they count only if the last steps still show the problem.
_SEEN_IN_HINDSIGHT = {rule.problem for rule in RULES if rule.report}
# Without a reward all scores are 0, and prove nothing.
_OF_SCORES = (
    Problem.HACKING,
    Problem.EQUAL_SCORES,
    Problem.UNREADABLE_VERDICTS,
    Problem.LENGTH_DECIDES,
    Problem.POOR_CRITIC,
    Problem.HARDLY_MOVED,
)

_EQUAL_GROUPS_SHARE = 0.75  # a healthy run on right-or-wrong answers often has half
_MIN_GROUPS = 16
_GROUP_STEPS = 5
_LOSS_RISE = 0.05  # of a held-out loss, as a share of it. Validation has no sampling noise
_MIN_LOSS_RISE = 0.01  # in nats, as a loss near 0 changes by large shares
_LENGTH_BIAS = 0.15  # how much more often than the labels a reward model may prefer the longer reply
_PEAK_MARGINS = 1.5  # the best of many validations is partly luck, so a fall from it must be well beyond the interval
# Well above 1.96, as each source is another comparison and so another chance of a false alarm.
_SOURCE_STANDARD_ERRORS = 3.5
_MIN_SOURCE_PROMPTS = 10
_MIN_ACCURACY_FALL = 0.05
_MAX_SOURCES_NAMED = 3

_BETWEEN_STEPS = {
    "timing_s/testing": Problem.SLOW_VALIDATION,
    "timing_s/eval": Problem.SLOW_EVALUATION,
    "timing_s/save_checkpoint": Problem.SLOW_SAVING,
}
_MIN_TIME_SHARE = 0.3  # of the run's time
_MIN_SECONDS = 60


class RankedProblem(NamedTuple):
    """A problem that a stage has: what all its findings say, the gravest first, and what to change."""

    stage: str
    problem: Problem
    impact: Impact
    evidence: list[str]
    advice: list[Suggestion]


def ranked_problems(records: Sequence[Record]) -> list[RankedProblem]:
    """Of a run, or of all the stages of a pipeline. The most consequential comes first."""
    problems = [ranked for record in records if record.stage in STAGES for ranked in _problems_of(record)]
    problems.sort(key=lambda one: (list(Impact).index(one.impact), list(Problem).index(one.problem)))
    return list(_without_contradictions(problems))


def _problems_of(record: Record) -> Iterator[RankedProblem]:
    by_problem: dict[Problem, list[Finding]] = defaultdict(list)
    for find in (_from_events, _from_held_out_data, _from_last_steps, _from_sources, _from_timing):
        for finding in find(record):
            by_problem[finding.problem].append(finding)
    without = ruled_out(by_problem, record)
    for problem, findings in by_problem.items():
        findings.sort(key=lambda finding: list(Impact).index(finding.impact or finding.problem.impact))
        evidence = [finding.reason for finding in findings]
        impact = findings[0].impact or problem.impact
        yield RankedProblem(record.stage, problem, impact, evidence, advice_for(problem, record, without))


def _without_contradictions(problems: Sequence[RankedProblem]) -> Iterator[RankedProblem]:
    """None advises the opposite of a more severe one. It may be left with no advice."""
    advised: set[tuple[str, str, str]] = set()
    for ranked in problems:
        stage = ranked.stage
        advice = [one for one in ranked.advice if (stage, one.key, _OPPOSITES.get(one.verb)) not in advised]
        advised |= {(stage, one.key, one.verb) for one in advice}
        yield ranked._replace(advice=advice)


# The run's status, and what the guard and recovery did.


def _from_events(record: Record) -> Iterator[Finding]:
    state = record.status.get("state")
    reason = str(record.status.get("reason"))
    endings = [event for event in record.events if event.action in ("stop", "pause")]
    is_halted = state in ("stopped", "paused") and reason != "interrupted"
    ending = endings[-1] if is_halted and endings else None

    if state == "failed":
        problem = Problem.OUT_OF_MEMORY if "out of memory" in reason.lower() else Problem.FAILURE
        yield Finding(reason, problem=problem, impact=Impact.ENDED)
    if is_halted and not ending:
        yield Finding(reason, problem=Problem.GUARD, impact=Impact.ENDED)

    by_problem: dict[Problem, list[Event]] = defaultdict(list)
    for event in record.events:
        problem = _problem_of(event)
        if event.action in _NOUNS and not (event.action == "warn" and problem in _SEEN_IN_HINDSIGHT):
            by_problem[problem].append(event)
    for problem, events in by_problem.items():
        impact = Impact.ENDED if ending in events else _impact_of(problem, events)
        yield Finding(_events_in_words(events), problem=problem, impact=impact)


def _problem_of(event: Event) -> Problem:
    if event.action == "oom":
        return Problem.OUT_OF_MEMORY
    if event.action == "warn" and event.rule is None:  # the only two warnings that come from no guard rule
        return Problem.NO_EVALUATION if event.reason.startswith("No evaluation") else Problem.DAMAGED_CHECKPOINT
    return _PROBLEM_OF_RULE.get(event.rule or "", Problem.GUARD)


def _impact_of(problem: Problem, events: Sequence[Event]) -> Impact:
    actions = {event.action for event in events}
    if actions & {"rollback", "stop"}:
        return Impact.ROLLED_BACK
    # After a pause for a service, the run went on with its weights unharmed.
    if actions & {"pause", "adjust"} and problem is not Problem.UNAVAILABLE:
        return Impact.LEARNING
    return problem.impact


def _events_in_words(events: Sequence[Event]) -> str:
    counts = Counter(_NOUNS[event.action] for event in events)
    what = " and ".join(_counted(count, noun) for noun, count in counts.items())
    steps = sorted({event.step for event in events})
    when = f"at step {steps[0]}" if len(steps) == 1 else f"from step {steps[0]} to {steps[-1]}"
    link = ". The last" if len(events) > 1 else ""
    sentences = [f"{what} {when}{link}: {events[-1].reason}"]
    if undone := sum(event.step - event.to_step for event in events if event.to_step is not None):
        sentences.append(f"That undid {_counted(undone, 'step')}.")
    if factors := Interventions.after(events).in_force():
        sentences.append(f"The guard's changes for it: {describe(factors)}.")
    return " ".join(sentences)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}s" if count > 1 else f"{count} {noun}"


# The last steps of an RL run.


def _from_last_steps(record: Record) -> Iterator[Finding]:
    if record.stage != "ppo":
        return
    findings = list(_in_hindsight(record))
    if record.has_only_a_teacher:
        yield from (finding for finding in findings if finding.problem not in _OF_SCORES)
        yield from _left_teacher(record)
        return
    yield from findings
    if record.compares_groups and not any(finding.problem is Problem.EQUAL_SCORES for finding in findings):
        yield from _equal_groups(record)


def _in_hindsight(record: Record) -> Iterator[Finding]:
    doubts = {"always": ""}  # the conditions that hold, each with what to add to a finding
    if not _has_confirmed_gain(record):
        doubts["unless_gain_is_confirmed"] = " No gain on held-out data is confirmed."
    if not _score_rose(record):
        doubts["unless_score_rose"] = " The score has not risen."
    change = score_change(record)
    harms = set()
    for rule in RULES:
        if rule.report not in doubts or rule.problem in harms:
            continue
        finding = rule.ask(record.history, record.guard)
        if finding is None or finding.action == "watch":
            continue
        if finding.action == "rollback":  # and yet the run has kept these weights
            harms.add(rule.problem)
            yield replace(finding, impact=Impact.HARM)
        elif rule.problem is Problem.HIGH_KL and change and change.fell:
            yield replace(finding, reason=f"{finding.reason} Meanwhile {change.name} fell.", impact=Impact.HARM)
        else:
            yield replace(finding, reason=finding.reason + doubts[rule.report])


def _has_confirmed_gain(record: Record) -> bool:
    if verdict := comparison(record):
        return verdict.tone == "good"
    change = score_change(record)
    if not change and record.has_only_a_teacher:
        to_teacher = teacher_change(record)
        return to_teacher is not None and to_teacher.is_closer
    if not change or is_from_training_reward_model(record, change):
        return False
    if change.margin is None:  # then it is enough that the score has kept its gain
        best = max(record.values(change.name))
        return best - change.after < record.guard.fall_share * (best - change.before)
    return change.rose


def _score_rose(record: Record) -> bool:
    if shift := trend(record, SCORE):
        change = score_change(record)
        return shift.rose(2) or bool(change and change.rose)
    ends = record.ends(SCORE)
    return ends is not None and ends[1] > ends[0]


def _left_teacher(record: Record) -> Iterator[Finding]:
    """Only for runs without a reward, as a reward may rightly pull the policy away from the teacher."""
    change = teacher_change(record) or teacher_trend(record)
    if change and change.is_further:
        yield Finding(str(change), problem=Problem.LEFT_TEACHER, impact=Impact.HARM)


def _equal_groups(record: Record) -> Iterator[Finding]:
    groups: dict[tuple[int, int], list[float]] = defaultdict(list)
    for step in range(max(record.step - _GROUP_STEPS, 0) + 1, record.step + 1):
        for row in record.table("rollouts", step, ("group", "score", "kept")):
            if row.get("kept", True) and has_score(row):
                groups[step, row["group"]].append(row["score"])
    equal = [scores[0] for scores in groups.values() if len(scores) > 1 and len(set(scores)) == 1]
    if len(groups) >= _MIN_GROUPS and len(equal) >= _EQUAL_GROUPS_SHARE * len(groups):
        evidence = (
            f"In {len(equal)} of the last {len(groups)} groups ({len(equal) / len(groups):.0%}), all responses had the "
            f"same score, with a median of {median(equal):.3g}. Their advantages carry no signal."
        )
        yield Finding(evidence, problem=Problem.EQUAL_SCORES)


# Held-out data.


def _from_held_out_data(record: Record) -> Iterator[Finding]:
    yield from _against_the_start(record)
    yield from _rewards_parted(record)
    yield from _past_best(record)
    yield from _overfitting(record)
    yield from _length_bias(record)


def _against_the_start(record: Record) -> Iterator[Finding]:
    if verdict := comparison(record):
        if verdict.tone == "bad":
            yield Finding(verdict.details[0], problem=Problem.WORSE)
        elif verdict.tone == "unsure" and record.has_finished:
            yield Finding(" ".join([verdict.headline, *verdict.details[:1]]), problem=Problem.NO_GAIN)
    elif not any(record.series(name) for name in ("val/score", "val/loss", "val/accuracy", VAL_TEACHER_KL)):
        if record.rows and not record.settings.get("data.val_files"):
            evidence = f"It reached step {record.step} with no validation, and training metrics cannot show a gain."
            yield Finding(evidence, problem=Problem.NO_HELD_OUT)
    else:
        yield from {"ppo": _of_ppo, "sft": _of_sft, "kto": _of_kto}.get(record.stage, _of_pairs)(record)


def _of_ppo(record: Record) -> Iterator[Finding]:
    change = score_change(record)
    if not change and record.has_only_a_teacher:
        yield from _of_distillation(record)
    if not change or change.margin is None:
        return
    if change.fell:
        yield Finding(str(change), problem=Problem.WORSE)
    elif change.rose and is_from_training_reward_model(record, change):
        yield Finding(f"{change} That could be reward hacking.", problem=Problem.UNCONFIRMED_GAIN)
    elif not change.rose and record.has_finished:
        yield Finding(str(change), problem=Problem.NO_GAIN)


def _of_distillation(record: Record) -> Iterator[Finding]:
    change = teacher_change(record)
    if change and record.has_finished and not (change.is_closer or change.is_further):
        yield Finding(str(change), problem=Problem.NO_GAIN)


def _of_sft(record: Record) -> Iterator[Finding]:
    if not (ends := record.ends("val/loss")):
        return
    before, after = ends
    evidence = f"The held-out loss went from {before:.4g} to {after:.4g}."
    if after > before:
        yield Finding(evidence, problem=Problem.WORSE)
    elif after == before:
        yield Finding(evidence, problem=Problem.NO_GAIN)


def _of_kto(record: Record) -> Iterator[Finding]:
    if not (ranked := ranking(record)):
        return
    if ranked.share < 0.5 - ranked.margin:
        yield Finding(str(ranked), problem=Problem.WORSE)
    elif ranked.share <= 0.5 + ranked.margin and record.has_finished:
        yield Finding(str(ranked), problem=Problem.NO_GAIN)


def _of_pairs(record: Record) -> Iterator[Finding]:
    accuracy = pair_accuracy(record)
    if not accuracy or not accuracy.pairs:
        return
    evidence = f"Its held-out accuracy is {accuracy.share:.1%}. {accuracy}"
    if accuracy.share < accuracy.baseline - accuracy.margin:
        yield Finding(evidence, problem=Problem.WORSE)
    elif accuracy.share <= accuracy.baseline + accuracy.margin and record.has_finished:
        yield Finding(evidence, problem=Problem.NO_GAIN)


def _rewards_parted(record: Record) -> Iterator[Finding]:
    """Over the whole run, and each beyond its interval. The guard cannot wait for that, and acts on less."""
    independent = score_change(record, INDEPENDENT)
    trained_on = score_change(record, "val/score")
    if independent and trained_on and independent.fell and trained_on.rose:
        evidence = (
            f"The held-out score rose from {trained_on.before:.3g} to {trained_on.after:.3g}, while the independent "
            f"reward fell from {independent.before:.3g} to {independent.after:.3g}."
        )
        yield Finding(evidence, problem=Problem.HACKING, impact=Impact.HARM)


def _past_best(record: Record) -> Iterator[Finding]:
    change = score_change(record)
    if not change or change.margin is None:
        return
    step, best = max(record.series(change.name), key=lambda point: point[1])
    gain = best - change.before
    min_fall = max(_PEAK_MARGINS * change.margin, record.guard.fall_share * gain)
    if gain > change.margin and best - change.after > min_fall:
        evidence = f"{change.name} was {best:.3g} at step {step:.0f}, and ended at {change.after:.3g}."
        yield Finding(evidence, problem=Problem.PAST_BEST)


def _overfitting(record: Record) -> Iterator[Finding]:
    if losses := record.series("val/loss"):
        step, best = min(losses, key=lambda point: point[1])
        last = losses[-1][1]
        if step and _loss_rose(best, last):
            evidence = f"The held-out loss was {best:.3g} at step {step:.0f}, and ended at {last:.3g}."
            yield Finding(evidence, problem=Problem.OVERFITTING)


def _loss_rose(before: float, after: float) -> bool:
    return after - before > max(_LOSS_RISE * before, _MIN_LOSS_RISE)


def _length_bias(record: Record) -> Iterator[Finding]:
    by_model = record.ends("val/prefers_longer")
    by_labels = record.ends("val/chosen_is_longer")
    accuracy = pair_accuracy(record)
    if not (by_model and by_labels and accuracy):
        return
    min_gap = max(_LENGTH_BIAS, accuracy.margin) if accuracy.pairs else _LENGTH_BIAS
    if by_model[-1] - by_labels[-1] > min_gap:
        evidence = (
            f"It prefers the longer reply in {by_model[-1]:.0%} of held-out pairs, and the labels do in "
            f"{by_labels[-1]:.0%}. A policy trained against it will learn to write longer replies."
        )
        yield Finding(evidence, problem=Problem.PREFERS_LONGER)


# A data source that got worse, which the mean over all of them hides.


def _from_sources(record: Record) -> Iterator[Finding]:
    held_out = [*_held_out_scores(record), *_held_out_losses(record), *_held_out_accuracies(record)]
    falls = held_out or list(_training_scores(record))
    for evidence in falls[:_MAX_SOURCES_NAMED]:
        yield Finding(evidence, problem=Problem.SOURCE_FELL)
    if len(falls) > _MAX_SOURCES_NAMED:
        yield Finding(f"{len(falls) - _MAX_SOURCES_NAMED} more got worse too.", problem=Problem.SOURCE_FELL)


def _held_out_scores(record: Record) -> Iterator[str]:
    """The metrics have no standard error by source, so this reads the responses."""
    overall = record.ends("val/score")
    if not (overall and overall[1] > overall[0] and record.sources("score")):
        return
    steps = [int(step) for step, _ in record.series("val/score")]
    first = _prompt_scores(record, steps[0])
    last = _prompt_scores(record, steps[-1])
    for source in sorted(first.keys() & last.keys()):
        shift = Shift.between(first[source], last[source])
        if shift and len(last[source]) >= _MIN_SOURCE_PROMPTS and shift.fell(_SOURCE_STANDARD_ERRORS):
            yield _source_in_words(source, "held-out score", (shift.before, shift.after), overall)


def _prompt_scores(record: Record, step: int) -> dict[str, list[float]]:
    """By source, the mean score of each validation prompt."""
    scores: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in record.table("validation", step, ("source", "group", "score")):
        if row.get("source") and has_score(row):
            scores[row["source"]][row["group"]].append(row["score"])
    return {source: [fmean(group) for group in groups.values()] for source, groups in scores.items()}


def _held_out_losses(record: Record) -> Iterator[str]:
    overall = record.ends("val/loss")
    if not (overall and overall[1] < overall[0]):
        return
    for source in record.sources("loss"):
        own = record.ends(f"val/source/{source}/loss")
        if own and _loss_rose(*own):
            yield _source_in_words(source, "held-out loss", own, overall)


def _held_out_accuracies(record: Record) -> Iterator[str]:
    """The number of a source's pairs is not logged, so the noise is estimated from one validation to the next."""
    overall = trend(record, "val/accuracy")
    if not (overall and overall.after > overall.before):
        return
    for source in record.sources("accuracy"):
        own = trend(record, f"val/source/{source}/accuracy")
        if own and own.fell(_SOURCE_STANDARD_ERRORS) and own.before - own.after > _MIN_ACCURACY_FALL:
            means = (overall.before, overall.after)
            yield _source_in_words(source, "held-out accuracy", (own.before, own.after), means)


def _training_scores(record: Record) -> Iterator[str]:
    overall = trend(record, SCORE)
    if not (overall and overall.after > overall.before):
        return
    for source in record.sources("score"):
        own = trend(record, f"source/{source}/score")
        if own and own.fell(_SOURCE_STANDARD_ERRORS):
            yield _source_in_words(source, "training score", (own.before, own.after), (overall.before, overall.after))


def _source_in_words(source: str, what: str, own: tuple[float, float], overall: tuple[float, float]) -> str:
    return (
        f"The {what} of {source} went from {own[0]:.3g} to {own[1]:.3g}, "
        f"and the mean from {overall[0]:.3g} to {overall[1]:.3g}."
    )


# Time spent on other things than training.


def _from_timing(record: Record) -> Iterator[Finding]:
    if not record.series("timing_s/step"):
        return
    total = sum(sum(record.values(name)) for name in ("timing_s/step", *_BETWEEN_STEPS))
    yield from _slow_generation(record, total)
    for name, problem in _BETWEEN_STEPS.items():
        times = record.values(name)
        spent = sum(times)
        avoidable = spent - max(times, default=0)  # at least one happens, whatever the frequency
        if _is_significant(avoidable, total):
            evidence = f"It took {duration(spent)} of {duration(total)}, or {spent / total:.0%}."
            yield Finding(evidence, problem=problem)


def _slow_generation(record: Record, total: float) -> Iterator[Finding]:
    if is_overlapped(record.rows[-1]):
        waits = record.values("timing_s/wait_for_sampler")
        avoidable = sum(waits[1:])  # nothing can overlap the first step's generation
        if _is_significant(avoidable, total):
            idle = sum(record.values("timing_s/wait_for_trainer"))
            evidence = (
                f"The trainer waited for the sampler for {duration(sum(waits))} of {duration(total)}, "
                f"or {sum(waits) / total:.0%}. The sampler was idle for {duration(idle)}."
            )
            yield Finding(evidence, problem=Problem.SLOW_GENERATION)
    elif record.settings.get("rollout.max_staleness") == "0":
        rows = [row for row in record.rows if not is_overlapped(row)]
        generating = sum(row.get("timing_s/gen", 0) for row in rows)
        sampling = generating + sum(row.get("timing_s/reward", 0) for row in rows)
        steps = sum(row.get("timing_s/step", 0) for row in rows)
        avoidable = steps - sampling  # overlapping the two hides the shorter one
        if generating > steps / 2 and _is_significant(avoidable, total):
            evidence = (
                f"Generation took {generating / steps:.0%} of the steps' time. A sampler with devices of its own "
                f"could work during the updates, and save up to {duration(avoidable)} of {duration(total)}."
            )
            yield Finding(evidence, problem=Problem.SLOW_GENERATION)


def _is_significant(seconds: float, total: float) -> bool:
    return seconds >= _MIN_SECONDS and seconds >= _MIN_TIME_SHARE * total
