"""What can be wrong with a run: each problem's title, how much it matters, and the settings to change for it."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Literal, NamedTuple


class Impact(Enum):
    """The most severe comes first. The value is the report's label."""

    ENDED = "ended the run"
    HARM = "harms the model"
    ROLLED_BACK = "cost a rollback"
    LEARNING = "limits learning"
    UNCHECKED = "needs a check"
    TIME = "costs time"


class Suggestion(NamedTuple):
    """Shown as "VERB KEY (now NOW) HOW". The report fits the key to the run, and fills in `now`."""

    verb: str
    key: str
    how: str = ""
    now: str | None = None


LOWER_LR = Suggestion("lower", "actor.optim.lr")
RAISE_LR = Suggestion("raise", "actor.optim.lr")
TIGHTER_KL = Suggestion("raise", "algorithm.kl_ctrl.kl_coef")
CHECK_REWARD = Suggestion("check", "reward.*", "with dsrlhf score")
CHECK_ENV = Suggestion("check", "env.*", "with dsrlhf env check")
LOOSER_KL = Suggestion("lower", "algorithm.kl_ctrl.kl_coef")
MORE_STEPS = Suggestion("raise", "trainer.total_epochs")
FEWER_STEPS = Suggestion("lower", "trainer.total_epochs")
_STOP_EARLY = Suggestion("lower", "guard.patience", "to stop early and export the best weights")
_AN_INDEPENDENT_REWARD = (
    Suggestion("set", "reward.validation.model", "to another reward model"),
    Suggestion("set", "reward.validation.judge"),
    CHECK_REWARD,
)


class Problem(Enum):
    """A title, the impact unless a finding says otherwise, and its advice: alternatives, the likeliest first.

    Of two problems with the same impact the report leads with the earlier, so causes come before their effects.
    """

    def __init__(self, title: str, impact: Impact, *advice: Suggestion) -> None:
        self.title = title
        self.impact = impact
        self.advice = advice

    FAILURE = (
        "An error ended the run",
        Impact.ENDED,
        Suggestion("fix the cause, and run the same command with", "trainer.resume", "on, to resume from a checkpoint"),
    )
    UNAVAILABLE = (
        "An environment, sampler or teacher was down",
        Impact.TIME,
        Suggestion("check the server at", "teacher.url"),
        Suggestion("raise", "teacher.retries"),
        Suggestion("check the server at", "rollout.url"),
        Suggestion("raise", "rollout.retries"),
        CHECK_ENV,
        Suggestion("raise", "env.timeout_seconds", "if its calls time out"),
        Suggestion("raise", "env.max_failure_share", "if such failures are normal"),
    )
    DEAD_REWARD = ("A part of the reward stopped working", Impact.LEARNING, CHECK_REWARD)
    NOT_FINITE = (
        "A loss, gradient or metric was not finite",
        Impact.ROLLED_BACK,
        LOWER_LR,
        Suggestion("set", "engine.dtype", "to fp32"),
    )
    HACKING = (
        "Signs of reward hacking",
        Impact.UNCHECKED,
        Suggestion("fix", "reward.*", "so that it does not reward this"),
        TIGHTER_KL,
    )
    HIGH_KL = ("KL went over its limit", Impact.UNCHECKED, TIGHTER_KL, LOWER_LR)
    CRITIC_DIVERGED = ("The critic diverged", Impact.ROLLED_BACK, Suggestion("lower", "critic.optim.lr"))
    STALE = (
        "The sampler's weights lag too far behind",
        Impact.LEARNING,
        Suggestion("lower", "rollout.max_staleness"),
        LOWER_LR,
    )
    LEFT_TEACHER = ("KL to the teacher rose", Impact.UNCHECKED, LOWER_LR, Suggestion("raise", "teacher.weight"))
    MALFORMED_CALLS = (
        "More tool calls are malformed",
        Impact.UNCHECKED,
        LOWER_LR,
        TIGHTER_KL,
        Suggestion("raise", "rollout.max_new_tokens", "if calls are cut off"),
    )
    REPEATED_CALLS = (
        "The model repeats its tool calls",
        Impact.UNCHECKED,
        Suggestion("fix", "reward.*", "so that a repeated call earns nothing"),
        Suggestion("lower", "env.max_turns"),
        TIGHTER_KL,
    )
    TOOLS_UNUSED = (
        "Tool use is dying out",
        Impact.UNCHECKED,
        CHECK_ENV,
        Suggestion("fix", "reward.*", "if it scores as high without the tools"),
        TIGHTER_KL,
    )
    COLLAPSE = (
        "The score collapsed",
        Impact.ROLLED_BACK,
        Suggestion("lower", "actor.entropy_coeff"),
        LOWER_LR,
        TIGHTER_KL,
    )
    OVERFITTING = ("Signs of overfitting", Impact.HARM, FEWER_STEPS, _STOP_EARLY)
    PAST_BEST = ("The held-out score fell from its peak", Impact.HARM, _STOP_EARLY, FEWER_STEPS, TIGHTER_KL)
    WORSE = (
        "The model got worse on held-out data",
        Impact.HARM,
        LOWER_LR,
        TIGHTER_KL,
        Suggestion("raise", "algorithm.beta"),
    )
    SOURCE_FELL = (
        "A source got worse while the mean improved",
        Impact.HARM,
        Suggestion("set", "data.train_weights", "to draw more of that source"),
        Suggestion("add rows of that source to", "data.train_files"),
    )
    PREFERS_LONGER = (
        "The reward model prefers long replies",
        Impact.HARM,
        Suggestion("add pairs in which the shorter reply is chosen to", "data.train_files"),
    )
    TIMEOUTS = (
        "More calls to the environment time out",
        Impact.UNCHECKED,
        Suggestion("raise", "env.timeout_seconds"),
        Suggestion("lower", "env.concurrency"),
        CHECK_ENV,
    )
    FAILED_EPISODES = (
        "Many episodes fail and are not trained on",
        Impact.LEARNING,
        CHECK_ENV,
        Suggestion("raise", "env.timeout_seconds", "if they time out"),
    )
    MORE_TURNS = (
        "Episodes take more and more turns",
        Impact.UNCHECKED,
        Suggestion("lower", "env.max_turns"),
        Suggestion("fix", "reward.*", "if it rewards each turn"),
    )
    CUT_OFF = (
        "Many responses hit the length limit",
        Impact.LEARNING,
        Suggestion("raise", "rollout.max_new_tokens"),
        Suggestion("raise", "reward.missing_eos_penalty"),
    )
    EQUAL_SCORES = (
        "Responses get equal scores, so there is no learning signal",
        Impact.LEARNING,
        CHECK_REWARD,
        Suggestion("change", "data.train_files", "to prompts that the model solves only sometimes"),
    )
    LOW_SCORE = (
        "The score is low",
        Impact.UNCHECKED,
        CHECK_REWARD,
        Suggestion("set", "model.path", "to a model with SFT on the answer's format"),
    )
    UNREADABLE_VERDICTS = (
        "Many of the judge's verdicts cannot be read",
        Impact.LEARNING,
        Suggestion("raise", "reward.judge_max_tokens"),
        Suggestion("change", "reward.judge"),
    )
    LOGPROB_GAP = (
        "The sampler's log-probs are far from the trainer's",
        Impact.LEARNING,
        Suggestion("check that the sampler has the precision of", "engine.dtype"),
        Suggestion("set", "rollout.name", "to builtin"),
    )
    OTHER_EXPERTS = (
        "The sampler chooses other experts than the trainer",
        Impact.LEARNING,
        Suggestion("lower", "rollout.max_staleness"),
        Suggestion("check that the sampler has the precision of", "engine.dtype"),
    )
    POOR_CRITIC = (
        "The critic does not predict returns",
        Impact.LEARNING,
        Suggestion("set", "algorithm.lam", "to auto"),
        Suggestion("raise", "trainer.critic_warmup"),
        Suggestion("set", "algorithm.adv_estimator", "to grpo"),
    )
    OVERSHOOT = ("Updates overshoot", Impact.LEARNING, Suggestion("raise", "actor.ppo_mini_batch_size"), LOWER_LR)
    LARGE_ADVANTAGES = (
        "The advantages are on a large scale",
        Impact.UNCHECKED,
        Suggestion("set", "algorithm.normalize_advantages", "to true"),
        CHECK_REWARD,
    )
    ALIKE = (
        "Response diversity has collapsed",
        Impact.LEARNING,
        Suggestion("raise", "actor.entropy_coeff"),
        TIGHTER_KL,
    )
    TIGHT_KL = (
        "The KL coefficient may hold the policy back",
        Impact.LEARNING,
        LOOSER_KL,
        RAISE_LR,
    )
    HARDLY_MOVED = ("The policy hardly moved", Impact.LEARNING, RAISE_LR)
    NO_GAIN = (
        "No clear gain",
        Impact.LEARNING,
        MORE_STEPS,
        RAISE_LR,
        Suggestion("add rows to", "data.val_files", "to narrow the interval"),
    )
    NO_HELD_OUT = (
        "No held-out data",
        Impact.UNCHECKED,
        Suggestion("set", "data.val_files", "to rows that it does not train on"),
    )
    UNCONFIRMED_GAIN = ("Only the training reward model shows a gain", Impact.UNCHECKED, *_AN_INDEPENDENT_REWARD)
    LENGTH_DECIDES = ("The score correlates with response length", Impact.UNCHECKED, *_AN_INDEPENDENT_REWARD)
    WIDE_SCORES = (
        "The scores have a high standard deviation",
        Impact.UNCHECKED,
        CHECK_REWARD,
        Suggestion("raise", "guard.late_score_std", "if that suits its scale"),
    )
    NO_EVALUATION = (
        "An evaluation failed",
        Impact.UNCHECKED,
        Suggestion("check", "eval.judge_url"),
        Suggestion("raise", "eval.judge_retries"),
    )
    DAMAGED_CHECKPOINT = (
        "A checkpoint was damaged",
        Impact.TIME,
        Suggestion("check the disk of", "trainer.output_dir"),
        Suggestion("raise", "trainer.keep_checkpoints"),
    )
    GUARD = ("The guard acted", Impact.UNCHECKED, LOWER_LR, Suggestion("raise", "guard.max_rollbacks"))
    OUT_OF_MEMORY = (
        "The run ran out of memory",
        Impact.TIME,
        Suggestion("lower", "engine.max_tokens_per_rank"),
        Suggestion("set", "model.gradient_checkpointing", "to true"),
    )
    SLOW_GENERATION = (
        "Training waits for generation much of the time",
        Impact.TIME,
        Suggestion("set", "rollout.max_staleness", "to 1"),
    )
    SLOW_VALIDATION = (
        "Validation takes much of the time",
        Impact.TIME,
        Suggestion("raise", "trainer.val_freq"),
        Suggestion("shorten", "data.val_files"),
    )
    SLOW_EVALUATION = (
        "Evaluation takes much of the time",
        Impact.TIME,
        Suggestion("raise", "eval.every_steps"),
        Suggestion("lower", "eval.limit"),
    )
    SLOW_SAVING = ("Saving takes much of the time", Impact.TIME, Suggestion("raise", "trainer.save_freq"))
    LOW_MFU = ("Model FLOPs utilisation (MFU) is low", Impact.TIME, Suggestion("raise", "engine.max_tokens_per_rank"))

    def advice_in_words(self) -> str:
        sentence = ", or ".join(f"{advice.verb} {advice.key} {advice.how}".strip() for advice in self.advice)
        return f"{sentence[0].upper()}{sentence[1:]}."


@dataclass(frozen=True)
class Finding:
    """One piece of evidence for a problem. The guard makes an event of it, and the report prints it."""

    reason: str  # sentences with the measured values
    # "watch" is too little to act on. It marks where trouble may have begun, which keeps a checkpoint from before.
    action: Literal["watch", "warn", "adjust", "rollback", "pause", "early_stop"] = "warn"
    figures: dict[str, float] = field(default_factory=dict)
    changes: dict[str, float] = field(default_factory=dict)  # factors, by the names in Interventions
    good_step: int | None = None  # default: the last before this rule's unbroken run of findings
    to_best: bool = False
    hint: str = ""  # what the guard says after the reason. The report has the problem's advice in its place
    problem: Problem = Problem.GUARD  # a rule's comes from its row in RULES
    impact: Impact | None = None  # default: the problem's


WATCH = Finding("", "watch")
