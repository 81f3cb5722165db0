"""Adapters against peft. In every role one gives what peft gives, or is refused by name."""

import dataclasses
import json
import random
import shutil

import peft
import pyarrow.parquet as pq
import pytest
import torch
from click.testing import CliRunner
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSequenceClassification, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from dsrlhf.cli.main import main
from tests.helpers import architectures, evaluating, plain, running, tiny
from tests.helpers.losses import chat_loss, pair_loss

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = torch.tensor([[5, 80, 4, 200, 3, 9, 33]])
MODELS = {
    "untied": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "scaled": ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"] * 3}),
    "experts": ("qwen3_moe", {}),
    "conv1d": ("gpt2", {}),
}
VOCABULARY_LAYERS = ["embed_tokens", "lm_head"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]

# For each field of LoraConfig, settings that use it. `on` is the model, where it needs a certain one.
OPTIONS = {
    "r": [{"r": 1}],
    "lora_alpha": [{"lora_alpha": 0.5}],
    "lora_dropout": [{"lora_dropout": 0.5}],
    "task_type": [{"task_type": None}],
    "inference_mode": [{"inference_mode": True}],
    "target_modules": [
        {"target_modules": "all-linear"},
        {"target_modules": None},
        {"target_modules": r".*\.[135]\.self_attn\.[qo]_proj"},
        {"target_modules": ["q_proj", "lm_head"], "on": "tied"},
        {"target_modules": ["embed_tokens"], "on": "scaled"},
        {"target_modules": VOCABULARY_LAYERS, "on": "tied"},
        {"target_modules": ["wpe", "c_attn"], "on": "conv1d"},
    ],
    "exclude_modules": [{"exclude_modules": r".*\.[02]\..*"}, {"exclude_modules": ["v_proj"]}],
    "fan_in_fan_out": [{"fan_in_fan_out": True, "target_modules": ["c_attn", "c_proj"], "on": "conv1d"}],
    "bias": [{"bias": "all", "on": "untied"}, {"bias": "lora_only", "on": "untied"}],
    "lora_bias": [{"lora_bias": True, "on": "untied"}, {"lora_bias": True, "on": "tied", "refused": "lora_bias"}],
    "use_rslora": [{"use_rslora": True}],
    "use_dora": [{"use_dora": True}, {"use_dora": True, "target_modules": VOCABULARY_LAYERS, "on": "tied"}],
    "modules_to_save": [
        {"modules_to_save": ["norm", "input_layernorm"]},
        {"modules_to_save": ["lm_head"], "on": "tied"},
        {"modules_to_save": ["embed_tokens"], "on": "scaled"},
        {"modules_to_save": ["wpe"], "target_modules": ["c_attn"], "on": "conv1d"},
    ],
    "init_lora_weights": [
        *({"init_lora_weights": name} for name in (False, "gaussian", "olora", "pissa", "orthogonal", "mica", "nora")),
        {"init_lora_weights": "pissa", "target_modules": ["lm_head"], "on": "tied"},
        {"init_lora_weights": "pissa_niter_2", "refused": "pissa_niter_2"},
    ],
    "layers_to_transform": [{"layers_to_transform": [1, 5]}, {"layers_to_transform": 0}],
    "layers_pattern": [{"layers_to_transform": [2, 3], "layers_pattern": "layers"}],
    "rank_pattern": [{"rank_pattern": {"q_proj": 2, "^model.layers.4.self_attn.v_proj": 6}}],
    "alpha_pattern": [{"alpha_pattern": {"v_proj": 1}}],
    "trainable_token_indices": [
        {"trainable_token_indices": [9, 4], "on": "tied"},
        {"trainable_token_indices": [9, 4], "on": "untied"},
        {"trainable_token_indices": [9, 4], "on": "scaled"},
        {"trainable_token_indices": {"lm_head": [4, 80]}, "on": "untied"},
        {"trainable_token_indices": {"lm_head": [4, 80]}, "on": "tied"},
        {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [4, 80]}, "on": "tied"},
        {"trainable_token_indices": {"embed_tokens": [4, 3], "lm_head": [4, 3]}, "on": "tied"},
        {"trainable_token_indices": {"wpe": [1, 2]}, "target_modules": ["c_attn"], "on": "conv1d"},
    ],
    "ensure_weight_tying": [
        {"ensure_weight_tying": True, "on": "tied", **more}
        for more in ({"target_modules": ["embed_tokens"]}, {"modules_to_save": ["embed_tokens"]})
    ],
    "target_parameters": [
        {"target_parameters": EXPERTS, "on": "experts"},
        {"target_parameters": EXPERTS[::-1], "target_modules": [], "use_rslora": True, "on": "experts"},
        {"target_parameters": ["1.mlp.experts.down_proj", "3.mlp.experts.gate_up_proj"], "on": "experts"},
        {"target_parameters": EXPERTS, "target_modules": ["embed_tokens", "q_proj"], "on": "experts"},
        {"target_parameters": ["mlp.gate.weight"], "on": "experts"},
        {"target_parameters": ["o_proj.weight"]},
    ],
    "layer_replication": [{"layer_replication": [(0, 4), (2, 6)], "on": "untied", "refused": "layer_replication"}],
    "alora_invocation_tokens": [{"alora_invocation_tokens": [4], "refused": "alora_invocation_tokens"}],
    "eva_config": [{"init_lora_weights": "eva", "eva_config": peft.EvaConfig()}],
    "velora_config": [{"velora_config": {"num_groups": 4}}],
    "monteclora_config": [{"monteclora_config": peft.MontecloraConfig()}],
    "kasa_config": [{"kasa_config": peft.KasaConfig()}],
    "use_bdlora": [
        {"use_bdlora": peft.BdLoraConfig(target_modules_bd_a=["v_proj"], target_modules_bd_b=["q_proj"], nblocks=2)}
    ],
    "use_qalora": [{"use_qalora": True}],
    "qalora_group_size": [{"qalora_group_size": 8}],
}
# These need data, other adapters or other packages to be made, so they are written into a saved config.
EDITS = {
    "corda_config": {"init_lora_weights": "corda", "corda_config": {}, "refused": "corda"},
    "astra_config": {"init_lora_weights": "astra", "astra_config": {}, "refused": "astra"},
    "lora_ga_config": {"init_lora_weights": "lora_ga", "lora_ga_config": {}, "refused": "lora_ga"},
    "arrow_config": {"arrow_config": {"top_k": 1}, "refused": "arrow_config"},
    "megatron_config": {"megatron_config": {"num_layers": 6}, "refused": "megatron_config"},
    "revision": {"revision": "step100", "base_model_name_or_path": "some/model", "refused": "revision step100"},
    "loftq_config": {"init_lora_weights": "loftq", "loftq_config": {"loftq_bits": 4, "loftq_iter": 1}},
}
WITHOUT_EFFECT = "peft_type auto_mapping peft_version base_model_name_or_path megatron_core runtime_config".split()
# Any of these go together.
COMBINABLE = """r lora_alpha lora_dropout task_type exclude_modules use_rslora use_dora modules_to_save rank_pattern
alpha_pattern layers_to_transform trainable_token_indices bias""".split()


def generated(seed):
    rng = random.Random(seed)
    options = {"on": rng.choice(["untied", "tied", "scaled", "experts"])}
    options["target_modules"] = ["q_proj", *rng.sample(["k_proj", "v_proj", "o_proj"], 2)]
    options["init_lora_weights"] = rng.choice([True, True, "gaussian", "pissa", "olora"])
    for field in rng.sample(COMBINABLE, 4):
        options[field] = OPTIONS[field][0][field]
    return options


CASES = {f"{field}-{number}": one for field, several in OPTIONS.items() for number, one in enumerate(several)}
CASES |= {f"generated-{seed}": generated(seed) for seed in range(8)}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    return {
        name: tiny.save_model(folder / name, family, num_hidden_layers=6, **changes)
        for name, (family, changes) in MODELS.items()
    }


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def save_adapter(folder, model, **options):
    """Returns the model as it was trained."""
    torch.manual_seed(0)
    own = {key: value for key, value in options.items() if key not in ("on", "refused")}
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
    adapted = get_peft_model(model, LoraConfig(**defaults | own))
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if parameter.requires_grad or ".lora_B." in name:
                parameter.add_(0.05 * torch.randn_like(parameter))
    adapted.save_pretrained(folder)
    return adapted.eval()


def make(case, bases, folder):
    """Returns its base, and the two as peft loads them."""
    options = CASES[case]
    base = bases[options.get("on") or random.Random(case).choice(["untied", "tied", "scaled"])]
    save_adapter(folder, plain.load(base), **options)
    wanted = PeftModel.from_pretrained(plain.load(base), folder).eval().requires_grad_(False)
    assert not torch.allclose(wanted(input_ids=IDS).logits, plain.load(base)(IDS).logits, atol=0.01)
    return base, wanted


def export(name, folder, *options):
    result = running.invoke("export", name, "--out", folder, *options)
    assert result.exit_code == 0, result.output
    return folder


def assert_alike(model, wanted, ids=IDS):
    torch.testing.assert_close(model(input_ids=ids).logits, wanted(input_ids=ids).logits, rtol=2e-4, atol=2e-4)


def assert_refused(folder, word, sft):
    for command in (
        ("export", folder, "--out", folder.parent / "no"),
        running.arguments("sft", from_adapter(sft, folder)),
    ):
        result = running.invoke(*command)
        assert result.exit_code == 2, result.output
        assert str(folder) in result.stderr and word in result.stderr.replace(str(folder), "")


def from_adapter(settings, folder):
    return {key: value for key, value in settings.items() if key != "model.lora_rank"} | {"model.path": folder}


def test_every_field_of_pefts_config_is_tried():
    assert {field.name for field in dataclasses.fields(LoraConfig)} == {*OPTIONS, *EDITS, *WITHOUT_EFFECT}


@pytest.mark.sweep(1)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.at_most(36)
def test_the_export_and_a_run_start_as_peft_and_peft_loads_what_they_write(case, bases, sft, files, out, tmp_path):
    base, wanted = make(case, bases, adapter := tmp_path / "a")
    if word := CASES[case].get("refused"):
        return assert_refused(adapter, word, sft)
    assert_alike(plain.load(export(adapter, tmp_path / "export")), wanted)

    running.run("sft", from_adapter(sft, adapter) | {"data.val_files": files.val_chats, "optim.lr": 0.01})
    (logged,) = running.metrics(out)
    assert logged["val_start/loss"] == pytest.approx(chat_loss(wanted, base), abs=1e-4)
    trained = AutoPeftModelForCausalLM.from_pretrained(out / "adapter", attn_implementation="eager")
    assert logged["val/loss"] == pytest.approx(chat_loss(trained, base), abs=1e-4)
    assert_alike(plain.load(out / "final"), trained)


def test_new_tokens_whose_rows_alone_were_trained_under_a_tied_head(bases, tmp_path):
    model = plain.load(bases["tied"])
    new = model.config.vocab_size
    model.resize_token_embeddings(new + 2, mean_resizing=False)
    wanted = save_adapter(adapter := tmp_path / "a", model, trainable_token_indices=[new, new + 1])
    assert_alike(plain.load(export(adapter, tmp_path / "export")), wanted, torch.tensor([[5, new + 1, 4, new]]))


NOT_OF_PEFT = {"unknown": {"use_next": True, "refused": "use_next"}, "note": {"unsloth_training_method": "lora"}}


@pytest.mark.parametrize("edit", (EDITS | NOT_OF_PEFT).values(), ids=list(EDITS | NOT_OF_PEFT))
def test_options_that_are_only_in_the_config(edit, bases, sft, tmp_path):
    save_adapter(adapter := tmp_path / "a", plain.load(bases["tied"]))
    config = json.loads((file := adapter / "adapter_config.json").read_text())
    file.write_text(json.dumps(config | {key: value for key, value in edit.items() if key != "refused"}))
    if "refused" in edit:
        return assert_refused(adapter, edit["refused"], sft)
    wanted = PeftModel.from_pretrained(plain.load(bases["tied"]), adapter)
    assert_alike(plain.load(export(adapter, tmp_path / "export")), wanted)


@pytest.mark.parametrize(("targets", "word"), [(["q_proj"], "v_proj"), (["q_proj", "k_proj", "v_proj"], "k_proj")])
def test_tensors_that_contradict_the_config_are_refused(targets, word, bases, sft, tmp_path):
    save_adapter(adapter := tmp_path / "a", plain.load(bases["tied"]), use_dora=True)
    config = json.loads((file := adapter / "adapter_config.json").read_text())
    file.write_text(json.dumps(config | {"target_modules": targets}))
    assert_refused(adapter, word, sft)


def with_tokenizer(model, base, folder):
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("case", ["trainable_token_indices-0", "lora_bias-0", "generated-0"])
def test_the_actor_reference_critic_and_teacher_are_pefts_merged_model(case, bases, ppo, out, tmp_path):
    base, wanted = make(case, bases, adapter := tmp_path / "a")
    merged = with_tokenizer(wanted.merge_and_unload(), base, tmp_path / "merged")
    settings = ppo | {"reward.model": "null", "reward.rule": "length_penalty", "guard.enabled": False}
    roles = {
        "start": (lambda name: from_adapter(settings, name), ["actor/entropy", "critic/values/mean", "kl/per_token"]),
        "teacher": (lambda name: settings | {"model.path": base, "teacher.model": name}, ["teacher/kl_per_token"]),
    }
    for role, (using, names) in roles.items():
        for name in (adapter, merged):
            running.run("ppo", using(name) | {"trainer.output_dir": out / role / name.name})
        (ours,), (theirs,) = (running.metrics(out / role / name.name) for name in (adapter, merged))
        assert [ours[name] for name in names] == pytest.approx([theirs[name] for name in names], abs=1e-4)
    assert theirs["teacher/kl_per_token"] != pytest.approx(0, abs=1e-3)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("case", ["target_modules-5", "target_parameters-0", "generated-1"])
def test_eval_and_chat_reply_as_peft(case, bases, files, tmp_path):
    base, wanted = make(case, bases, adapter := tmp_path / "a")
    tokenizer = AutoTokenizer.from_pretrained(base)

    def reply(prompt):
        inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        ids = wanted.generate(**inputs, max_new_tokens=6, do_sample=False, eos_token_id=[0, 4], pad_token_id=2)
        return tokenizer.decode([one for one in ids[0, inputs["input_ids"].shape[1] :].tolist() if one not in (0, 4)])

    options = ("--data", files.prompts, "--rule", "length_penalty", "--max-new-tokens", 6)
    rows = evaluating.evaluate(tmp_path / "eval", adapter, *options).rows
    assert [row["response"] for row in rows] == list(map(reply, tiny.PROMPTS))
    words = ["chat", str(adapter), "--temperature=0", "--max-new-tokens=6"]
    assert reply([tiny.user("the cat")]).strip() in CliRunner().invoke(main, words, "the cat\n").output


@pytest.mark.parametrize(
    ("key", "has_config"), [("ref.model.path", True), ("critic.model.path", False), ("reward.model", True)]
)
def test_the_other_roles_take_an_adapter_as_peft_merges_it(key, has_config, ppo, files, tmp_path):
    base, task = (files.reward, "SEQ_CLS") if key == "reward.model" else (files.policy, "CAUSAL_LM")
    save_adapter(adapter := tmp_path / "a", plain.load(base, task == "SEQ_CLS"), task_type=task)
    if has_config:  # transformers then finds the adapter by itself
        shutil.copytree(base, adapter, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    merged = shutil.copytree(base, tmp_path / "merged")
    PeftModel.from_pretrained(plain.load(base, task == "SEQ_CLS"), adapter).merge_and_unload().save_pretrained(merged)
    raw = {"reward.mean": 0, "reward.std": 1}
    for model in (adapter, merged):
        running.run("ppo", ppo | raw | {key: model, "trainer.output_dir": f"{model}-run"})
    (ours,), (theirs,) = (running.metrics(f"{model}-run") for model in (adapter, merged))
    names = ["kl/per_token", "critic/values/mean", "critic/score/mean"]
    assert [ours[name] for name in names] == pytest.approx([theirs[name] for name in names], abs=1e-4)


ENDS_WITH_EOS = tiny.CHATML.replace("<|im_end|>\n", "<eos>")


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("pad_in", "options"),
    [
        ("adapter", {}),
        ("adapter", {"use_dora": True}),
        ("config", {"task_type": None, "modules_to_save": ["score"]}),
        ("tokenizer", {"modules_to_save": ["embed_tokens"], "rank_pattern": {"v_proj": 2}}),
        ("nowhere", {"trainable_token_indices": [3, 0]}),
    ],
)
def test_a_reward_models_head_is_read_where_it_was_trained(pad_in, options, rm, files, out, tmp_path):
    tokenizer = tiny.make_tokenizer(ENDS_WITH_EOS, pad={"tokenizer": "<eos>", "nowhere": None}.get(pad_in, "<pad>"))
    changes = {"num_hidden_layers": 6, "pad_token_id": {"config": 0, "adapter": 2}.get(pad_in)}
    base = tiny.save_model(tmp_path / "base", tokenizer=tokenizer, **changes)
    pad = None if pad_in == "nowhere" else 0
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1, pad_token_id=pad)
    wanted = save_adapter(adapter := tmp_path / "a", model, **{"task_type": "SEQ_CLS"} | options)
    if pad_in == "adapter":
        tiny.make_tokenizer(ENDS_WITH_EOS, pad="<eos>").save_pretrained(adapter)

    chats = [pair["prompt"] + pair["chosen"] for pair in tiny.PAIRS]
    inputs = [tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"] for chat in chats]
    exported = export(adapter, tmp_path / "export")
    assert_alike(plain.load(exported, classifier=True), wanted, inputs[0])
    rows = [{"prompt": prompt, "response": reply["content"]} for *prompt, reply in chats]
    words = (tiny.write(tmp_path / "rows.parquet", rows), "--model", exported, "--out", tmp_path / "scores.parquet")
    assert running.invoke("score", *words, "engine.dtype=fp32").exit_code == 0
    scores = [wanted(input_ids=ids).logits.item() for ids in inputs]
    assert pq.read_table(tmp_path / "scores.parquet")["score"].to_pylist() == pytest.approx(scores, abs=1e-4)

    for name in (adapter, exported):
        more = {"data.val_files": files.val_pairs, "optim.lr": 0.01, "trainer.output_dir": out / name.name}
        running.run("train-rm", from_adapter(rm, name) | more)
        (logged,) = running.metrics(run := out / name.name)
        assert logged["val_start/loss"] == pytest.approx(pair_loss(wanted, base), abs=1e-4)
        pad = AutoTokenizer.from_pretrained(run / "adapter").pad_token_id
        for trained in (
            AutoPeftModelForSequenceClassification.from_pretrained(run / "adapter", num_labels=1, pad_token_id=pad),
            plain.load(run / "final", classifier=True),
            plain.load(export(run, run / "export"), classifier=True),
        ):
            assert logged["val/loss"] == pytest.approx(pair_loss(trained, base), abs=1e-4)


def test_a_classifiers_adapter_keeps_its_labels_and_gets_no_template(tmp_path):
    base = tiny.save_model(
        tmp_path / "base", "bert", labels=2, tokenizer=tiny.make_tokenizer(None), num_hidden_layers=6
    )
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=3, ignore_mismatched_sizes=True)
    wanted = save_adapter(tmp_path / "a", model, task_type="SEQ_CLS", target_modules=["query"])
    assert_alike(plain.load(export(tmp_path / "a", tmp_path / "export"), classifier=True), wanted)
    assert AutoTokenizer.from_pretrained(tmp_path / "export").chat_template is None


@pytest.mark.sweep(2)
@pytest.mark.parametrize("kind", ["projector", "projector alone", "resized", "names of transformers 4"])
def test_a_multimodal_adapter_keeps_the_vocabulary(kind, sft, files, out, tmp_path):
    base = architectures.save("llava", tmp_path / "base")
    model = architectures.load(base)
    options = {"target_modules": r".*language_model.*\.q_proj", "modules_to_save": ["multi_modal_projector"]}
    if kind == "projector alone":
        options = {"target_modules": ["linear_1"]}
    elif kind == "resized":
        model.resize_token_embeddings(400, mean_resizing=False)
        options["modules_to_save"] += VOCABULARY_LAYERS
    elif kind == "names of transformers 4":
        del options["modules_to_save"]
    wanted = save_adapter(adapter := tmp_path / "a", model, **options)
    if kind == "names of transformers 4":
        tensors = load_file(file := adapter / "adapter_model.safetensors")
        save_file({key.replace("model.language_model", "language_model.model"): t for key, t in tensors.items()}, file)

    expected = wanted.merge_and_unload()
    torch.testing.assert_close(
        architectures.load(export(adapter, tmp_path / "export")).state_dict(), expected.state_dict()
    )
    running.run("sft", from_adapter(sft, adapter) | {"data.val_files": files.val_chats})
    assert running.metrics(out)[0]["val_start/loss"] == pytest.approx(chat_loss(expected, base), abs=1e-4)


def test_an_adapter_goes_onto_the_hub_commit_that_it_was_trained_on(sft, files, out, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    (refs := tmp_path / "hub/models--us--tiny/refs").mkdir(parents=True)

    def publish(model, commit):
        (refs / "main").write_text(commit)
        shutil.copytree(model, refs.parent / "snapshots" / commit)

    publish(files.policy, "a" * 40)
    running.run("sft", sft | {"model.path": "us/tiny", "optim.lr": 0.01})
    copied = shutil.copytree(out / "adapter", tmp_path / "copied")
    publish(tiny.save_model(tmp_path / "other", seed=5, tie_word_embeddings=True), "b" * 40)
    for name in (out, copied):
        assert_alike(plain.load(export(name, tmp_path / f"export-{name.name}")), plain.load(out / "final"))
    again = sft | {"model.path": copied, "trainer.output_dir": tmp_path / "again"}
    assert "has changed since" in running.refusal("sft", again)


def test_what_qlora_learned_is_not_quantised_away(sft, out, tmp_path):
    qlora = {"model.quantization": "nf4", "model.path": tiny.save_model(tmp_path / "base", hidden_size=64)}
    running.run("sft", sft | qlora)
    merged = export(out, tmp_path / "export")
    for name in (merged, shutil.copytree(out / "final", tmp_path / "moved")):
        again = sft | qlora | {"model.path": name, "trainer.output_dir": tmp_path / "again"}
        assert "would undo that training" in running.refusal("sft", again)


def test_untrained_tokens_that_lora_cannot_reach_are_refused(sft, tmp_path, monkeypatch):
    class OwnHead(torch.nn.Linear):
        """As some models' own code has."""

    model = plain.load(base := tiny.save_model(tmp_path / "base"))
    model.lm_head.weight.data[4] = 0  # the end of a turn
    model.save_pretrained(base)
    head_of = type(model).get_output_embeddings

    def own_head(self):
        head = head_of(self)
        head.__class__ = OwnHead
        return head

    monkeypatch.setattr(type(model), "get_output_embeddings", own_head)
    message = running.refusal("sft", sft | {"model.path": base})
    assert "<|im_end|>" in message and "model.lora_rank=0" in message


def test_no_role_starts_from_an_adapter_whose_base_has_trained_on(sft, ppo, out, tmp_path):
    first = sft | {"trainer.output_dir": tmp_path / "first", "optim.lr": 0.01}
    running.run("sft", first)
    running.run("sft", sft | {"model.path": (base := tmp_path / "first/final")})
    copied = shutil.copytree(out / "adapter", tmp_path / "copied")
    original = shutil.copytree(base, tmp_path / "original")
    running.run("sft", first | {"trainer.max_steps": 2})

    starts = [
        ("sft", sft | {"model.path": out / "adapter"}),
        ("sft", sft | {"model.path": out / "checkpoints/global_step_1/model"}),
        ("sft", sft | {"model.path": copied, "model.lora_rank": 0}),
        ("sft", sft | {"model.path": base, "model.adapter": copied}),
        ("ppo", ppo | {"teacher.model": copied}),
    ]
    for number, (command, settings) in enumerate(starts):
        assert "has changed since" in running.refusal(
            command, settings | {"trainer.output_dir": tmp_path / f"{number}"}
        )
    assert "has changed since" in running.invoke("export", copied, "--out", tmp_path / "no").stderr
    running.run("sft", sft | {"model.path": original, "model.adapter": copied, "trainer.output_dir": tmp_path / "yes"})
