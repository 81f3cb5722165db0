"""Adapters as other tools save them, through peft itself."""

import torch
from peft import IA3Config, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

ALL = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
# These go on training as they are.
PLAIN = {
    "trl": LoraConfig(**ALL, lora_dropout=0.05),
    "two layers": LoraConfig(r=2, lora_alpha=5, target_modules=["q_proj", "v_proj"], layers_to_transform=[1]),
    "rslora": LoraConfig(**ALL, use_rslora=True),
    "token rows": LoraConfig(**ALL, trainable_token_indices=[4, 3]),
}
# These are merged first.
OTHERS = {
    "dora": LoraConfig(**ALL, use_dora=True),
    "ranks by layer": LoraConfig(**ALL, rank_pattern={"q_proj": 2}, alpha_pattern={"v_proj": 1}),
    "pissa": LoraConfig(**ALL, init_lora_weights="pissa"),
    "on the head": LoraConfig(r=2, target_modules=["q_proj", "lm_head"]),
    "on the embedding": LoraConfig(r=2, target_modules=["embed_tokens"]),
    "resized": LoraConfig(**ALL, modules_to_save=["embed_tokens", "lm_head"]),
    "ia3": IA3Config(task_type="CAUSAL_LM"),
}


def save(folder, base, kind):
    """Returns the adapted model, which has been moved away from its base."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base)
    if kind == "resized":
        tokenizer = AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens(["<x>", "<y>"], special_tokens=True)
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = get_peft_model(model, (PLAIN | OTHERS)[kind])
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    adapted.save_pretrained(folder)
    return adapted.eval()
