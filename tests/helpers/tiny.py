"""Tiny random models, tokenizers and data."""

import random

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

WORDS = "yes no the cat dog sat ran good bad red blue one two user assistant system User Assistant".split()
SPECIAL = ["<eos>", "<bos>", "<pad>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
VOCABULARY = 320
CHATML = (
    "{% if tools %}{{ tools | map(attribute='function.name') | join(' ') }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,  # large enough for a wrong mask or position to show
    "bos_token_id": 1,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_WINDOWED = {"sliding_window": 16, "head_dim": 8}  # longer than the start-up check's sequences
_EXPERTS = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LATENT = {
    **{"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
    **{"num_key_value_heads": 4, "first_k_dense_replace": 1},
}
FAMILIES = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
    "gpt2": {"resid_pdrop": 0.5, "embd_pdrop": 0.5, "attn_pdrop": 0.5},
    "mistral": _WINDOWED,
    "gemma2": _WINDOWED | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gemma3_text": _WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.5},
    "cohere": {"logit_scale": 0.25},
    "phi": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.5, "init_std": 0.15},
    "qwen3_moe": _EXPERTS,
    "mixtral": _EXPERTS,
    "deepseek_v3": _EXPERTS | _LATENT | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "num_hidden_layers": 3},
    "gpt_oss": _WINDOWED | _EXPERTS,
    "granitemoe": _EXPERTS,
    "llama4_text": {"attention_chunk_size": 16, "head_dim": 8, "num_local_experts": 2, "intermediate_size_mlp": 32},
    "bloom": {},
    "falcon": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
    "albert": {"embedding_size": 16, "pad_token_id": 2},  # runs one block several times
    "bert": {"pad_token_id": 2},
    "distilbert": {"hidden_dim": 48, "pad_token_id": 2},
    "roberta": {"pad_token_id": 2, "is_decoder": True},
}


def make_tokenizer(template=CHATML, pad="<pad>", adds=None, words=WORDS, special=SPECIAL):
    """Byte-level BPE. `adds` is what it wraps text in, such as "<bos> $A"."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([" ".join(words), *words], trainer)
    if adds:
        backend.post_processor = processors.TemplateProcessing(single=adds, special_tokens=[("<eos>", 0), ("<bos>", 1)])
    bos = "<bos>" if "<bos>" in special else None
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", bos_token=bos, pad_token=pad, chat_template=template
    )


def save_model(folder, family="llama", *, labels=None, tokenizer=None, seed=0, stops_early=False, **changes):
    """A language model, or with `labels` a classifier."""
    settings = _SIZES | FAMILIES.get(family, {}) | changes
    if labels:
        settings |= {"num_labels": labels, "pad_token_id": changes.get("pad_token_id", 2)}
    torch.manual_seed(seed)
    auto = AutoModelForSequenceClassification if labels else AutoModelForCausalLM
    model = auto.from_config(AutoConfig.for_model(family, **settings))
    if stops_early:
        # One token in eight ends a reply, so that lengths vary.
        model.generation_config.eos_token_id = [0, *range(20, 60)]
    model.save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return str(folder)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(WORDS[:13], k=count))


def write(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path)
    return str(path)


# Answers of very different lengths, in a number that two ranks cannot share evenly.
CHATS = [
    [user(words(3, 1)), assistant(words(1, 2))],
    [user(words(9, 3)), assistant(words(2, 4))],
    [user(words(2, 5)), assistant(words(30, 6))],
    [user(words(4, 7)), assistant(words(60, 8))],
    [user(words(2, 9)), assistant(words(3, 10)), user(words(5, 11)), assistant(words(4, 12))],
]
PAIRS = [
    {
        "prompt": [user(words(p, p))],
        "chosen": [assistant(words(c, 100 + p))],
        "rejected": [assistant(words(r, 200 + p))],
    }
    for p, c, r in [(1, 1, 2), (2, 30, 3), (3, 4, 60), (4, 5, 5), (9, 2, 8)]
]
PROMPTS = [[user(words(count, count))] for count in (1, 2, 4, 9, 30)]
