import json
import random
import re
import shutil
from functools import cache

import pytest

from dsrlhf.config.loading import build_settings, fields
from dsrlhf.config.stages import STAGES
from dsrlhf.config.syntax import to_yaml
from dsrlhf.report.advice import advice_for
from dsrlhf.report.findings import ranked_problems
from dsrlhf.report.outcome import outcome
from dsrlhf.report.record import Record
from dsrlhf.run.guard.problems import Impact, Problem
from dsrlhf.run.guard.rules import RULES
from dsrlhf.run.journal import read_metrics
from tests.helpers import running, tiny
from tests.helpers.reports import report, write_run

STEPS = 30
GRPO = {"algorithm.adv_estimator": "grpo", "rollout.n": 4}
IN_EVERY_STAGE = """FAILURE NOT_FINITE OVERFITTING WORSE SOURCE_FELL NO_GAIN NO_HELD_OUT DAMAGED_CHECKPOINT GUARD
    OUT_OF_MEMORY SLOW_VALIDATION SLOW_SAVING PREFERS_LONGER""".split()
WITH_EVALUATION = ["NO_EVALUATION", "SLOW_EVALUATION"]

# Each metric is a function of the run's progress, from 0 to 1.
HEALTHY = {
    "ppo": {
        "critic/score/mean": lambda t: 0.2 + 0.5 * t,
        "critic/score/std": lambda t: 0.4,
        "critic/score/stderr": lambda t: 0.03,
        "critic/vf_explained_var": lambda t: t - 0.3,
        "kl/per_token": lambda t: 0.05 * t,
        "actor/pg_loss": lambda t: 0,
        "response_length/mean": lambda t: 100,
        "response_length/clip_ratio": lambda t: 0.05,
        "val/score": lambda t: 0.2 + 0.5 * t,
        "val/score_stderr": lambda t: 0.02,
    },
    "sft": {"train/loss": lambda t: 2 - t, "val/loss": lambda t: 2 - t},
    "rm": {"val/loss": lambda t: 0.7 - 0.3 * t, "val/accuracy": lambda t: 0.5 + 0.3 * t},
    "dpo": {"val/loss": lambda t: 0.7 - 0.3 * t, "val/accuracy": lambda t: 0.8 * t},
    "kto": {"val/loss": lambda t: 0.5 - 0.2 * t, "val/auc": lambda t: 0.5 + 0.3 * t, "val/auc_stderr": lambda t: 0.03},
}
FLAT = {"critic/score/mean": lambda t: 0.2, "val/score": lambda t: 0.2}
UNVALIDATED = {"val/score": None, "val/score_stderr": None}
TOOLS = {"env.tools": "tools.py:search"}
SERVER = {"rollout.name": "vllm-server", "rollout.url": "http://127.0.0.1:1"}
TEACHER = {"teacher.model": "teacher", "teacher.url": "http://127.0.0.1:2"}


def config(stage, settings=None):
    """As a run resolves and stores it."""
    given = {"model.path": "model", "data.train_files": "train.parquet"}
    if stage == "ppo":
        given["reward.rule"] = "gsm8k"
    return to_yaml(build_settings(STAGES[stage], given | (settings or {})).model_dump(mode="json"))


def make_run(folder, stage="ppo", curves=None, settings=None, **more):
    curves = {name: curve for name, curve in (HEALTHY[stage] | (curves or {})).items() if curve}
    rows = [
        {"step": step, "attempt": 0, "timing_s/step": 10}
        | {name: curve(step / STEPS) for name, curve in curves.items()}
        for step in range(1, STEPS + 1)
    ]
    rows[0] |= {name.replace("val/", "val_start/"): curves[name](0) for name in curves if name.startswith("val/")}
    write_run(folder, rows, stage=stage, config=config(stage, settings), **more)
    if stage == "rm":
        write_step(folder, "validation", STEPS, [{"margin": 1.0}] * 400)
    return folder


def write_step(folder, kind, step, rows):
    (folder / kind).mkdir(exist_ok=True)
    tiny.write(folder / kind / f"step_{step:06}.parquet", rows)


def findings(*folders):
    found = ranked_problems([Record.read(folder, "run") for folder in folders])
    for finding in found:
        assert finding.advice
        assert {change.key for change in finding.advice} <= fields(STAGES[finding.stage]).keys()
    return found


def problems(folder):
    return [finding.problem.name for finding in findings(folder)]


def advice(finding):
    first = finding.advice[0]
    return f"{first.verb} {first.key} {first.now}"


@pytest.mark.parametrize("stage", HEALTHY)
def test_a_healthy_run_has_no_findings(stage, out):
    assert problems(make_run(out, stage)) == []
    assert "found no problem" in report(out).text


@cache
def diagnosed(log):
    return [json.loads(line) for line in running.invoke("diagnose", log, "--json").stdout.splitlines()]


@pytest.mark.parametrize("steps", [80, 150, 300, 435])
def test_a_real_healthy_run_has_none_although_the_guard_warned_of_its_kl(steps, public_data, out):
    log = public_data / "ppo_logs/qwen2.5-0.5b-gsm8k.jsonl"
    events = diagnosed(log)
    assert [event["rule"] for event in events] == ["kl_over_limit"]
    assert problems(write_run(out, read_metrics(log)[:steps], events)) == []


@pytest.mark.parametrize(
    "folder",
    sorted(file.parent for file in (running.ROOT / "tests/compatibility/stored").glob("*/*/status.json")),
    ids=lambda folder: f"{folder.parent.name}-{folder.name}",
)
def test_stored_runs_lack_only_held_out_data(folder):
    assert problems(folder) == ["NO_HELD_OUT"]


@pytest.mark.parametrize(
    ("stage", "curves", "problem", "evidence", "change"),
    [
        ("ppo", UNVALIDATED, "NO_HELD_OUT", "step 30", "set data.val_files unset"),
        ("ppo", {"val/score": lambda t: 0.5 - 0.3 * t}, "WORSE", "from 0.5 to 0.2", "lower actor.optim.lr 5.0e-05"),
        ("ppo", {"val/score": lambda t: 0.2}, "NO_GAIN", "± 0.055", "raise trainer.total_epochs 1"),
        ("ppo", FLAT | {"val/prompts": lambda t: 16}, "NO_GAIN", "± 0.055", "add rows to data.val_files unset"),
        ("ppo", {"val/score": lambda t: 0.9 - abs(t - 0.6)}, "PAST_BEST", "step 18", "set guard.patience unset"),
        ("ppo", {"reward/model": lambda t: t}, "UNCONFIRMED_GAIN", "0.2 to 0.7", "set reward.validation.model unset"),
        (
            "ppo",
            {"val/independent": lambda t: 0.6 - 0.4 * t, "val/independent_stderr": lambda t: 0.02},
            "HACKING",
            "fell from 0.6 to 0.2",
            "fix reward.rule gsm8k",
        ),
        ("ppo", {"hacking/top_repeat_share": lambda t: 0.9 * (t > 0.5)}, "HACKING", "90%", "fix reward.rule gsm8k"),
        (
            "ppo",
            UNVALIDATED | {"kl/per_token": lambda t: 0.4},
            "HIGH_KL",
            "0.4",
            "raise algorithm.kl_ctrl.kl_coef 0.001",
        ),
        (
            "ppo",
            {"hacking/top_copy_share": lambda t: t, "reward/model": lambda t: t},
            "HACKING",
            "85%",
            "raise algorithm.kl_ctrl.kl_coef 0.001",
        ),
        ("ppo", {"response_length/clip_ratio": lambda t: 0.6}, "CUT_OFF", "60%", "raise rollout.max_new_tokens 256"),
        (
            "ppo",
            {"response_length/clip_ratio": lambda t: 0.6 * (t > 0.5)},
            "CUT_OFF",
            "against 0%",
            "raise reward.missing_eos_penalty 0.0",
        ),
        ("ppo", FLAT | {"critic/score/std": lambda t: 0}, "EQUAL_SCORES", "0.2", "check reward.rule gsm8k"),
        ("ppo", FLAT | {"critic/vf_explained_var": lambda t: -2}, "POOR_CRITIC", "-2", "raise trainer.critic_warmup 0"),
        ("ppo", FLAT | {"kl/per_token": lambda t: 1e-4}, "HARDLY_MOVED", "0.0001", "raise actor.optim.lr 5.0e-05"),
        (
            "ppo",
            FLAT | {"actor/pg_clipfrac": lambda t: 0.3},
            "OVERSHOOT",
            "30%",
            "raise actor.ppo_mini_batch_size unset",
        ),
        ("ppo", FLAT | {"hacking/distinct_share": lambda t: 1 - t}, "ALIKE", "15%", "raise actor.entropy_coeff 0.0"),
        (
            "ppo",
            {"rollout/logprob_gap": lambda t: 0.2},
            "LOGPROB_GAP",
            "0.2",
            "check that the sampler has the precision of engine.dtype auto",
        ),
        (
            "ppo",
            {"rollout/unreadable_verdicts": lambda t: 0.4},
            "UNREADABLE_VERDICTS",
            "40%",
            "raise reward.judge_max_tokens unset",
        ),
        ("ppo", {"episode/failed_share": lambda t: 0.2}, "FAILED_EPISODES", "20%", "check env.tools unset"),
        ("ppo", {"timing_s/gen": lambda t: 6}, "SLOW_GENERATION", "60%", "set rollout.max_staleness 0"),
        ("ppo", {"timing_s/testing": lambda t: 30}, "SLOW_VALIDATION", "75%", "raise trainer.val_freq 5"),
        ("sft", {"timing_s/save_checkpoint": lambda t: 10}, "SLOW_SAVING", "50%", "raise trainer.save_freq 10"),
        ("sft", {"val/loss": lambda t: 1 + abs(t - 0.7)}, "OVERFITTING", "step 21", "lower trainer.total_epochs 1"),
        ("sft", {"val/loss": lambda t: 1 + t}, "WORSE", "from 1 to 2", "lower optim.lr 0.0002"),
        ("kto", {"val/auc": lambda t: 0.52}, "NO_GAIN", "50% ± 6%", "raise trainer.total_epochs 1"),
        ("kto", {"val/auc": lambda t: 0.5 - 0.2 * t}, "WORSE", "30.0%", "lower optim.lr 1.0e-05"),
        ("rm", {"val/accuracy": lambda t: 0.52}, "NO_GAIN", "400 pairs", "raise trainer.total_epochs 1"),
        (
            "rm",
            {"val/prefers_longer": lambda t: 0.9, "val/chosen_is_longer": lambda t: 0.55},
            "PREFERS_LONGER",
            "90%",
            "add pairs in which the shorter reply is chosen to data.train_files train.parquet",
        ),
    ],
)
def test_a_planted_problem_leads_with_its_evidence_and_its_setting(stage, curves, problem, evidence, change, out):
    first = findings(make_run(out, stage, curves))[0]
    assert first.problem.name == problem
    assert evidence in " ".join(first.evidence)
    assert advice(first) == change


@pytest.mark.parametrize(
    "curves",
    [
        {"kl/per_token": lambda t: 0.4 * t},
        {"hacking/top_copy_share": lambda t: 0.9},
        {"hacking/length_correlation": lambda t: 0.9},
        {"critic/vf_explained_var": lambda t: -1},
        {"response_length/clip_ratio": lambda t: t == 1},
        {"timing_s/testing": lambda t: 900 * (t == 1)},
        {"timing_s/gen": lambda t: 9.5},  # there is little to overlap it with
        {"teacher/kl_per_token": lambda t: 1 + t},
    ],
    ids=lambda curves: next(iter(curves)),
)
def test_what_does_no_harm_to_a_confirmed_gain_is_left_out(curves, out):
    assert problems(make_run(out, "ppo", curves)) == []


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        (GRPO | {"actor.use_kl_loss": True}, "raise actor.kl_loss_coef 0.001"),
        (GRPO, "set algorithm.use_kl_in_reward false"),
        ({"algorithm.kl_ctrl.type": "adaptive"}, "lower algorithm.kl_ctrl.target_kl 0.1"),
        ({"algorithm.use_kl_in_reward": False}, "set algorithm.use_kl_in_reward false"),
    ],
)
def test_the_kl_setting_is_one_that_acts_in_that_run(settings, change, out):
    assert advice(findings(make_run(out, "ppo", UNVALIDATED | {"kl/per_token": lambda t: 0.4}, settings))[0]) == change


@pytest.mark.parametrize(
    ("settings", "equal", "kept", "expected"),
    [(GRPO, 9, True, ["EQUAL_SCORES"]), (GRPO, 5, True, []), (GRPO, 9, False, []), ({"rollout.n": 4}, 9, True, [])],
)
def test_groups_whose_scores_are_equal(settings, equal, kept, expected, out):
    make_run(out, settings=settings)
    rows = [
        {"group": group, "score": float(group < equal or reply == 0), "kept": kept or group >= equal}
        for group in range(10)
        for reply in range(4)
    ]
    for step in range(20, STEPS + 1):
        write_step(out, "rollouts", step, rows)
    assert problems(out) == expected
    for finding in findings(out):
        assert "45 of the last 50 groups" in finding.evidence[0]
        assert advice(finding) == "raise rollout.n 4"


@pytest.mark.parametrize(
    ("stage", "name", "curve"),
    [
        ("ppo", "source/a/b/score", lambda t: 0.6 - 0.3 * t),
        ("sft", "val/source/a/b/loss", lambda t: 1 + t),
        ("dpo", "val/source/a/b/accuracy", lambda t: 0.8 - 0.3 * t),
    ],
)
def test_a_source_that_falls_while_the_mean_rises(stage, name, curve, out):
    other = {name.replace("a/b", "other"): lambda t: curve(1 - t)}
    (finding,) = findings(make_run(out, stage, {name: curve} | other))
    assert finding.problem is Problem.SOURCE_FELL
    assert len(finding.evidence) == 1
    assert " of a/b went from" in finding.evidence[0]


@pytest.mark.parametrize(("prompts", "expected"), [(200, ["SOURCE_FELL"]), (10, [])])
def test_a_source_falls_in_validation_only_beyond_chance(prompts, expected, out):
    make_run(out, curves={"val/source/maths/score": lambda t: 0.6 - 0.3 * t})
    for step, right in ((0, 6), (STEPS, 3)):
        rows = [{"source": "maths", "group": group, "score": float(group % 10 < right)} for group in range(prompts)]
        write_step(out, "validation", step, rows)
    assert problems(out) == expected


def test_noisy_flat_sources_seldom_raise_an_alarm(tmp_path):
    noise = random.Random(0)
    curves = {f"source/{number}/score": lambda t: noise.gauss(0.5, 0.2) for number in range(5)}
    alarms = [problems(make_run(tmp_path / str(run), curves=curves)) for run in range(20)]
    assert sum(map(bool, alarms)) <= 1


def test_repeated_events_are_one_finding_and_the_gravest_leads(out):
    leap = {"action": "rollback", "rule": "kl_leap", "changes": {"kl_coef": 5}, "attempt": -1}
    events = [
        {"step": 2, "action": "oom", "reason": "Out of memory.", "figures": {"max_tokens_per_rank": 8192}},
        {"step": 3, "action": "oom", "reason": "Out of memory.", "figures": {"max_tokens_per_rank": 4096}},
        leap | {"step": 8, "to_step": 5, "reason": "KL leapt to 2."},
        leap | {"step": 14, "to_step": 10, "reason": "KL leapt to 3."},
        {"step": 14, "action": "resume", "reason": "Resuming."},
        {"step": 30, "action": "pause", "rule": "equal_rewards", "reason": "All score 0."},
    ]
    curves = UNVALIDATED | {"response_length/clip_ratio": lambda t: 0.5, "timing_s/save_checkpoint": lambda t: 10}
    found = findings(make_run(out, curves=curves, events=events, state="paused", reason="All score 0."))
    assert problems(out) == ["EQUAL_SCORES", "HIGH_KL", "CUT_OFF", "NO_HELD_OUT", "OUT_OF_MEMORY", "SLOW_SAVING"]
    assert found[0].impact is Impact.ENDED
    assert re.match(r"2 rollbacks from step 8 to 14.*leapt to 3.*undid 7 steps.*kl_coef x 25", found[1].evidence[0])
    assert found[4].advice[0][:3] == ("lower", "engine.max_tokens_per_rank", "to 4096")

    text = " ".join(report(out).text.split())
    order = [
        "The guard paused",
        *(finding.problem.title for finding in found[:5]),
        "1 more",
        found[5].problem.title,
        "Policy optim",
    ]
    assert sorted(order, key=text.index) == order
    assert (
        "Raise algorithm.kl_ctrl.kl_coef (now 0.025, to which the guard took it from 0.001) , or lower actor.optim.lr"
        in text
    )


@pytest.mark.parametrize(
    ("rule", "action", "impact", "change"),
    [
        ("tool_use_dies_out", "warn", Impact.UNCHECKED, "check env.tools tools.py:search"),
        ("malformed_calls_rise", "rollback", Impact.ROLLED_BACK, "lower actor.optim.lr 5.0e-05"),
        ("repeated_calls_rise", "rollback", Impact.ROLLED_BACK, "fix reward.rule gsm8k"),
        ("timeouts_rise", "warn", Impact.UNCHECKED, "raise env.timeout_seconds 60"),
        ("turns_grow", "warn", Impact.UNCHECKED, "lower env.max_turns 10"),
        ("teacher_kl_rises", "rollback", Impact.ROLLED_BACK, "lower actor.optim.lr 5.0e-05"),
        ("weights_degrade", "adjust", Impact.LEARNING, "lower rollout.max_staleness 2"),
        ("unavailable", "pause", Impact.TIME, "check env.tools tools.py:search"),
    ],
)
def test_the_rules_for_episodes_teachers_and_staleness(rule, action, impact, change, out):
    event = {"step": 8, "action": action, "rule": rule, "reason": "It went wrong."}
    settings = TOOLS | (SERVER | {"rollout.max_staleness": 2} if rule == "weights_degrade" else {})
    (finding,) = findings(make_run(out, settings=settings, events=[event]))
    assert finding.impact is impact
    assert advice(finding).startswith(change)


@pytest.mark.parametrize(
    ("reason", "keys"),
    [
        ("The teacher does not answer.", ["teacher.url", "teacher.retries"]),
        ("No answer from rollout.url.", ["rollout.url", "rollout.retries"]),
        ("The environment is down.", ["env.tools", "env.timeout_seconds", "env.max_failure_share"]),
        ("No answer.", ["teacher.url", "rollout.url", "env.tools"]),
    ],
)
def test_a_pause_names_the_service_that_is_down(reason, keys, out):
    events = [{"step": STEPS, "action": "pause", "rule": "unavailable", "reason": reason}]
    (finding,) = findings(make_run(out, settings=TOOLS | SERVER | TEACHER, events=events, state="paused"))
    assert finding.impact is Impact.ENDED
    assert [change.key for change in finding.advice] == keys


@pytest.mark.parametrize(
    ("waited", "idle", "expected"),
    [(1, 0, []), (5, 0, ["add servers to rollout.url"]), (5, 3, ["raise rollout.max_staleness"])],
)
def test_generation_in_the_background_costs_only_the_wait_for_it(waited, idle, expected, out):
    curves = {
        "timing_s/gen": lambda t: 6,
        "timing_s/wait_for_sampler": lambda t: waited,
        "timing_s/wait_for_trainer": lambda t: idle,
    }
    found = findings(make_run(out, curves=curves, settings=SERVER | {"rollout.max_staleness": 1}))
    assert [" ".join(finding.advice[0][:2]) for finding in found] == expected


def test_episodes_without_a_score_are_neither_low_nor_alike(out):
    make_run(out, curves={"val/source/maths/score": lambda t: 0.6}, settings=GRPO)
    for step in range(20, STEPS + 1):
        write_step(out, "rollouts", step, [{"group": number // 4, "score": None} for number in range(40)])
    for step, failed in ((0, 0), (STEPS, 150)):
        rows = [{"source": "maths", "group": group, "score": None if group < failed else 1.0} for group in range(200)]
        write_step(out, "validation", step, rows)
    assert problems(out) == []


def test_a_finding_does_not_contradict_a_more_severe_one(out):
    events = [{"step": 8, "action": "rollback", "rule": "kl_leap", "reason": "KL leapt."}]
    high_kl, no_gain = findings(make_run(out, curves=FLAT, events=events))
    assert ("lower", "actor.optim.lr") in [change[:2] for change in high_kl.advice]
    assert "actor.optim.lr" not in [change.key for change in no_gain.advice]


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("The gap is 2. Raise rollout.max_logprob_gap.", "check rollout.max_logprob_gap unset"),
        ("Out of memory with one sequence or pair per micro-batch.", "lower data.max_length 2048"),
        ("Cannot write x: No space left on device.", "free disk space in trainer.output_dir"),
        ("The model broke", "fix the cause, and run the same command with trainer.resume true"),
    ],
)
def test_a_failure_leads_and_names_a_setting(reason, change, out):
    first = findings(make_run(out, curves=UNVALIDATED, state="failed", reason=reason))[0]
    assert (first.impact, first.evidence) == (Impact.ENDED, [reason])
    assert advice(first).startswith(change)


def test_a_pipeline_ranks_the_findings_of_all_its_stages(tmp_path):
    make_run(tmp_path / "sft", "sft", {"val/loss": lambda t: 1 + t})
    make_run(tmp_path / "ppo", "ppo", {"timing_s/testing": lambda t: 30})
    text = report(tmp_path).text
    assert text.index("sft: harms the model") < text.index("ppo: costs time")


def test_a_bare_log_gets_settings_without_their_values(public_data, out):
    out.mkdir()
    shutil.copyfile(public_data / "ppo_logs/qwen2.5-0.5b-gsm8k.jsonl", out / "metrics.jsonl")
    assert problems(out) == []
    rows = [{name: value for name, value in row.items() if name != "val/score"} for row in running.metrics(out)]
    (out / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert list(map(advice, findings(out))) == ["raise algorithm.kl_ctrl.kl_coef None", "set data.val_files None"]


@pytest.mark.parametrize(
    ("stage", "settings"), [*((stage, {}) for stage in STAGES), ("ppo", GRPO | {"trainer.max_steps": 9})]
)
def test_every_problem_names_settings_that_its_stage_has(stage, settings, out):
    record = Record.read(make_run(out, stage, settings=settings), "run")
    names = IN_EVERY_STAGE + (WITH_EVALUATION if stage != "rm" else [])
    for problem in Problem if stage == "ppo" else [Problem[name] for name in names]:
        changes = advice_for(problem, record)
        assert changes, problem
        assert {change.key for change in changes} <= fields(STAGES[stage]).keys()
        assert all(change.now for change in changes)


def test_no_setting_in_the_advice_is_misspelt():
    """A key that its stage lacks is dropped, which would hide one."""
    source = "".join(
        (running.ROOT / "dsrlhf" / name).read_text() for name in ("report/advice.py", "run/guard/problems.py")
    )
    keys = set(re.findall(r'"([a-z]+(?:\.\w+)+)"', source))
    assert len(keys) > 40
    assert keys - {key for stage in STAGES.values() for key in fields(stage)} == set()


def test_every_rule_of_the_guard_has_a_finding(tmp_path):
    for name in [*(rule.name for rule in RULES if rule.guard), "unavailable"]:
        event = {"step": 8, "action": "rollback", "rule": name, "reason": "It went wrong."}
        (finding,) = findings(write_run(tmp_path / name, [], [event]))
        assert finding.problem is not Problem.GUARD, name


def test_the_rules_keep_the_names_that_stored_events_have():
    stored = """non_finite no_validation_gain kl_leap teacher_kl_rises reward_hacking critic_diverges tool_use_dies_out
        malformed_calls_rise repeated_calls_rise score_collapse kl_with_falling_validation kl_with_falling_rule_score
        reward_part_dies equal_rewards weights_degrade penalty_too_tight timeouts_rise turns_grow kl_over_limit
        large_policy_loss critic_worse_than_constant responses_copy responses_repeat few_distinct_responses
        length_decides_score low_mfu kl_over_band value_loss_over_limit score_not_rising low_rule_score kl_under_band
        kl_near_limit late_score_low late_score_spread"""
    assert {rule.name for rule in RULES if rule.guard} >= set(stored.split())


def test_a_student_may_move_far_from_where_it_started(out):
    curves = FLAT | {"kl/per_token": lambda t: 0.4, "teacher/kl_per_token": lambda t: 2 - t}
    assert problems(make_run(out, curves=curves)) == ["NO_GAIN"]


@pytest.mark.parametrize(
    ("curves", "tone"),
    [
        ({}, "good"),
        ({"val/auc": lambda t: 0.55}, "unsure"),
        ({"val/auc": lambda t: 0.4}, "bad"),
        ({"val/auc": None, "val/auc_stderr": None}, "unsure"),
    ],
)
def test_a_kto_run_is_judged_by_its_auc_and_not_by_its_falling_loss(curves, tone, out):
    assert outcome(Record.read(make_run(out, "kto", curves), "run")).tone == tone
