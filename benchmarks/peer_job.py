"""One piece of training, as dsrlhf and as TRL do it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from harness import metrics_of, peak_gib, quietly

HERE = Path(__file__).parent


class Result(NamedTuple):
    seconds: float  # a step, after the first
    gib: float
    values: list[float]  # each step's loss, or mean reward
    last_step: dict[str, float] | None = None  # dsrlhf's metrics


@dataclass(frozen=True)
class Job:
    """`folder` holds policy/, rm/final/ and a Parquet file named after the case, all of which makes each batch."""

    case: str  # sft, train-rm, ppo or grpo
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
        return self.case in ("ppo", "grpo")

    @property
    def trl_version(self) -> str:
        return "1.12.0" if self.case == "ppo" else "1.20.0"  # the first is the last with PPO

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
            # TRL takes scores as they come.
            settings |= {"reward.model": folder / "rm/final", "reward.mean": 0, "reward.std": 1, "reward.clip": 1000}
        if self.case == "ppo":
            settings |= {"critic.optim.lr": self.lr, "algorithm.kl_ctrl.kl_coef": self.kl_coef}
        if self.case == "grpo":
            settings |= {"algorithm.adv_estimator": "grpo", "actor.kl_loss_coef": self.kl_coef}
        rows = metrics_of("ppo" if self.samples else self.case, settings | more, profile)
        values = [row["critic/score/mean" if self.samples else "train/loss"] for row in rows]
        return Result(fmean(row["timing_s/step"] for row in rows[1:]), peak_gib(rows[-1]), values, rows[-1])

    def by_trl(self) -> Result:
        package = HERE.parent / ".peers" / f"trl-{self.trl_version}"
        quietly(HERE / "peer_trl.py", json.dumps(asdict(self)), PYTHONPATH=str(package), HF_HUB_DISABLE_TELEMETRY="1")
        return Result(**json.loads(Path(self.folder, "trl.json").read_text()))
