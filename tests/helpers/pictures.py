"""Tiny models that read images, with their families' own processors, and what plain transformers makes of a row."""

import inspect
import io
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING, AutoImageProcessor
from transformers.utils import is_torchvision_available

from benchmarks import tiny_architectures
from tests.helpers import plain, running, tiny

FAMILIES = ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "llava", "idefics3"]  # the last is SmolVLM's
VOCABULARY = 448
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SIDE, _PATCH = 32, 8
_QWEN = {"patch_size": 4, "size": {"shortest_edge": 16 * 16, "longest_edge": 40 * 40}}
_DEEP = {"vision_config": {"patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}}
_AXES = {"text_config": {"rope_parameters": {"mrope_section": [3, 3, 2], "partial_rotary_factor": 1.0}}}
_TILES = {"size": {"longest_edge": 2 * _SIDE}, "max_image_size": {"longest_edge": _SIDE}}
_GRID = {"image_grid_pinpoints": [[32, 64], [64, 32]]}
_FEW = {"max_patches": 2}
_SMALL_PATCHES = ({"vision_config": {"patch_size": 4}}, _QWEN, {})
# By model type: changes to its config, its image processor and its processor.
_CHANGES = {
    "qwen2_5_vl": ({"vision_config": {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]}}, _QWEN, {}),
    "qwen3_vl qwen3_vl_moe cosmos3_omni": (_DEEP | _AXES, _QWEN, {}),
    "qwen3_5 qwen3_5_moe": ({"vision_config": {"patch_size": 4, "num_position_embeddings": 16}} | _AXES, _QWEN, {}),
    # A window that is shorter than an image shows where it applies.
    "gemma3": ({"mm_tokens_per_image": 16, "text_config": {"sliding_window": 12}}, {}, {"image_seq_length": 16}),
    "gemma4": (
        {
            "vision_config": {
                "model_type": "gemma4_vision",
                "patch_size": 2,
                "hidden_size": 32,
                "intermediate_size": 32,
            }
            | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
            | {"position_embedding_size": 64, "initializer_range": 0.1},
            "text_config": {"use_bidirectional_attention": "vision", "sliding_window": 24},
        },
        {"patch_size": 2, "max_soft_tokens": 70},
        {},
    ),
    "llava vipllava": ({}, {}, {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}),
    "llava_next": (
        _GRID,
        _GRID,
        {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
    ),
    "llava_onevision": (_GRID, _GRID, {"num_image_tokens": 16, "vision_feature_select_strategy": "full"}),
    "idefics3 smolvlm": ({}, _TILES, {"image_seq_len": 4}),
    "internvl": ({}, _FEW, {"image_seq_length": 4}),
    "ovis2": ({"vocab_size": VOCABULARY}, _FEW, {"image_seq_length": 16}),
    "aya_vision": ({}, _FEW, {"patch_size": 16, "img_size": _SIDE}),
    "cohere2_vision": ({}, _FEW | {"patch_size": 2}, {}),
    "granite_docling": ({"vision_config": {"patch_size": 4}}, _FEW, {"image_seq_len": 4}),
    "deepseek_vl janus": ({}, {}, {"num_image_tokens": 16}),
    "mistral3 mistral_large4": ({}, {"patch_size": {"height": 8, "width": 8}}, {"spatial_merge_size": 2}),
    "lfm2_vl": ({}, {"encoder_patch_size": _PATCH, "min_image_tokens": 4, "max_image_tokens": 16}, {}),
    "llama4": ({"vision_config": {"intermediate_size": 256}}, _FEW, {}),
    "glm4v glm4v_moe glm46v glm_ocr glmga ernie4_5_vl_moe exaone4_5 hyperclovax_vision_v2": _SMALL_PATCHES,
    # With few heads, the scores of its sparse attention tie.
    "qwen4_moe": (_SMALL_PATCHES[0] | {"text_config": {"indexer_n_heads": 32}}, _QWEN, {}),
    "qwen2_vl qwen4 qwen4_exp paddleocr_vl lfm3_vl video_llama_3": _SMALL_PATCHES,
}
# Those that have no entry of their own in transformers' tables of processors.
_PROCESSED_AS = {"qwen3_vl_moe": "qwen3_vl", "cosmos3_omni": "qwen3_vl", "glm4v_moe": "glm4v"}
_PROCESSED_AS |= {"glm_ocr": "glm46v", "glmga": "glm46v"}


def _merged(settings, changes):
    nested = {
        name for name, value in changes.items() if isinstance(value, dict) and isinstance(settings.get(name), dict)
    }
    return settings | changes | {name: _merged(settings[name], changes[name]) for name in nested}


def _tokenizer_for(kind):
    """With every token that the processor's code spells, or asks the tokenizer for."""
    source = "".join(inspect.getsource(base) for base in kind.__mro__ if ".models." in base.__module__)
    spelled = set(re.findall(r"""["'](<[^<>{}\s"']+>|\[[A-Z_]+\])["']""", source))
    spelled |= {f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)} if "<row_" in source else set()
    asked = set(re.findall(r"tokenizer\.(\w+_token)(?:_id)?\b", source)) - {"bos_token", "eos_token", "pad_token"}
    asked = {name for name in asked if f'attr(tokenizer, "{name}"' not in source}
    asked |= set(re.findall(r'getattr\(tokenizer, "(\w+_token)", None', source))
    tokenizer = tiny.make_tokenizer(words=tiny.WORDS[:13])
    tokenizer.add_tokens(sorted(spelled), special_tokens=True)
    tokenizer.add_tokens(["\n" * count for count in (1, 2, 3, 4)] if "\\n\\n" in source else [])  # as Gemma has them
    named = {name: f"<{name}>" for name in sorted(asked)}
    return type(tokenizer)(
        tokenizer_object=tokenizer.backend_tokenizer, **tokenizer.special_tokens_map, extra_special_tokens=named
    )


def _processor(kind, image_processor, tokenizer, **settings):
    """Without the parts for video and sound, as those need torchvision."""
    lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    parts = dict.fromkeys(kind.get_attributes()) | {"image_processor": image_processor, "tokenizer": tokenizer}
    return lenient(**parts, **settings)


def save(model_type, folder, seed=0, **sizes):
    folder = Path(folder)
    changes, of_images, own = next((v for k, v in _CHANGES.items() if model_type in k.split()), ({}, {}, {}))
    config = tiny_architectures.tiny_config(model_type)
    settings = _merged(_merged(config.to_dict(), {"text_config": {"vocab_size": VOCABULARY}}), sizes)
    if vision := settings.get("vision_config"):
        vision |= {name: size for name, size in (("image_size", _SIDE), ("patch_size", _PATCH)) if name in vision}
        vision |= {"out_hidden_size": settings["text_config"]["hidden_size"]} if "out_hidden_size" in vision else {}
    for name in ("vocab_size_per_layer_input",):
        settings["text_config"] |= {name: VOCABULARY} if name in settings["text_config"] else {}
    settings = _merged(_merged(settings, changes), sizes)

    family = transformers.CONFIG_MAPPING[_PROCESSED_AS.get(model_type, model_type)]
    backends = IMAGE_PROCESSOR_MAPPING[family]
    image_kind = backends.get("torchvision" if is_torchvision_available() else "pil")
    defaults = image_kind().to_dict()
    shape = {name: dict.fromkeys(defaults[name], _SIDE) for name in ("size", "crop_size") if defaults.get(name)}
    shape |= {"patch_size": _PATCH} if isinstance(defaults.get("patch_size"), int) else {}
    image_processor = image_kind(**shape | of_images)
    kind = transformers.PROCESSOR_MAPPING[family]
    own = ({"patch_size": _PATCH} if "patch_size" in inspect.signature(kind).parameters else {}) | own
    processor = _processor(kind, image_processor, _tokenizer_for(kind), **own)
    tokenizer = processor.tokenizer

    around = (getattr(processor, f"vision_{end}_token", "") for end in ("start", "end"))
    start, end = ("<|vision_start|>", "<|vision_end|>") if "qwen" in model_type else around
    tokenizer.add_tokens([token for token in (start, end) if token], special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("IMAGE", f"{start}{processor.image_token}{end}")
    ids = processor(text=[str(processor.image_token)], images=[[picture(0)]], return_tensors="pt")["input_ids"][0]
    spare = iter(range(VOCABULARY - 1, 0, -1))
    for name in [name for name in settings if re.fullmatch(r"(?!bos|eos|pad)\w+_token_(id|index)", name)]:
        is_image = name.startswith("image_token")
        settings[name] = ids.mode().values.item() if is_image else getattr(processor, name, None) or next(spare)

    settings.pop("model_type")
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(type(config)(**settings), dtype=torch.float32)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and not weight.any():  # Gemma 3's projector, through which no image would show
            torch.nn.init.normal_(weight, std=0.2)
        elif "embed_vision" in name:
            weight.data *= 5
    model.save_pretrained(folder)
    if model_type in ("llava", "gemma3"):  # as their published checkpoints name the tower, which vLLM expects
        stored = load_file(file := folder / "model.safetensors").items()
        save_file({re.sub(r"^vision_tower\.(?!vision_model)", r"\g<0>vision_model.", k): v for k, v in stored}, file)
    tokenizer.save_pretrained(folder)
    image_processor.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(own | {"processor_class": kind.__name__}))
    return str(folder)


def load(path):
    return AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32, attn_implementation="eager").eval()


def processor_of(path):
    try:
        return transformers.AutoProcessor.from_pretrained(path)
    except (ImportError, OSError, ValueError):
        own = json.loads(Path(path, "processor_config.json").read_text())
        kind = getattr(transformers, own.pop("processor_class"))
        image_processor = AutoImageProcessor.from_pretrained(path, config=AutoConfig.from_pretrained(path))
        return _processor(kind, image_processor, AutoTokenizer.from_pretrained(path), **own)


def picture(seed, size=(40, 24)):
    colours = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize(size)


def encoded(image, kind="PNG", **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


def stored(rows):
    """As `datasets` stores their images."""
    return [row | {"images": [{"bytes": encoded(image), "path": None} for image in row["images"]]} for row in rows]


# Each a question and its images. The first two differ only in their pixels, and the fourth has none.
QUESTIONS = [
    ("<image>the cat sat", [picture(1)]),
    ("<image>the cat sat", [picture(2)]),
    ("red <image> one<image>two blue", [picture(3, (24, 56)), picture(1)]),
    ("the dog ran", []),
    ("<image>the cat sat no", [picture(1)]),
]
PROMPTS = [{"prompt": [tiny.user(text)], "images": images} for text, images in QUESTIONS]
_REPLIES = [[tiny.assistant(tiny.words(2 + 3 * row, 10 * side + row)) for row in range(5)] for side in (0, 1)]
CHATS = [
    {"messages": [*row["prompt"], reply], "images": row["images"]}
    for row, reply in zip(PROMPTS, _REPLIES[0], strict=True)
]
PAIRS = [row | {"chosen": [good], "rejected": [bad]} for row, good, bad in zip(PROMPTS, *_REPLIES, strict=True)]


def inputs_of(processor, messages, images, is_prompt=False):
    """By the processor, from typed parts."""

    def parts(text):
        pieces = filter(None, re.split("(<image>)", text))
        return [{"type": "image"} if piece == "<image>" else {"type": "text", "text": piece} for piece in pieces]

    turns = [turn | {"content": parts(turn["content"])} for turn in messages]
    text = processor.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=is_prompt)
    if not images:
        return dict(processor.tokenizer([text], add_special_tokens=False, return_tensors="pt"))
    return dict(
        processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt").to(torch.float32)
    )


def followed_by(inputs, ids):
    shape, more = inputs["input_ids"].shape, torch.tensor([ids])
    added = {"input_ids": more, "attention_mask": torch.ones_like(more)}
    by_token = {name for name, value in inputs.items() if torch.is_tensor(value) and value.shape == shape}
    return inputs | {name: torch.cat([inputs[name], added.get(name, 0 * more)], 1) for name in by_token}


def log_probs(model, inputs, ids, banned=()):
    """[ids], after those inputs."""
    logits = model(**followed_by(inputs, ids), use_cache=False).logits[0, -len(ids) - 1 : -1]
    logits = logits.index_fill(1, torch.tensor(banned, dtype=torch.long), -torch.inf)
    return logits.log_softmax(-1)[torch.arange(len(ids)), ids]


def reply_log_probs(model, processor, prompt, reply, images):
    ids = processor.tokenizer.encode(f"{reply['content']}<|im_end|>", add_special_tokens=False)
    return log_probs(model, inputs_of(processor, prompt, images, is_prompt=True), ids)


def sft_loss(model, processor, rows=CHATS):
    every = [
        reply_log_probs(model, processor, row["messages"][:-1], row["messages"][-1], row["images"]) for row in rows
    ]
    return -torch.cat(every).mean()


def assert_one_step_is_plain(path, out, trains_vision):
    model = load(path)
    tower = set(model.base_model.parameters()) - set(model.get_decoder().parameters())
    for weight in () if trains_vision else tower:
        weight.requires_grad_(False)
    expected = plain.Trained(model)
    loss = sft_loss(model, processor_of(path))
    (found,) = running.metrics(out)
    assert found["train/loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert found["train/grad_norm"] == pytest.approx(expected.step(loss), rel=1e-4)

    exported = load(out / "final").state_dict()
    for part in (tower, set(model.parameters()) - tower):
        reached = {
            name: weight for name, weight in model.named_parameters() if weight in part and weight.grad is not None
        }
        error = math.hypot(*((exported[name] - weight).norm().item() for name, weight in reached.items()))
        change = math.hypot(*((expected.start[name] - weight).norm().item() for name, weight in reached.items()))
        assert error <= 1e-3 * change
        assert bool(change) == (trains_vision or part is not tower)
    frozen = (name for name, weight in model.named_parameters() if not weight.requires_grad)
    assert all(exported[name].equal(expected.start[name]) for name in frozen)
