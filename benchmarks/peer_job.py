"""One piece of training, as dsrlhf and as TRL do it."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import pyarrow.parquet as pq
from harness import metrics_of, peak_gib, quietly
from workloads import TURNS

HERE = Path(__file__).parent
NEWEST_TRL, LAST_TRL_WITH_PPO = "1.21.0", "1.12.0"
# GRPO under a reward function and without a KL term, which is TRL's default. Those on text never stop by themselves.
WORKLOADS = ("long-prompt", "equal-groups", "episodes", "long-tail", "images")
_PARTS_OF_A_LONG_REPLY, _STEPS_WITH_A_TAIL = 4, 9


class Result(NamedTuple):
    seconds: float  # a step, after the first
    gib: float
    values: list[float]  # each step's loss, or mean reward
    last_step: dict[str, float] | None = None  # dsrlhf's metrics; with a long tail, their means over the timed steps


@dataclass(frozen=True)
class Job:
    """`folder` holds policy/, endless/, rm/final/ and a Parquet file named after the case, which makes each batch."""

    case: str  # sft, train-rm, ppo, grpo or one of WORKLOADS
    folder: str
    dtype: str
    steps: int
    micro_batch: int  # TRL's
    new_tokens: int
    group: int = 1
    checkpointing: bool = False
    lr: float = 1e-4
    seed: int = 0
    rank: int = 32
    kl_coef: float = 0.05

    @property
    def samples(self) -> bool:
        return self.case not in ("sft", "train-rm")

    @property
    def trl_version(self) -> str:
        return LAST_TRL_WITH_PPO if self.case == "ppo" else NEWEST_TRL

    def by_dsrlhf(self, more: dict[str, Any], profile: bool = False) -> Result:
        folder, optim = Path(self.folder), "actor.optim" if self.samples else "optim"
        settings: dict[str, Any] = {
            "model.path": folder / ("rm/final" if self.case == "train-rm" else "policy"),
            "model.lora_rank": self.rank,
            "model.gradient_checkpointing": self.checkpointing or "auto",  # which recomputes nothing at this size
            "data.train_files": folder / f"{self.case}.parquet",
            "data.train_batch_size": 4096,
            "engine.dtype": self.dtype,
            f"{optim}.lr": self.lr,
            f"{optim}.schedule": "constant",
            "trainer.max_steps": self.steps,
            "trainer.seed": self.seed,
            "trainer.export_merged": False,
            "trainer.report": False,
        }
        if self.samples:
            settings |= {"rollout.max_new_tokens": self.new_tokens, "rollout.n": self.group}
        if self.case in WORKLOADS:
            settings |= self._workload()
        elif self.samples:
            # TRL takes scores as they come.
            settings |= {"reward.model": folder / "rm/final", "reward.mean": 0, "reward.std": 1, "reward.clip": 1000}
        if self.case == "ppo":
            settings |= {"critic.optim.lr": self.lr, "algorithm.kl_ctrl.kl_coef": self.kl_coef}
        if self.case == "grpo":
            settings |= {"algorithm.adv_estimator": "grpo", "actor.kl_loss_coef": self.kl_coef}
        if profile:
            settings["trainer.max_steps"] += 1  # the last step of partial rollouts is unlike the others
        wrappers = ["long_tail.py"] * (self.case == "long-tail") + ["profiled.py"] * profile
        rows = metrics_of("ppo" if self.samples else self.case, settings | more, wrappers)
        values = [row["critic/score/mean" if self.samples else "train/loss"] for row in rows]
        step = rows[1 if profile else -1]
        if self.case == "long-tail" and not profile:
            step = {name: fmean(row[name] for row in rows[1:]) for name in step if all(name in row for row in rows[1:])}
        return Result(fmean(row["timing_s/step"] for row in rows[1:]), peak_gib(rows[-1]), values, step)

    def _workload(self) -> dict[str, Any]:
        code = HERE / "workloads.py"
        settings: dict[str, Any] = {
            "model.path": Path(self.folder, "endless"),
            "algorithm.adv_estimator": "grpo",
            "actor.use_kl_loss": False,
            "reward.function": f"{code}:{'half_equal' if self.case == 'equal-groups' else 'differing'}",
        }
        if self.case == "images":
            rows = pq.read_metadata(Path(self.folder, "images.parquet")).num_rows
            settings |= {"model.path": Path(self.folder, "seeing"), "data.train_batch_size": rows // self.steps}
        if self.case == "episodes":
            settings |= {"env.factory": f"{code}:Rooms", "env.max_turns": TURNS}
        if self.case == "long-tail":  # enough steps for several long replies to pass through, the last one's included
            settings["rollout.partial_tokens"] = self.new_tokens // _PARTS_OF_A_LONG_REPLY
            settings["trainer.max_steps"] = max(self.steps, _STEPS_WITH_A_TAIL)
        return settings

    def by_trl(self) -> Result:
        package = HERE.parent / ".peers" / f"trl-{self.trl_version}"
        paths = os.pathsep.join(filter(None, [str(package), os.environ.get("PYTHONPATH")]))
        quietly(HERE / "peer_trl.py", json.dumps(asdict(self)), PYTHONPATH=paths, HF_HUB_DISABLE_TELEMETRY="1")
        return Result(**json.loads(Path(self.folder, "trl.json").read_text()))
