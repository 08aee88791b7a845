"""Tiny random models of many families from transformers."""

import transformers as hf

SIZES = {
    "vocab_size": 40,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
TEXT = SIZES | {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "initializer_range": 0.2}
GROUPED = {"num_key_value_heads": 1, "head_dim": 8}
SEQ2SEQ = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 24}
SEQ2SEQ |= {"encoder_ffn_dim": 24, "decoder_start_token_id": 2, "init_std": 0.2}
WAVES = {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 4)}
WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
PATCHES = {"image_size": 8, "patch_size": 2}

ENCODERS = {
    "albert": {"embedding_size": 8},
    "bert": {},
    "big_bird": {"attention_type": "original_full"},
    "convbert": {"embedding_size": 16, "conv_kernel_size": 3},
    "deberta-v2": {},
    "distilbert": {"hidden_dim": 24},
    "electra": {"embedding_size": 8},
    "longformer": {"attention_window": 8},
    "mobilebert": {"embedding_size": 8, "intra_bottleneck_size": 8, "true_hidden_size": 8},
    "modernbert": {"cls_token_id": 0, "sep_token_id": 2},
    "mpnet": {},
    "nystromformer": {"conv_kernel_size": 3},
    "roberta": {},
    "squeezebert": {"embedding_size": 16},
    "xlnet": {"d_head": 8, "d_inner": 24},
}
DECODERS = {
    "bloom": {},
    "falcon": {},
    "gemma2": GROUPED,
    "gpt2": {},
    "gpt_neox": {},
    "llama": GROUPED,
    "mamba": {"state_size": 4},
    "mixtral": GROUPED | {"num_local_experts": 3},
    "opt": {"ffn_dim": 24, "word_embed_proj_dim": 16},
    "qwen3": GROUPED,
}
ENCODER_DECODERS = {
    "bart": SEQ2SEQ,
    "led": SEQ2SEQ | {"attention_window": 8, "max_encoder_position_embeddings": 64},
    "m2m_100": SEQ2SEQ,
    "pegasus_x": SEQ2SEQ | {"block_size": 8, "num_global_tokens": 3},
    "t5": {"d_kv": 8, "d_ff": 24, "num_decoder_layers": 1},
}
AUDIO = {
    "data2vec-audio": WAVES | {"conv_pos_kernel_size": 3},
    "hubert": WAVES,
    "wav2vec2": WAVES,
    "wav2vec2-conformer": WAVES | {"conv_depthwise_kernel_size": 3},
    "wavlm": WAVES,
}
VISION = {
    "beit": PATCHES,
    "convnext": {"hidden_sizes": [6, 8], "depths": [1, 1], "num_stages": 2, "patch_size": 2},
    "deit": PATCHES,
    "dinov2": PATCHES,
    "swin": PATCHES | {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2},
    "vit": PATCHES,
}
SETTINGS = ENCODERS | DECODERS | ENCODER_DECODERS | AUDIO | VISION


def tiny(family, **settings):
    """Return a model of the family with random weights, in eval mode."""
    common = {} if family == "swin" else TEXT
    config = hf.AutoConfig.for_model(family, **common | SETTINGS.get(family, {}) | settings)
    return hf.AutoModel.from_config(config).eval()
