"""The command to suggest when a stage has finished."""

import shlex

from dsrlhf.config.stages import RewardModelSettings, StageSettings


def next_step(settings: StageSettings) -> str:
    final = str(settings.output_dir / "final")
    if not settings.trainer.export_merged:
        adapter = settings.output_dir / "adapter"
        merge = shlex.join(["dsrlhf", "export", str(adapter), "--out", f"{settings.output_dir}-merged"])
        return f"Next, load {adapter} with peft, or merge it:\n  {merge}"
    if settings.stage == "sft":
        purpose = "train a reward model on your preference pairs"
        words = ["dsrlhf", "train-rm", f"model.path={final}", "data.train_files=PAIRS.parquet"]
    elif isinstance(settings, RewardModelSettings):
        purpose = "optimise your SFT model against it"
        from_sft = settings.model.path.rstrip("/").endswith("/final")
        policy = settings.model.path if from_sft else "SFT_MODEL"
        words = ["dsrlhf", "ppo", f"model.path={policy}", f"reward.model={final}", "data.train_files=PROMPTS.parquet"]
    else:
        purpose = "try the model beside the one that it started from"
        words = ["dsrlhf", "chat", settings.model.adapter or settings.model.path, final]
    return f"Next, {purpose}:\n  {shlex.join(words)}"
