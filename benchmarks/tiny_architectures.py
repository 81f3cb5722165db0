"""A tiny random model of every causal-LM and image-text-to-text architecture in the installed transformers.

Nothing here uses dsrlhf, so a saved model that fails in our trainer points at the trainer.
"""

import copy
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as IMAGE_TEXT

MODEL_TYPES: list[str] = sorted({*CAUSAL, *IMAGE_TEXT})
VOCABULARY = 320
FIRST_SPECIAL_ID = 310
MAX_PARAMETERS = 3_000_000

# The ceiling of each size. They agree with each other (64 wide = 4 heads of 16), because configs check that.
NAMES_BY_CEILING = {
    1: "n_group topk_group num_expert_group n_groups n_input_layers n_output_layers",
    2: """num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts num_key_value_heads index_topk_blocks
        swa_num_key_value_heads zero_expert_num o_groups heads_per_ngram split_ngram_parts depth layers
        num_global_layers resampler_depth encoder_layers num_encoder_layers num_decoder_layers linear_num_key_heads
        decoder_num_layers conf_num_hidden_layers n_recurrent_layers""",
    4: """num_attention_heads attention_heads n_head n_heads num_heads num_kv_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads
        num_sliding_attention_heads linear_num_heads linear_num_value_heads resampler_n_heads num_query_groups
        conf_num_attention_heads num_attention_heads_per_layer num_experts num_local_experts n_routed_experts
        moe_num_experts index_kpool index_compression""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads n_mamba_heads mamba_dt_rank
        time_step_rank index_block_size index_num_local_tokens num_filters""",
    # With few indexer heads many scores are exactly 0, and top-k breaks such ties by the length of the input.
    16: """head_dim d_head d_kv dim_head kv_channels qk_head_dim v_head_dim swa_head_dim linear_head_dim index_head_dim
        linear_key_head_dim linear_value_head_dim indexer_head_dim resampler_head_dim attention_head_size
        query_pre_attn_scalar mamba_d_head mamba_head_dim mamba_headdim mamba_d_state ssm_state_size state_size
        chunk_size mamba_chunk_size sliding_window sliding_window_size attention_chunk_size attention_window_size
        window_size index_topk indexer_budget kv_lora_rank q_lora_rank o_lora_rank adapter_rank hc_lowrank laurel_rank
        loop_gate_rank hidden_size_per_layer_input router_hidden_size index_n_heads indexer_n_heads
        local_attention_window_len local_attn_chunk_length""",
    32: """moe_intermediate_size expert_ffn_hidden_size moe_hidden_size shared_expert_intermediate_size local_attention
        moe_shared_expert_intermediate_size shared_experts_intermediate_size shared_intermediate_size share_expert_dim
        base_channels latent_channels""",
    64: """hidden_size d_model n_embd emb_dim embed_dim embedding_dim embedding_size word_embed_proj_dim lru_width
        attention_hidden_size input_embedding_size output_embedding_size out_hidden_size output_dim projection_dim
        text_hidden_size vision_hidden_size vision_output_dim projector_input_dim projector_output_dim output_channels
        projector_hidden_size projection_hidden_dim projection_hidden_size encoder_hidden_size decoder_hidden_size
        ple_embed_dim adapter_in_dim adapter_out_dim adapter_input_size merged_hidden_size image_token_embed_dim
        pronunciation_embed_dim shape_embed_dim input_size codebook_size num_embeddings hidden_size_global
        position_embedding_size downsample_hidden_size subpatch_hidden_size codebook_dim nemo_conv_channels
        ext_pw_out_channel depthwise_separable_out_channel downsample_channels""",
    128: """intermediate_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size d_ff d_inner
        mlp_only_intermediate_size alignment_intermediate_size projection_intermediate_size dff dim_ff ffn_dim mlp_dim
        decoder_ffn_dim encoder_ffn_dim ffn_hidden_size feed_forward_size mamba_d_ssm decoder_intermediate_size""",
    VOCABULARY: """vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size shape_vocab_size
        pronunciation_vocab_size ngram_vocab_size_base encoder_hash_byte_group_vocab""",
}
CEILINGS = {name: ceiling for ceiling, names in NAMES_BY_CEILING.items() for name in names.split()}
DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers num_blocks".split()
LAYER_NUMBER_LISTS = """full_attn_idxs hybrid_layer_ids moe_layers mlp_only_layers cross_attention_layers index_layers
    rope_scaling_layers local_layer_ids""".split()
# Latent attention needs these pairs equal, and the default config shows where.
STAY_EQUAL = {"num_key_value_heads": "num_attention_heads", "head_dim": "qk_rope_head_dim"}
LEADING_DENSE_COUNTS = "first_k_dense_replace num_dense_layers num_dense_blocks".split()
INITIAL_SCALES = "initializer_range init_std".split()
TEXT_IDS = {"bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 2, "pad_index": 2}

# Settings that the rules cannot find, by the model type of the config or sub-config that takes them.
EXCEPTIONS: dict[str, dict[str, Any]] = {
    # The default has fewer kinds of layer than the released models, or spaces them by a period that is too long.
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "qwen4_exp_text qwen4_moe_text": {"ple_layer_ids": [1], "number_of_conv_states": 3},
    "gemma4_text gemma4_unified_text": {"global_head_dim": 32},
    "gemma3n_text gemma4_text gemma4_unified_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
    },
    "gemma3n_text": {"intermediate_size": 128, "activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0]},
    "zamba zamba2": {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2},
    "kolibri1_1": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention"] + ["indexed_attention"] * 3,
        "index_layers": [1, 3],
        "kv_source_layers": [0, 1, 1, 3],
        "mlp_only_layers": [0],
        "index_num_heads": 2,
    },
    "minicpm3": {"scale_emb": 1, "dim_model_base": 64},  # or it always samples the same reply
    "dory": {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "glm_moe_dsa": {"indexer_types": ["full", "shared"]},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"],
        "mlp_layer_types": ["dense", "sparse"],
        "index_n_heads": 2,
    },
    "inkling2_loop_text": {"loop_layer_index_start": 1, "loop_layer_index_end": 2},
    "inkling2_text inkling2_loop_text": {"n_layers_per_attn_res_block": 1},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16}},
    # The default leaves out a setting that the model needs.
    "chameleon emu3": {"vocabulary_map": {"<image>": 318, "<|extra_200|>": 319}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "deepseek_v2 deepseek_ocr2_text dots1": {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32, "global_head_dim": 32},
    "granite4_vision": {"deepstack_layer_map": [[0, 0]], "downsample_rate": "1/2", "spatial_target_layers": [1]},
    "hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl_text ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 16,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "step3p5": {"sliding_window": 16},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    # Sizes that have to fit other sizes.
    "dots3_note_text": {
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
        "swa_kv_lora_rank": 32,
        "swa_q_lora_rank": 32,
        "swa_head_dim": 24,
        "swa_qk_nope_head_dim": 16,
        "swa_v_head_dim": 16,
    },
    "falcon_h1": {"mamba_d_head": 16},
    "hrm_text": {"num_layers_per_stack": None},
    "apertus1p5_vision_tokenizer chameleon_vqgan emu3_vqgan janus_vqgan": {"channel_multiplier": [1, 1]},
    "apertus1p5": {"image_token_offset": 320, "audio_token_offset": 384},
    "apertus1p5_text": {"vocab_size": 448, "output_vocab_size": 320},
    "blt blt_patcher blt_local_encoder blt_local_decoder": {"vocab_size": VOCABULARY},
    "mamba2": {"num_heads": 8},
    "molmo2_adapter molmo3_adapter": {"vision_feature_layer": [1, 0]},
    "muse_spark_audio": {"hidden_sizes": [16] * 4},
    "reformer": {"axial_pos_embds_dim": (32, 32)},
    "xlstm": {"qk_dim_factor": 1.0},
    "zamba2": {"hybrid_layer_ids": [1, 3], "attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    # The cache cannot be built (blt), or is changed in place, which breaks the backward pass.
    "blt rwkv xlstm": {"use_cache": False},
}
# How multimodal rotary embeddings divide their frequencies among time, height and width.
ROTARY_SECTIONS = {
    """cosmos3_edge_text ernie4_5_vl_moe_text glm4v_text glm_ocr_text hunyuan_vl_text paddleocr_vl_text
        qwen2_5_omni_text qwen2_5_vl_text qwen2_vl_text""": [3, 3, 2],
    "glm4v_moe_text hy_v4_vl_text": [2, 1, 1],
}


def auto_class(model_type: str) -> Any:
    """The class that loads the whole of a checkpoint of this type."""
    if model_type in IMAGE_TEXT and CONFIG_MAPPING[model_type].sub_configs:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM if model_type in CAUSAL else AutoModelForImageTextToText


def tiny_config(model_type: str) -> Any:
    """The default config of this type, shrunk."""
    return shrink(CONFIG_MAPPING[model_type](), special_ids={})


def shrink(config: Any, special_ids: dict[int, int]) -> Any:
    """A small copy of a config. `special_ids` maps old ids to new, so that sub-configs agree with their parent."""
    defaults = config.to_dict()
    settings = config.to_dict()
    settings.pop("model_type", None)
    # The config derives these again from the new layers.
    settings.pop("per_layer_config", None)
    settings.pop("kv_source_layers", None)
    drop_layers(settings)
    for name, value in settings.items():
        original = vars(config).get(name)
        if isinstance(original, PreTrainedConfig):
            settings[name] = shrink(original, special_ids)
        else:
            settings[name] = shrink_value(name, value, special_ids)
    for follower, leader in STAY_EQUAL.items():
        if defaults.get(follower) and defaults[follower] == defaults.get(leader):
            settings[follower] = settings[leader]
    for model_types, changes in EXCEPTIONS.items():
        if config.model_type in model_types.split():
            settings.update(copy.deepcopy(changes))
    for model_types, sections in ROTARY_SECTIONS.items():
        if config.model_type in model_types.split():
            settings["rope_parameters"]["mrope_section"] = list(sections)
    return type(config)(**settings)


def shrink_value(name: str, value: Any, special_ids: dict[int, int]) -> Any:
    if name in TEXT_IDS:
        return TEXT_IDS[name]
    if name in INITIAL_SCALES:
        # At the usual 0.02 so narrow a model is nearly uniform, and a wrong mask would barely show.
        return 0.1
    if name == "is_decoder":
        return True
    if isinstance(value, list | tuple):
        return type(value)(shrink_value(name, item, special_ids) for item in value)
    if type(value) is not int:
        return value
    is_token = name.endswith(("_token_id", "_token_ids", "_token_index"))
    if is_token or (name.endswith("_id") and value >= FIRST_SPECIAL_ID):
        # Text never holds these ids, so it does no harm that an eleventh one repeats the first.
        return special_ids.setdefault(value, FIRST_SPECIAL_ID + len(special_ids) % (VOCABULARY - FIRST_SPECIAL_ID))
    if name == "max_position_embeddings":
        return max(value, 256)
    return min(value, CEILINGS.get(name, value))


def drop_layers(settings: dict[str, Any]) -> None:
    """Keep the first layer of each kind, where a kind is what all the per-layer lists say of a layer."""
    depth_names = [name for name in DEPTHS if isinstance(settings.get(name), int)]
    if not depth_names:
        return
    depth = settings[depth_names[0]]
    if depth <= 2:
        return
    numbered = [name for name in LAYER_NUMBER_LISTS if settings.get(name)]
    lists = [name for name, value in settings.items() if isinstance(value, list) and len(value) == depth]
    per_layer = [name for name in lists if name not in numbered]
    dense = {name: settings[name] for name in LEADING_DENSE_COUNTS if settings.get(name)}
    first_of_kind: dict[str, int] = {}
    for layer in range(depth):
        kind = [settings[name][layer] for name in per_layer] + [layer in settings[name] for name in numbered]
        kind += [layer < count for count in dense.values()]
        first_of_kind.setdefault(str(kind), layer)
    kept = list(first_of_kind.values())
    if len(kept) == 1:
        kept = [0, 1]
    for name in depth_names:
        settings[name] = len(kept)
    for name in per_layer:
        settings[name] = [settings[name][layer] for layer in kept]
    for name in numbered:
        settings[name] = [new for new, old in enumerate(kept) if old in settings[name]]
    for name, count in dense.items():
        settings[name] = sum(layer < count for layer in kept)


def save_tiny(model_type: str, folder: str | Path) -> str | None:
    """Save a tiny model. Return None if plain transformers can train it on text alone, or else why it cannot."""
    try:
        return build_and_check(model_type, Path(folder))
    except Exception as error:
        message = " ".join(str(error).split())
        return f"{type(error).__name__}: {message[:200]}"


def build_and_check(model_type: str, folder: Path) -> str | None:
    loader = auto_class(model_type)
    config = tiny_config(model_type)
    if config.is_encoder_decoder and loader is AutoModelForImageTextToText:
        return "an encoder-decoder model"
    with torch.device("meta"):
        # Building a model can change its config, so this one gets its own.
        outline = loader.from_config(tiny_config(model_type))
    if outline.num_parameters() > MAX_PARAMETERS:
        return f"too large: {outline.num_parameters():,} parameters"
    torch.manual_seed(0)
    built = loader.from_config(config, dtype=torch.float32).eval()
    for name, weight in built.named_parameters():
        if "router" in name and weight.ndim == 2 and not weight.any():  # a CPU and a GPU break its ties differently
            torch.nn.init.normal_(weight, std=0.1)
    built.save_pretrained(folder)
    loaded, report = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if report["missing_keys"]:
        return f"reloading misses weights, such as {min(report['missing_keys'])}"
    return why_untrainable(built, loaded.eval())


def why_untrainable(built: Any, loaded: Any) -> str | None:
    ids = torch.randint(3, 300, (1, 60), generator=torch.Generator().manual_seed(0))
    logits = loaded(input_ids=ids).logits
    if logits.shape[:-1] != ids.shape or logits.shape[-1] < VOCABULARY:
        return f"the logits have the shape {list(logits.shape)}"
    if not logits.isfinite().all():
        return "the logits are not finite"
    if not torch.equal(logits, loaded(input_ids=ids).logits):
        return "two forward passes differ"
    if not torch.allclose(logits, built(input_ids=ids).logits, atol=1e-5):
        return "saving and reloading changes the logits"
    gap = (logits[:, :37] - loaded(input_ids=ids[:, :37]).logits).abs().max()
    if gap > 1e-4 * logits.abs().max():
        return f"not causal: later tokens move a prefix's logits by {gap:.1e}"
    torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:]).backward()
    gradients = [weight.grad for weight in loaded.parameters() if weight.grad is not None]
    if not all(gradient.isfinite().all() for gradient in gradients):
        return "the gradients are not finite"
    return None
