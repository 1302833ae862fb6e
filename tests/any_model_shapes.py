"""A tiny config for any model type. Each key is set only where the type has it."""

from copy import deepcopy

from tests.tiny import VOCAB


def _all(value, names):
    return dict.fromkeys(names.split(), value)


TINY = {
    **_all(VOCAB, "vocab_size vocab_size_per_layer_input"),
    **_all(32, "hidden_size d_model n_embd embedding_size emb_dim word_embed_proj_dim embedding_dim lru_width"),
    **_all(48, "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_inner dff dim_ff"),
    **_all(48, "dense_intermediate_size intermediate_size_mlp prefix_dense_intermediate_size"),
    **_all(4, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"),
    **_all(4, "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads"),
    **_all(4, "attention_heads"),
    **_all(2, "num_key_value_heads"),
    **_all(8, "head_dim kv_channels dim_head hidden_size_per_layer_input"),
    **_all(128, "max_position_embeddings n_positions max_seq_len"),
    **_all(7, "sliding_window window_size attention_window_size"),
    **_all(4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_all(2, "num_experts_per_tok moe_topk moe_k top_k_experts"),
    **_all(16, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"),
    **_all(1, "n_group topk_group first_k_dense_replace num_dense_layers"),
    **_all(16, "q_lora_rank kv_lora_rank"),
    **_all(8, "qk_rope_head_dim qk_nope_head_dim v_head_dim"),
    **_all(8, "mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim mamba_d_state ssm_state_size state_size"),
    **_all(8, "mamba_chunk_size chunk_size linear_key_head_dim linear_value_head_dim linear_head_dim"),
    **_all(2, "linear_num_key_heads linear_num_value_heads linear_num_heads n_groups"),
    **_all(2, "index_n_heads"),
    **_all(16, "index_head_dim"),
    **_all(4, "rotary_dim"),
    "is_decoder": True,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
TINY_TOWER = TINY | _all(1, "depth num_hidden_layers") | _all(32, "embed_dim out_hidden_size output_proj_dims")
LATENT = {"num_key_value_heads": 4}
CHANGES = {
    "gemma2": {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "gemma3": {"image_token_index": 300},
    "gemma4_text": {"global_head_dim": 16, "final_logit_softcapping": 3.0, "num_kv_shared_layers": 2}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "granite": {"logits_scaling": 0.5, "attention_multiplier": 0.3},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 2]}}
    },
    "dbrx": {
        "attn_config": {"rope_theta": 100.0, "clip_qkv": 8.0, "kv_n_heads": 2},
        "ffn_config": {"ffn_hidden_size": 32, "hidden_size": 32},
    },
    "dots1": {"n_shared_experts": 1},
    "emu3": {"vocabulary_map": {"<image>": 3}},
    "bamba": {"attn_layer_indices": [1]},
    "falcon_h1": {"mamba_d_ssm": 64},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": _all(2, "indexer_n_heads indexer_compress_ratio")
    | {"indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 8},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"], "feed_forward_size": 48},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "youtu": {"pad_token_id": None},  # `from_pretrained` would zero that row of the head
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 0, "num_hidden_layers": 6},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(model_type, **changes):
    from transformers import CONFIG_MAPPING

    config_class = CONFIG_MAPPING[model_type]
    return config_class(**deepcopy(_tiny_values(config_class, TINY) | CHANGES.get(model_type, {}) | changes))


def _tiny_values(config_class, tiny):
    fields = config_class.__dataclass_fields__
    values = {key: value for key, value in tiny.items() if key in fields}
    if "kv_lora_rank" in values:
        values |= LATENT
    if config_class.sub_configs:
        default = config_class()
        for name in config_class.sub_configs:
            part = getattr(default, name)
            if part is not None:
                is_text = part is default.get_text_config()
                values[name] = _tiny_values(type(part), TINY if is_text else TINY_TOWER)
                values[name] |= CHANGES.get(part.model_type, {}) | {"model_type": part.model_type}
    return values
