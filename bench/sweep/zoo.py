"""Real architectures from tiny configs. Each builder returns a model and a function from that model to a loss."""

from functools import partial

import diffusers
import timm
import torch
import torch.nn.functional as F
import transformers as hf

WIDTH, VOCABULARY = 32, 96
# Each config takes those of these settings that it knows.
SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "embedding_size", "word_embed_proj_dim"], WIDTH),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim", "hidden_dim"], 48),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "d_inner"], 16),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "n_layer", "n_layers", "num_decoder_layers"], 2),
    **dict.fromkeys(["encoder_layers", "decoder_layers", "num_key_value_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["num_attention_heads", "num_heads", "n_head", "n_heads", "num_experts", "num_local_experts"], 4),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads", "rotary_dim"], 4),
    **dict.fromkeys(["head_dim", "d_kv", "patch_size"], 8),
    **dict.fromkeys(["max_position_embeddings", "n_positions", "max_seq_len"], 64),
    **dict.fromkeys(["bos_token_id", "eos_token_id", "decoder_start_token_id", "cls_token_id", "sep_token_id"], 2),
    **{"pad_token_id": 1, "vocab_size": VOCABULARY, "image_size": 32},
}
AUDIO = {"conv_dim": (8, 8), "conv_stride": (4, 4), "conv_kernel": (8, 8), "num_conv_pos_embeddings": 16}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}


def small_config(name, **settings):
    known = vars(hf.AutoConfig.for_model(name))
    return hf.AutoConfig.for_model(name, **{key: SMALL[key] for key in SMALL.keys() & known} | settings)


def tokens(length=12):
    return torch.randint(3, VOCABULARY, (2, length))


def images(size=32):
    return torch.randn(2, 3, size, size)


def classes():
    return torch.randint(2, (2,))


def text_batch():
    return {"input_ids": tokens(), "labels": tokens()}


def transformer(head, batch, name, **settings):
    return getattr(hf, head).from_config(small_config(name, **settings)), lambda model: model(**batch()).loss


def family(head, batch, names, **special):
    settings = {name: {} for name in names.split()} | special
    return {f"transformers/{name}": partial(transformer, head, batch, name, **settings[name]) for name in settings}


def clip():
    towers = {f"{side}_config": small_config(f"clip_{side}_model").to_dict() for side in ("text", "vision")}
    model = hf.CLIPModel(hf.CLIPConfig(**towers, projection_dim=8))
    return model, lambda model: model(input_ids=tokens(), pixel_values=images(), return_loss=True).loss


def classifier(name, size=32, **settings):
    model = timm.create_model(name, num_classes=2, **settings)
    return model, lambda model: F.cross_entropy(model(images(size)), classes())


def denoiser(name, inputs, **settings):
    return getattr(diffusers, name)(**settings), lambda model: model(**inputs()).sample.square().mean()


def noisy(key="sample", **more):
    return lambda: {key: images(8), "timestep": torch.tensor([3, 7])} | {n: torch.randn(2, *more[n]) for n in more}


TRANSFORMERS = {
    **family(
        "AutoModelForCausalLM",
        text_batch,
        "gpt2 llama mistral mixtral qwen2 qwen3 qwen2_moe gemma gemma2 phi phi3 gpt_neox gptj opt bloom falcon mpt "
        "starcoder2 olmo2 cohere stablelm granite gpt_bigcode xglm mamba",
    ),
    **family(
        "AutoModelForMaskedLM",
        text_batch,
        "bert roberta albert electra distilbert deberta-v2 mpnet modernbert convbert roformer",
    ),
    **family(
        "AutoModelForSequenceClassification",
        lambda: {"input_ids": tokens(), "labels": classes()},
        "ernie",
        xlnet={"d_head": 8},
    ),
    **family(
        "AutoModelForSeq2SeqLM",
        text_batch,
        "bart marian pegasus",
        t5={"decoder_start_token_id": 0},
        switch_transformers={
            "decoder_start_token_id": 0,
            "num_sparse_encoder_layers": 1,
            "num_sparse_decoder_layers": 1,
        },
    ),
    **family(
        "AutoModelForImageClassification",
        lambda: {"pixel_values": images(), "labels": classes()},
        "vit beit dinov2",
        swin={"embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 2, "patch_size": 4},
        convnext=STAGES | {"num_stages": 2},
        resnet=STAGES,
    ),
    **family(
        "AutoModelForCTC",
        lambda: {"input_values": torch.randn(2, 600), "labels": tokens(4)},
        "",
        wav2vec2=AUDIO,
        hubert=AUDIO,
    ),
    **family(
        "AutoModelForSpeechSeq2Seq",
        lambda: {"input_features": torch.randn(2, 8, 16), "labels": tokens()},
        "",
        whisper={"num_mel_bins": 8, "max_source_positions": 8},
    ),
    "transformers/clip": clip,
}

PATCHES = {"img_size": 32, "patch_size": 8, "embed_dim": WIDTH, "depth": 2, "num_heads": 2}
TIMM = {
    f"timm/{name}": partial(classifier, name, **settings)
    for name, settings in {
        "vit_tiny_patch16_224": PATCHES,
        "deit_tiny_distilled_patch16_224": PATCHES,
        "beit_base_patch16_224": PATCHES,
        "cait_xxs24_224": PATCHES,
        "xcit_nano_12_p8_224": PATCHES,
        "eva02_tiny_patch14_224": PATCHES,
        "swin_tiny_patch4_window7_224": {"img_size": 32, "embed_dim": 8, "depths": (2, 2), "num_heads": (2, 2)},
        "densenet121": {"growth_rate": 4, "block_config": (2, 2)},
        "mobilenetv3_small_050": {},
        **{f"test_{name}": {} for name in ("resnet", "efficientnet", "byobnet", "convnext", "nfnet", "mambaout")},
    }.items()
}

BLOCKS = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 4}
CODEC = BLOCKS | {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
LAYERS = {"sample_size": 8, "in_channels": 3, "num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 8}
DIFFUSERS = {
    f"diffusers/{name}": partial(denoiser, name, inputs, **settings)
    for name, inputs, settings in [
        (
            "UNet2DModel",
            noisy(),
            BLOCKS
            | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D")}
            | {"up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
        ),
        (
            "UNet2DConditionModel",
            noisy(encoder_hidden_states=(4, 8)),
            BLOCKS
            | {"in_channels": 3, "cross_attention_dim": 8, "attention_head_dim": 2}
            | {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D")}
            | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")},
        ),
        ("AutoencoderKL", lambda: {"sample": images(8), "sample_posterior": True}, CODEC),
        ("VQModel", lambda: {"sample": images(8)}, CODEC),
        ("DiTTransformer2DModel", lambda: noisy("hidden_states")() | {"class_labels": classes()}, LAYERS),
        (
            "PixArtTransformer2DModel",
            noisy("hidden_states", encoder_hidden_states=(4, 8)),
            LAYERS | {"cross_attention_dim": 16, "caption_channels": 8},
        ),
        (
            "SD3Transformer2DModel",
            noisy("hidden_states", encoder_hidden_states=(4, 8), pooled_projections=(8,)),
            LAYERS | {"joint_attention_dim": 8, "caption_projection_dim": 16, "pooled_projection_dim": 8},
        ),
    ]
}

ARCHITECTURES = TRANSFORMERS | TIMM | DIFFUSERS
