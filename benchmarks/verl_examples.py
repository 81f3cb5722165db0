"""How many of verl's example scripts pass `dsrlhf verl --dry-run` unchanged.

    python benchmarks/verl_examples.py VERL_CHECKOUT/examples [--configs VERL_CHECKOUT/verl/trainer/config]

bash runs each script in a scratch folder, where its programs are stand-ins that only record their arguments. Scripts
still run as shell code, so read them first. With --configs, only the scripts that this verl itself accepts are counted,
which needs Hydra: PYTHONPATH=.peers/hydra-1.3.8.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from click.testing import CliRunner

from dsrlhf.cli.main import main as dsrlhf

TRAINERS = {
    "verl.trainer.main_ppo": ("ppo", "ppo_trainer"),
    "verl.trainer.sft_trainer": ("sft", "sft_trainer_engine"),
    "verl.trainer.fsdp_sft_trainer": ("sft", "sft_trainer"),
}
NOT_TEXT_ON_FSDP = re.compile(
    r"megatron|veomni|mindspeed|torchtitan|automodel|[-_]vl|omni|geo3k|glm4_?1v|minicpm", re.I
)
HARMLESS = ("basename", "dirname", "date", "expr", "realpath", "readlink", "tr", "cut", "seq", "awk", "grep", "cat")
# Any other program is not found. One that is given a trainer's module has its words recorded.
PRELUDE = r"""
command_not_found_handle() {
  case " $* " in *" verl.trainer."*) printf '%s\0' "$@" > "$RECORD" ;; *torch_npu*) return 1 ;; esac
  return 0
}
tee() { cat > /dev/null; }
for builtin in source . ulimit kill exit; do eval "$builtin() { :; }"; done
"""
# What the scripts' usage lines and checks ask of their caller.
ENVIRONMENT = {"LORA_ADAPTER_PATH": "adapter", "FSDPTURBO_ROOT": ".", "DEVICE": "gpu", "PYTHONPATH": ""}
ENVIRONMENT |= {"RAY_DATA_HOME": "verl", "SLURM_JOB_NUM_NODES": "1", "SLURM_GPUS_PER_NODE": "8"}
ENVIRONMENT |= {"ARNOLD_WORKER_NUM": "1", "ARNOLD_WORKER_GPU": "8"}
SFT_ARGUMENTS = ["8", "saved"]


class Call(NamedTuple):
    module: str
    words: list[str]


def recorded_call(script: Path, root: Path) -> Call | None:
    """`root` holds the examples folder."""
    with TemporaryDirectory() as scratch:
        home = Path(scratch)
        for folder in ("bin", "log", "logs"):
            (home / folder).mkdir()
        for program in HARMLESS:
            (home / "bin" / program).symlink_to(str(shutil.which(program)))
        (home / "examples").symlink_to(root / "examples")
        (home / "prelude").write_text(PRELUDE)
        environment = ENVIRONMENT | {"PATH": f"{home}/bin", "HOME": scratch, "BASH_ENV": f"{home}/prelude"}
        arguments = SFT_ARGUMENTS if re.search(r"nproc_per_node=\$1", script.read_text()) else []
        command = [str(shutil.which("bash")), str(script), *arguments]
        environment["RECORD"] = f"{home}/record"
        subprocess.run(command, cwd=home, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
        words = (home / "record").read_text().split("\0")[:-1] if (home / "record").exists() else []
    for place, word in enumerate(words):
        if word in TRAINERS:
            return Call(
                word, [later.replace(f"{scratch}/examples", str(root / "examples")) for later in words[place + 1 :]]
            )
    return None


def verl_accepts(call: Call, configs: Path) -> bool:
    """Whether Hydra composes that verl's config from the words. One that has a config of its own is taken to."""
    if any(word.startswith("--config") for word in call.words):
        return True
    import hydra

    try:
        with hydra.initialize_config_dir(str(configs.resolve()), version_base=None):
            hydra.compose(TRAINERS[call.module][1], call.words)
    except hydra.errors.HydraException:
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", type=Path)
    parser.add_argument("--configs", type=Path)
    options = parser.parse_args()
    examples = options.examples.resolve()
    counts: Counter[str] = Counter()
    os.environ.pop("WORLD_SIZE", None)
    for script in sorted(examples.rglob("*.sh")):
        name = script.relative_to(examples).as_posix()
        if NOT_TEXT_ON_FSDP.search(name):
            continue
        call = recorded_call(script, examples.parent)
        if call is None or (options.configs and not verl_accepts(call, options.configs)):
            outcome, message = "starts no trainer" if call is None else "refused by verl", ""
        else:
            result = CliRunner().invoke(dsrlhf, ["verl", TRAINERS[call.module][0], "--dry-run", *call.words])
            outcome, message = {0: "passes", 2: "stopped"}.get(result.exit_code, "CRASHES"), result.stderr
            if outcome == "stopped" and "--config-name: cannot read" in message:
                outcome = "stopped for want of its config file"
        counts[outcome] += 1
        print(f"{outcome}: {name}")
        if outcome.startswith(("stopped", "CRASHES")):
            print("".join(f"    {line}\n" for line in message.splitlines()), end="")
    print(*(f"{count:4} {outcome}" for outcome, count in counts.most_common()), sep="\n")
    sys.exit(counts["CRASHES"] or counts["passes"] < 0.9 * (counts["passes"] + counts["stopped"]))


if __name__ == "__main__":
    main()
