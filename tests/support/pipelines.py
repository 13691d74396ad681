"""Tiny diffusers pipelines with random weights, which run on embeddings and need no text."""

import diffusers
import torch

NAMES = ("flux", "sd3", "unet")


def _vae(channels):
    return diffusers.AutoencoderKL(
        block_out_channels=(4,),
        latent_channels=channels,
        norm_num_groups=1,
        sample_size=16,
        shift_factor=0.1,
    )


def _without_text(count):
    suffixes = ("", "_2", "_3")[:count]
    return {name + suffix: None for name in ("text_encoder", "tokenizer") for suffix in suffixes}


def _flux():
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=2,
        num_single_layers=1,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(8, 12, 12),
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.FluxPipeline(
        scheduler=scheduler, vae=_vae(1), transformer=transformer, **_without_text(2)
    )


def _sd3():
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=16,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=16,
        num_attention_heads=4,
        joint_attention_dim=32,
        caption_projection_dim=64,
        pooled_projection_dim=32,
        pos_embed_max_size=16,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.StableDiffusion3Pipeline(
        scheduler=scheduler, vae=_vae(4), transformer=transformer, **_without_text(3)
    )


def _unet():
    unet = diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=32,
    )
    return diffusers.StableDiffusionPipeline(
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        vae=_vae(4),
        unet=unet,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
        **_without_text(1),
    )


def build(name="flux"):
    torch.manual_seed(0)
    return {"flux": _flux, "sd3": _sd3, "unet": _unet}[name]()


def denoiser(pipeline):
    return pipeline.components.get("transformer") or pipeline.unet


def save(folder, name="flux", dtype=torch.float32, **options):
    """With a text encoder and tokenizer in each empty place, which the stock loader demands."""
    pipeline = build(name)
    for component in pipeline.components:
        if component.startswith(("text_encoder", "tokenizer")):
            pipeline.register_modules(**{component: _text_part(component)})
    pipeline.to(dtype).save_pretrained(folder, **options)
    (folder / "LICENSE.md").write_text("Terms of the tiny pipeline.")
    return folder


def _text_part(component):
    import transformers

    if component.startswith("tokenizer"):
        return transformers.CLIPTokenizer()
    config = transformers.CLIPTextConfig(
        vocab_size=8,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        bos_token_id=0,
        eos_token_id=2,
    )
    return transformers.CLIPTextModel(config)


def image(pipeline):
    seeded, dtype = torch.Generator().manual_seed(1), pipeline.vae.dtype
    inputs = {"prompt_embeds": torch.randn(1, 6, 32, generator=seeded).to(dtype)}
    if "transformer" in pipeline.components:
        inputs["pooled_prompt_embeds"] = torch.randn(1, 32, generator=seeded).to(dtype)
    pipeline.set_progress_bar_config(disable=True)
    options = {"height": 16, "width": 16, "num_inference_steps": 2, "guidance_scale": 1.0}
    return pipeline(**inputs, **options, generator=seeded, output_type="pt").images.float()
