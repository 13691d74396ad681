"""Min-max scales for a model that compressed-tensors has prepared, in old versions and new."""

import torch
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam


def set_scales(model):
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if name in ("input_scale", "k_scale", "v_scale", "q_scale"):
                parameter.data.fill_(0.02)
        if hasattr(module, "weight_scale"):
            _set_weight_scales(module)


def _set_weight_scales(module):
    weight, shape, overall = module.weight.data, module.weight_scale.shape, None
    if hasattr(module, "weight_g_idx"):
        order = torch.randperm(weight.shape[1]) % shape[1]
        module.weight_g_idx.data = order.int()
        weight = weight[:, order.argsort()]
    if hasattr(module, "weight_global_scale"):
        overall = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    groups = weight.reshape(*shape, -1)
    scale, zero = calculate_qparams(
        groups.amin(-1), groups.amax(-1), module.quantization_scheme.weights, global_scale=overall
    )
    module.weight_scale.data = scale.to(module.weight_scale.dtype)
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.data = zero.to(module.weight_zero_point.dtype)
