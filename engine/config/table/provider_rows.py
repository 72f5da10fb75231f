"""The keywords and Megatron's flags that only a user's own provider reads."""

from pretrain_engine.config.table.rows import Reach, provider

_OF_A_MODEL = {
    "hybrid_layer_pattern": "**",
    "is_hybrid_model": True,
    "mamba_state_dim": 16,
    "mamba_head_dim": 8,
    "mamba_num_groups": 2,
    "mamba_num_heads": 4,
    "use_mamba_mem_eff_path": False,
    "heterogeneous_layers_config_path": None,  # a file's name
    "heterogeneous_layers_config_encoded_json": None,
    "encoder_num_layers": None,
    "decoder_num_layers": 2,
    "bert_binary_head": False,
    "enable_experimental": None,
}
_OF_A_DATASET = {
    "mmap_bin_files": False,
    "num_dataset_builder_threads": 2,
    "object_storage_cache_path": "cache",
    "mid_level_dataset_surplus": 0.1,
    "allow_ambiguous_pad_tokens": True,
    "dataloader_fast_cache_load": None,
    "dataloader_defer_npy_index_mmap": None,
    "fim_data": True,
    "fim_rate": 0.25,
    "fim_spm_rate": 0.25,
    "fim_fragment_rate": 0.25,
    "fim_split_sample": "<file>",
    "fim_no_prefix": "#",
    "fim_prefix_token": "<prefix>",
    "fim_middle_token": "<middle>",
    "fim_suffix_token": "<suffix>",
    "fim_pad_token": "<pad>",
    "fim_eod_token": "<end>",
    "mask_prob": 0.25,
    "short_seq_prob": 0.25,
    "vocab_extra_ids": 100,
}

ROWS = {"extra": provider({"my_weight": 0.5})} | {
    name: provider(reach=reach) if value is None else provider(value, reach=reach)
    for reach, flags in ((Reach.OWN_MODEL, _OF_A_MODEL), (Reach.OWN_DATA, _OF_A_DATASET))
    for name, value in flags.items()
}
