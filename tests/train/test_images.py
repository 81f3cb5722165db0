"""Images in every stage and command, against the processor and plain transformers."""

import base64
import io
import json
import re
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoTokenizer

from dsrlhf.cli.main import main
from dsrlhf.errors import printable
from dsrlhf.models import vision
from tests.helpers import agents, evaluating, faults, layouts, pictures, preparing, running, tiny
from tests.helpers.judge_mock import judging
from tests.helpers.pictures import FAMILIES, PAIRS, PROMPTS

GRPO = {"algorithm.adv_estimator": "grpo", "rollout.n": 3}
CHECKSUM = "def reward(responses): return [sum(map(ord, text)) % 7 for text in responses]"


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return cache(lambda family, seed=0: pictures.save(family, folder / f"{family}-{seed}", seed))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    rows = {"chats": pictures.CHATS, "pairs": PAIRS, "prompts": PROMPTS}
    return {name: tiny.write(folder / f"{name}.parquet", pictures.stored(own)) for name, own in rows.items()}


@pytest.fixture
def rl(ppo, data, model_of, reward_function):
    own = {"model.path": model_of("qwen3_vl"), "data.train_files": data["prompts"], "data.shuffle": False}
    return ppo | own | reward_function(CHECKSUM) | {"actor.optim.lr": 0.003, "guard.enabled": False}


@pytest.fixture(scope="module")
def reward_model(model_of, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("reward") / "run"
    settings = {"model.path": model_of("qwen3_vl"), "data.train_files": data["pairs"], "data.val_files": data["pairs"]}
    settings |= {"model.lora_rank": 4, "optim.lr": 0.01, "trainer.max_steps": 2, "engine.dtype": "fp32"}
    running.run(
        "train-rm", settings | {"trainer.output_dir": out, "trainer.logger": "console", "trainer.report": False}
    )
    return out / "final"


def scorer_of(folder):
    """As the manual loads a reward model of a family that has no classifier."""
    backbone, processor = pictures.load(folder).model, pictures.processor_of(folder)
    head = load_file(folder / "score.safetensors")["score.weight"][0]
    return lambda turns, images: (backbone(**pictures.inputs_of(processor, turns, images))[0][0, -1] @ head).item()


def placeholders(model, processor):
    named = [getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")]
    return list({processor.tokenizer.convert_tokens_to_ids(processor.image_token), *named} - {None})


def assert_sampled_as_plain(path, episodes, images_of=lambda episode: PROMPTS[episode.group]["images"]):
    model, processor = pictures.load(path), pictures.processor_of(path)
    for episode in episodes:
        (sequence,) = episode.sequences
        turns = [
            turn | {"content": re.sub("\ufdd2<image:\\w+>", "<image>", turn["content"])} for turn in episode.messages
        ]
        inputs = pictures.inputs_of(processor, turns[:-1], images_of(episode), is_prompt=True)
        reply = sequence.ids[inputs["input_ids"].shape[1] :].tolist()
        wanted = pictures.log_probs(model, inputs, reply, placeholders(model, processor))
        assert sequence.per_token["sampler_log_probs"][-len(reply) :] == pytest.approx(wanted.tolist(), abs=2e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_ppo_with_a_critic_samples_and_trains_as_plain_transformers(family, rl, model_of, out):
    """Two prompts differ only in their pixels, and two share an image and some words."""
    with faults.experiences() as seen:
        running.run("ppo", rl | {"model.path": model_of(family), "rollout.n": 2, "trainer.max_steps": 2})
    assert_sampled_as_plain(model_of(family), seen[0].rollout.episodes)
    first, second = running.metrics(out)
    assert max(first["rollout/logprob_gap"], second["rollout/logprob_gap"]) < 1e-4
    assert abs(first["kl/per_token"]) < 1e-5 < abs(second["kl/per_token"])


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_rows_keep_their_positions_while_slots_are_refilled(family, rl, model_of):
    with faults.experiences() as seen:
        own = {"model.path": model_of(family), "rollout.max_num_seqs": 4, "rollout.stop": "[e,a]"}
        running.run("ppo", rl | GRPO | own | {"rollout.max_new_tokens": 16, "engine.max_tokens_per_rank": 50})
    assert len({episode.action_count for episode in seen[0].rollout.episodes}) > 2
    assert_sampled_as_plain(model_of(family), seen[0].rollout.episodes)


def test_a_reward_model_learns_from_images_and_its_export_scores_them(reward_model):
    score = scorer_of(reward_model)
    margins = [
        score(r["prompt"] + r["chosen"], r["images"]) - score(r["prompt"] + r["rejected"], r["images"]) for r in PAIRS
    ]
    wanted = -torch.nn.functional.logsigmoid(torch.tensor(margins)).mean().item()
    assert running.metrics(reward_model.parent)[-1]["val/loss"] == pytest.approx(wanted, rel=1e-3)


def test_ppo_with_a_reward_model_and_a_critic_runs_the_tower_once_for_an_image(rl, reward_model, model_of, out):
    ran, run = [], vision.Tower._run
    settings = rl | {"reward.function": "null", "reward.model": reward_model, "rollout.n": 4}
    counted = patch.object(vision.Tower, "_run", lambda tower, keys: ran.extend(keys) or run(tower, keys))
    with counted, patch.dict(vision._TOWERS, clear=True):
        output = running.run("ppo", settings | {"teacher.model": model_of("qwen3_vl"), "model.lora_rank": 0})
    assert "the critic starts from the actor" not in output
    assert len(ran) == len(set(ran)) == 3 + len(vision.probe_keys())
    score = scorer_of(reward_model)
    for row in running.responses(out)[::4]:
        prompt = PROMPTS[row["group"]]
        if "<" not in row["response"]:  # which may spell a token
            wanted = score([*prompt["prompt"], tiny.assistant(row["response"].removeprefix(" "))], prompt["images"])
            assert row["reward/model/raw"] == pytest.approx(wanted, abs=1e-3)


def test_equal_replies_to_two_images_of_one_size_get_their_own_scores(rl, reward_model, out):
    with evaluating.scripted(lambda path, question: "yes"), patch("dsrlhf.sampling.gap.GapCheck.__call__"):
        running.run("ppo", rl | {"reward.function": "null", "reward.model": reward_model})
    score = scorer_of(reward_model)
    wanted = [score([*row["prompt"], tiny.assistant("yes")], row["images"]) for row in PROMPTS]
    assert abs(wanted[0] - wanted[1]) > 1e-3
    assert [row["reward/model/raw"] for row in running.responses(out)] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("changes", [{}, {"model.lora_rank": 0}, {"data.convention": "trl"}], ids=str)
def test_dpo_gives_the_margins_of_plain_transformers(changes, sft, model_of, data, out):
    path = model_of("qwen2_5_vl")
    files = {"model.path": path, "data.train_files": data["pairs"], "data.val_files": data["pairs"]}
    running.run("dpo", sft | files | changes | {"optim.lr": 0.003, "algorithm.beta": 0.1})
    processor = pictures.processor_of(path)
    closing = "\n" if "data.convention" in changes else ""  # TRL trains on all that the template prints

    def margins(model):
        def of_side(row, side):
            ids = processor.tokenizer.encode(f"{row[side][0]['content']}<|im_end|>{closing}")
            return pictures.log_probs(
                model, pictures.inputs_of(processor, row["prompt"], row["images"], True), ids
            ).sum()

        return torch.stack([of_side(row, "chosen") - of_side(row, "rejected") for row in PAIRS])

    wanted = 0.1 * (margins(pictures.load(out / "final")) - margins(pictures.load(path))).mean().item()
    assert wanted > 0.01 and running.metrics(out)[-1]["val/margin"] == pytest.approx(wanted, rel=2e-3)


@pytest.mark.parametrize(("command", "changes"), [("kto", {}), ("dpo", {"algorithm.loss": "orpo"})])
def test_kto_and_orpo_train_on_images(command, changes, sft, model_of, data, out):
    files = {"model.path": model_of("gemma3"), "data.train_files": data["pairs"], "trainer.max_steps": 3}
    running.run(command, sft | files | changes | {"optim.lr": 0.01})
    first, *_, last = running.metrics(out)
    assert last["train/loss"] < first["train/loss"]


def test_a_teacher_reads_the_images(rl, model_of, out):
    teacher = model_of("qwen3_vl", seed=1)
    with faults.experiences() as seen:
        running.run("ppo", rl | {"reward.function": "null", "teacher.model": teacher})
    model, processor = pictures.load(teacher), pictures.processor_of(teacher)
    wanted = [
        pictures.log_probs(
            model,
            pictures.inputs_of(processor, row["prompt"], row["images"], True),
            episode.actions,
            placeholders(model, processor),
        )
        for row, episode in zip(PROMPTS, seen[0].rollout.episodes, strict=True)
    ]
    torch.testing.assert_close(seen[0].log_probs.teacher, torch.cat(wanted), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "changes",
    [{}, {"model.lora_rank": 0}, {"model.quantization": "nf4"}, {"rollout.max_staleness": 1, "trainer.max_steps": 3}],
    ids=str,
)
def test_the_sampler_follows_a_tower_that_trains(changes, rl, out):
    running.run("ppo", rl | GRPO | {"model.train_vision": True, "trainer.max_steps": 2} | changes)
    assert max(row.get("rollout/probe_gap", row["rollout/logprob_gap"]) for row in running.metrics(out)) < 1e-4
    before, after = (pictures.load(path).model.visual.state_dict() for path in (rl["model.path"], out / "final"))
    assert not before["merger.linear_fc1.weight"].equal(after["merger.linear_fc1.weight"])


@pytest.mark.parametrize("changes", [{}, {"model.train_vision": True}], ids=str)
def test_peft_loads_the_adapter_as_it_was_trained(changes, sft, model_of, data, out):
    from peft import PeftModel

    path = model_of("idefics3")
    files = {"model.path": path, "data.train_files": data["chats"], "data.val_files": data["chats"]}
    running.run("sft", sft | files | changes | {"optim.lr": 0.01, "trainer.max_steps": 2})
    names = load_file(out / "adapter/adapter_model.safetensors")
    assert any("vision_model" in name for name in names) == any("connector" in name for name in names) == bool(changes)
    loss = pictures.sft_loss(
        PeftModel.from_pretrained(pictures.load(path), out / "adapter"), pictures.processor_of(path)
    )
    assert running.metrics(out)[-1]["val/loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_exports_keep_the_processors_settings(sft, model_of, data, out, tmp_path):
    files = {"model.path": model_of("qwen2_5_vl"), "data.train_files": data["chats"], "data.val_files": data["chats"]}
    assert "image(s) of 3 tokens" in running.run(
        "sft", sft | files | {"model.processor_kwargs.max_pixels": 17 * 17 + 100}
    )
    assert running.invoke("export", out / "checkpoints/global_step_1", "--out", tmp_path / "export").exit_code == 0
    for folder in (out / "final", tmp_path / "export"):
        loss = pictures.sft_loss(pictures.load(folder), pictures.processor_of(folder))
        assert running.metrics(out)[-1]["val/loss"] == pytest.approx(loss.item(), rel=1e-4)
    slip = {"model.processor_kwargs.max_pixel": 1, "trainer.output_dir": tmp_path / "slip"}
    assert "Did you mean max_pixels" in running.refusal("sft", sft | files | slip)


def test_the_policy_cannot_sample_a_placeholder(rl, model_of, out, tmp_path):
    model = pictures.load(path := pictures.save("llava", tmp_path / "eager"))
    model.model.language_model.embed_tokens.weight.data[:, 0] = 3
    model.lm_head.weight.data[model.config.image_token_id, 0] = 10
    model.save_pretrained(path)
    inputs = pictures.inputs_of(pictures.processor_of(path), PROMPTS[0]["prompt"], PROMPTS[0]["images"], True)
    assert model(**inputs).logits[0, -1].softmax(-1)[model.config.image_token_id] > 0.5
    with faults.experiences() as seen:
        running.run("ppo", rl | {"model.path": path, "actor.ppo_epochs": 2})
    assert all(model.config.image_token_id not in episode.actions for episode in seen[0].rollout.episodes)
    assert running.metrics(out)[0]["rollout/logprob_gap"] < 1e-4


@pytest.mark.parametrize(
    ("family", "field", "wrong"),
    [("qwen2_5_vl", "positions", None), ("qwen3_vl", "deep", {}), ("gemma3", "both_ways", frozenset())],
)
def test_the_start_up_check_finds_what_a_family_needs_and_lacks(family, field, wrong, sft, model_of, data):
    split = vision._split
    lacking = lambda *args: [vision.replace(each, **{field: wrong}) for each in split(*args)]  # noqa: E731
    with patch.object(vision, "_split", lacking), patch.dict(vision._TOWERS, clear=True):
        message = running.refusal("sft", sft | {"model.path": model_of(family), "data.train_files": data["chats"]})
    assert "cannot train on images: with images, its hidden states differ" in message


def brightness(images):
    return sum(np.asarray(image).mean() for image in images)


@pytest.mark.parametrize(
    "source",
    [
        "def reward(responses, images): return [level(each) for each in images]",
        "def reward(completions, **kwargs): return [level(each) for each in kwargs['images']]",
        "def reward(solution_str, images): return level(images)",
        "def reward(prompts, completions): return [level(shown(turns)) for turns in prompts]",
        "def reward(responses, messages): return [level(shown(turns)) for turns in messages]",
    ],
)
def test_a_reward_function_gets_pillows_images(source, rl, reward_function, out):
    helpers = (
        "import numpy\nlevel = lambda images: sum(numpy.asarray(image).mean() for image in images)\n"
        "shown = lambda turns: [p['image'] for t in turns for p in t['content'] if 'image' in p]\n"
    )
    running.run("ppo", rl | reward_function(helpers + source))
    assert [row["score"] for row in running.responses(out)] == pytest.approx([brightness(r["images"]) for r in PROMPTS])


def test_a_judge_behind_an_endpoint_is_sent_the_images(rl):
    with judging(lambda text: "[[5]]") as judge:
        running.run("ppo", rl | {"reward.function": "null", "reward.judge": "j", "reward.judge_url": judge.url})

    def sent(content):
        urls = [part["image_url"]["url"] for part in content if isinstance(part, dict) and part["type"] == "image_url"]
        return brightness(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls)

    found = sorted(sent(body["messages"][0]["content"]) for body in judge.bodies)
    assert found == sorted(brightness(row["images"]) for row in PROMPTS)


def test_a_local_judge_reads_the_images(rl, model_of):
    ran, run = [], vision.Tower._run
    judge = {"reward.function": "null", "reward.judge": model_of("llava"), "reward.judge_max_tokens": 4}
    with patch.object(vision.Tower, "_run", lambda tower, keys: ran.append(tower) or run(tower, keys)):
        assert "verdicts could be read" in running.refusal("ppo", rl | judge)
    assert sum("Llava" in type(tower._wrapper).__name__ for tower in ran) >= 3


@pytest.mark.parametrize("key", ["reward.model", "reward.judge", "critic.model.path", "ref.model.path"])
def test_a_model_of_text_is_not_given_a_prompt_without_its_image(key, rl, files):
    other = files.reward if key == "reward.model" else files.policy
    assert "image" in running.refusal(
        "ppo", rl | {key: other, "reward.judge_max_tokens": 4 if "judge" in key else "null"}
    )


LOOKING = """
from tests.helpers.pictures import picture

class Camera:
    def reset(self, images):
        self.turns = 0
        self.seen = len(images)

    def step(self, reply):
        self.turns += 1
        return ["now ", picture(20 + self.seen), " see"], len(reply) / 10, self.turns == 2
"""


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
@pytest.mark.parametrize("changes", [{}, {"rollout.partial_tokens": 3}], ids=str)
def test_an_environment_returns_an_image(family, changes, rl, model_of, out, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", running.python_path(tmp_path))
    env = {"env.factory": f"{agents.write(tmp_path, LOOKING)}:Camera", "model.path": model_of(family)}
    with faults.experiences() as seen:
        running.run("ppo", rl | env | changes | {"reward.function": "null"})
    assert running.metrics(out)[0]["rollout/logprob_gap"] < 1e-4
    for episode in seen[0].rollout.episodes:
        assert re.fullmatch("now \ufdd2<image:\\w+> see", episode.messages[2]["content"])
        assert (episode.sequences[-1].ids[len(episode.prompt.tokens) :] < 0).any()


def greedy(path, row, count):
    model, processor = pictures.load(path), pictures.processor_of(path)
    inputs = pictures.inputs_of(processor, row["prompt"], row["images"], True)
    stop = processor.tokenizer.convert_tokens_to_ids("<|im_end|>")
    options = {"do_sample": False, "suppress_tokens": placeholders(model, processor), "eos_token_id": [0, stop]}
    ids = model.generate(**inputs, max_new_tokens=count, **options)[0, inputs["input_ids"].shape[1] :]
    return processor.tokenizer, [token for token in ids.tolist() if token not in (0, stop)]


def test_eval_and_the_report_show_the_images(model_of, data, out, tmp_path):
    path = model_of("qwen2_5_vl")
    function = f"{agents.write(tmp_path, CHECKSUM)}:reward"
    found = evaluating.evaluate(out, path, "--data", data["prompts"], "--function", function, "--max-new-tokens", 6)
    wanted = [tokenizer.decode(ids) for tokenizer, ids in (greedy(path, row, 6) for row in PROMPTS)]
    assert [row["response"] for row in found.rows] == wanted and wanted[0] != wanted[1]
    assert (out / "report.html").read_text().count('class="thumbnail" src="data:image/jpeg') == 5


def test_eval_and_score_of_a_reward_model(reward_model, data, out, tmp_path):
    score = scorer_of(reward_model)
    wanted = [[score(row["prompt"] + row[side], row["images"]) for row in PAIRS] for side in ("chosen", "rejected")]
    result = running.invoke("eval", reward_model, "--data", data["pairs"], "--out", out, "engine.dtype=fp32")
    assert result.exit_code == 0, result.output
    accuracy = json.loads((out / "summary.json").read_text())["models"][0]["figures"]["accuracy"]["value"]
    assert accuracy == np.mean(np.greater(*wanted))
    words = ("--model", reward_model, "--map", "response=chosen", "--out", tmp_path / "s.parquet", "engine.dtype=fp32")
    result = running.invoke("score", data["pairs"], *words)
    assert result.exit_code == 0, result.output
    assert [row["score"] for row in running.responses(tmp_path, "s.parquet")] == pytest.approx(wanted[0], abs=1e-4)


def test_sampled_pairs_keep_their_images(model_of, data, sft, tmp_path):
    words = ("--policy", model_of("llava"), "--function", f"{agents.write(tmp_path, CHECKSUM)}:reward", "-n", 4)
    made = tmp_path / "best.parquet"
    with evaluating.scripted(lambda path, question: "yes"):
        result = running.invoke("data", "best", data["prompts"], *words, "--max-new-tokens", 8, "--out", made)
    assert result.exit_code == 0, result.output
    assert "5 rows kept, with 5 image(s)" in running.run(
        "sft", sft | {"model.path": model_of("llava"), "data.train_files": made}
    )


def test_chat_takes_an_image(model_of, tmp_path):
    path = model_of("qwen3_vl")
    PROMPTS[1]["images"][0].save(tmp_path / "my cat.png")
    typed = f"/image nowhere.png\n/image '{tmp_path}/my cat.png'\nthe cat sat\n"
    output = CliRunner().invoke(main, ["chat", path, "--temperature", "0", "--max-new-tokens", "8"], input=typed).output
    tokenizer, ids = greedy(path, PROMPTS[1], 8)
    assert "there is no image file" in output
    assert printable(tokenizer.decode(ids, skip_special_tokens=True)) in output


def test_plan_and_inspect_count_the_images(model_of, data):
    path = model_of("llava")
    planned = running.invoke("plan", "sft", f"model.path={path}", f"data.train_files={data['chats']}").output
    assert "first 5 rows have 5 image(s), of 16 tokens on average. Those of one row take up to 32" in planned
    shown = running.invoke("data", "inspect", data["chats"], "--model", path).output
    start = len(AutoTokenizer.from_pretrained(path).encode("<|im_start|>user\n"))
    assert re.search(
        rf"user\n(<image:\w+>)the cat sat.*\1 is 40 x 24 pixels, and takes tokens {start + 1} to {start + 16}",
        shown,
        re.S,
    )


def test_a_resumed_run_ends_on_the_same_weights(rl, out, tmp_path):
    settings = rl | GRPO | {"trainer.max_steps": 3, "trainer.save_freq": 1}
    running.run("ppo", settings | {"trainer.output_dir": tmp_path / "whole"})
    with faults.signal_after(1):
        running.refusal("ppo", settings, exit_code=1)
    assert "tokens from the cache" in running.run("ppo", settings)
    assert running.results(out) == running.results(tmp_path / "whole")


@pytest.mark.slow
@running.two_ranks
def test_ppo_under_zero_3_on_two_ranks_is_that_on_one(rl, reward_model, tmp_path):
    base = rl | {"reward.function": "null", "reward.model": reward_model, "trainer.max_steps": 2}
    cases = {"frozen": base, "trained": base | {"model.train_vision": True}}
    for name, settings in cases.items():
        running.run("ppo", settings | {"trainer.output_dir": tmp_path / f"{name}-1"})
    more = layouts.sharded(tmp_path) | {"engine.micro_batch_size": 1}
    jobs = [
        running.arguments("ppo", own | more | {"trainer.output_dir": tmp_path / f"{name}-2"})
        for name, own in cases.items()
    ]
    running.on_ranks(2, [{"command": job} for job in jobs], tmp_path)
    for name in cases:
        one, two = (running.metrics(tmp_path / f"{name}-{ranks}")[-1] for ranks in (1, 2))
        for metric in ("actor/grad_norm", "critic/grad_norm", "critic/score/mean"):
            assert two[metric] == pytest.approx(one[metric], rel=2e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_recomputed_blocks_give_the_plain_gradient(family, sft, model_of, data, out):
    own = {"model.lora_rank": 0, "model.train_vision": True, "model.gradient_checkpointing": True}
    running.run("sft", sft | own | {"model.path": model_of(family), "data.train_files": data["chats"]})
    model = pictures.load(model_of(family))
    pictures.sft_loss(model, pictures.processor_of(model_of(family))).backward()
    wanted = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters() if weight.grad is not None])
    assert running.metrics(out)[0]["train/grad_norm"] == pytest.approx(wanted.item(), rel=1e-4)


def test_a_checkpoints_adapter_does_not_lose_the_processors_settings(sft, model_of, data, out, tmp_path):
    sft |= {"model.path": model_of("qwen2_5_vl"), "data.train_files": data["chats"]}
    smaller = {"model.processor_kwargs.max_pixels": 400}
    running.run("sft", sft | smaller)
    later = sft | {"model.adapter": out / "checkpoints/global_step_1", "trainer.output_dir": tmp_path / "later"}
    assert "Repeat its run's model.processor_kwargs.max_pixels=400" in running.refusal("sft", later)
    assert "image(s) of 3 tokens" in running.run("sft", later | smaller)


WIDTHS = """
def reward(responses, images):
    return [sum(image.width for image in own) for own in images]

class Looking:
    def reset(self, images):
        self.width = sum(image.width for image in images)

    def step(self, reply):
        return "", self.width, True
"""


@pytest.mark.parametrize("column", ["image", "images"])
@pytest.mark.parametrize("reader", ["reward", "reset", "score"])
def test_a_parameter_images_gets_a_list_for_every_row(reader, column, rl, out, tmp_path):
    pictures.picture(1, (40, 24)).save(tmp_path / "a.png")
    rows = [{"prompt": "the cat", "reply": "yes", column: "a.png"}, {"prompt": "the dog", "reply": "no"}]
    file, code = preparing.jsonl(tmp_path / "rows.jsonl", rows), agents.write(tmp_path, WIDTHS)
    if reader == "score":
        words = ("--map", "response=reply", "--function", f"{code}:reward", "--out", tmp_path / "s.parquet")
        result = running.invoke("score", file, *words)
        assert result.exit_code == 0, result.output
    elif reader == "reset":
        running.run("ppo", rl | {"data.train_files": file, "reward.function": "null", "env.factory": f"{code}:Looking"})
    else:
        running.run("ppo", rl | {"data.train_files": file, "reward.function": f"{code}:reward"})
    scored = running.responses(tmp_path, "s.parquet") if reader == "score" else running.responses(out)
    assert [row["score"] for row in scored] == [40, 0]


@pytest.mark.parametrize("excluded", [None, ".*visual.*"])
def test_verls_lora_adapts_the_layers_that_peft_would(excluded, model_of, data, out, monkeypatch):
    from peft import LoraConfig, get_peft_model

    monkeypatch.delenv("WORLD_SIZE", raising=False)
    path = model_of("qwen2_5_vl")
    words = f"""data.train_files={data["chats"]} data.train_batch_size=4 model.path={path} model.lora_rank=4
    model.exclude_modules={excluded or "null"} trainer.total_training_steps=1 trainer.default_local_dir={out}
    trainer.logger=[console] engine.dtype=fp32 trainer.report=false"""
    result = running.invoke("verl", "sft", *words.split())
    assert result.exit_code == 0, result.output
    theirs = get_peft_model(pictures.load(path), LoraConfig(target_modules="all-linear", exclude_modules=excluded))
    wanted = {name.replace(".default", "") for name, _ in theirs.named_parameters() if ".lora_" in name}
    assert set(load_file(out / "adapter/adapter_model.safetensors")) == wanted
