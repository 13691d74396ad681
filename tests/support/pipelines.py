"""Tiny pipelines of the real classes, with random weights. K-quants fit their denoisers."""

import inspect

import diffusers
import torch
import transformers as tf

from support import tiny

NAMES = ("flux", "sd3", "qwen_image", "wan", "sdxl")
_TEXT = {"vocab_size": tiny.VOCABULARY}
_T5 = _TEXT | {"d_model": 256, "d_ff": 512, "d_kv": 32, "num_heads": 4, "num_layers": 2}
_T5 |= {"feed_forward_proj": "gated-gelu"}
_HEADS = {"attention_head_dim": 64, "num_attention_heads": 4}
_VIDEO = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1], "num_res_blocks": 1}
_VIDEO |= {"temperal_downsample": [False], "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}


def _vae(channels):
    return diffusers.AutoencoderKL(
        block_out_channels=(4,), latent_channels=channels, norm_num_groups=1, shift_factor=0.1
    )


def _clip(kind=tf.CLIPTextModelWithProjection):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "projection_dim": 32}
    sizes |= {
        "num_hidden_layers": 2,
        "num_attention_heads": 1,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return kind(tf.CLIPTextConfig(**_TEXT, **sizes))


def _with_tokenizers(*encoders):
    tokenizer = tiny.tokenizer()
    tokenizer.model_max_length = 77 if encoders[1:] else 1024
    parts = {}
    for suffix, encoder in zip(("", "_2", "_3"), encoders, strict=False):
        parts |= {f"text_encoder{suffix}": encoder, f"tokenizer{suffix}": tokenizer}
    return parts


def _flowing(kind, vae, encoders, **denoisers):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return kind(scheduler=scheduler, vae=vae, **_with_tokenizers(*encoders), **denoisers)


def _flux():
    transformer = diffusers.FluxTransformer2DModel(
        **_HEADS,
        in_channels=32,
        num_layers=1,
        num_single_layers=1,
        joint_attention_dim=256,
        pooled_projection_dim=32,
        axes_dims_rope=(8, 28, 28),
        guidance_embeds=True,
    )
    encoders = _clip(tf.CLIPTextModel), tf.T5EncoderModel(tf.T5Config(**_T5))
    return _flowing(diffusers.FluxPipeline, _vae(8), encoders, transformer=transformer)


def _sd3():
    transformer = diffusers.SD3Transformer2DModel(
        **_HEADS,
        sample_size=16,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        joint_attention_dim=256,
        caption_projection_dim=256,
        pooled_projection_dim=64,
        pos_embed_max_size=16,
        dual_attention_layers=(0,),
        qk_norm="rms_norm",
    )
    encoders = _clip(), _clip(), tf.T5EncoderModel(tf.T5Config(**_T5))
    return _flowing(diffusers.StableDiffusion3Pipeline, _vae(4), encoders, transformer=transformer)


def _qwen_image():
    transformer = diffusers.QwenImageTransformer2DModel(
        **_HEADS,
        in_channels=16,
        out_channels=4,
        num_layers=1,
        joint_attention_dim=256,
        axes_dims_rope=(8, 28, 28),
    )
    rope = {"rope_theta": 1e6, "rope_type": "default", "mrope_section": [8, 12, 12]}
    text = _TEXT | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_parameters": rope}
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = tf.Qwen2_5_VLConfig(text_config=text, vision_config=tower | {"out_hidden_size": 256})
    encoder = tf.Qwen2_5_VLForConditionalGeneration(config)
    vae = diffusers.AutoencoderKLQwenImage(**_VIDEO)
    return _flowing(diffusers.QwenImagePipeline, vae, [encoder], transformer=transformer)


def _wan():
    """With the two denoisers of Wan 2.2."""
    sizes = _HEADS | {"in_channels": 4, "out_channels": 4, "text_dim": 256, "ffn_dim": 256}
    first, second = (diffusers.WanTransformer3DModel(**sizes, num_layers=1) for _ in range(2))
    vae = diffusers.AutoencoderKLWan(**_VIDEO, scale_factor_spatial=2, scale_factor_temporal=1)
    encoders = [tf.UMT5EncoderModel(tf.UMT5Config(**_T5))]
    denoisers = {"transformer": first, "transformer_2": second, "boundary_ratio": 0.6}
    return _flowing(diffusers.WanPipeline, vae, encoders, **denoisers)


def _sdxl():
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 256),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        cross_attention_dim=64,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=16,
        projection_class_embeddings_input_dim=128,
        sample_size=16,
    )
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = _with_tokenizers(_clip(tf.CLIPTextModel), _clip())
    return diffusers.StableDiffusionXLPipeline(scheduler=scheduler, vae=_vae(4), unet=unet, **parts)


def build(name="flux"):
    torch.manual_seed(0)
    makers = (_flux, _sd3, _qwen_image, _wan, _sdxl)
    pipeline = dict(zip(NAMES, makers, strict=True))[name]()
    # Fresh norms and biases are all ones or zeros, which would hide a lost one.
    for vector in (own for own in denoiser(pipeline).parameters() if own.ndim == 1):
        vector.data += 0.05 * torch.randn_like(vector)
    return pipeline


def denoiser(pipeline):
    return pipeline.components.get("transformer") or pipeline.unet


def save(folder, name="flux", dtype=torch.float32, **options):
    build(name).to(dtype).save_pretrained(folder, **options)
    (folder / "LICENSE.md").write_text("Terms of the tiny pipeline.")
    return folder


def load(folder, dtype=torch.float32, **options):
    return diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtype, **options)


def image(pipeline):
    """A picture, or a clip of three frames, at one seed."""
    pipeline.set_progress_bar_config(disable=True)
    taken = inspect.signature(pipeline.__call__).parameters
    options = {"height": 16, "width": 16, "num_inference_steps": 2}
    options |= {k: v for k, v in {"num_frames": 3, "max_sequence_length": 32}.items() if k in taken}
    seeded = torch.Generator().manual_seed(1)
    return pipeline("A kiln", **options, generator=seeded, output_type="pt")[0].float()


def distance(found, expected):
    """Relative to how much the expected picture varies."""
    return ((found - expected).norm() / (expected - expected.mean()).norm()).item()


def small_flux():
    torch.manual_seed(0)
    sizes = {"attention_head_dim": 32, "num_attention_heads": 2, "axes_dims_rope": (8, 12, 12)}
    sizes |= {"joint_attention_dim": 32, "pooled_projection_dim": 32}
    return diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=2, num_single_layers=1, **sizes
    )


def small_unet():
    torch.manual_seed(0)
    return diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=32,
    )
