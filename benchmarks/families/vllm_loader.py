"""Have vLLM build each model and load its weights, on a CPU. Nothing is computed.

Run by a Python that has vLLM. It reads folders from its input, one to a line, and answers each with
`verdict: ` and the fault, if any. After a tab, a line may name a file in which to save the experts
as vLLM holds them. Only the choice of kernels is replaced.
"""

import os
import re
import sys
import tempfile
import traceback
from pathlib import Path
from unittest.mock import MagicMock

# vLLM fills these in itself where a checkpoint has none.
DEFAULTED = re.compile(r"([qkv]|prob|input_global)_scale|zero_point|g_idx|weight_shape")
UNSET = 0x55


def without_kernels():
    import torch
    from vllm.model_executor.layers.attention.mla_attention import MLACommonBaseImpl
    from vllm.model_executor.layers.fused_moe import config as moe_config
    from vllm.model_executor.layers.fused_moe.oracle import fp8 as fp8_moe
    from vllm.model_executor.layers.fused_moe.oracle import nvfp4
    from vllm.model_executor.layers.quantization import fp8
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
        compressed_tensors_moe_w4a4_nvfp4,  # noqa: F401
        compressed_tensors_moe_w8a8_fp8,  # noqa: F401
    )
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
        compressed_tensors_moe_wna16 as wna16,
    )
    from vllm.model_executor.models import registry
    from vllm.platforms.cpu import CpuPlatform
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    backends = {
        "select_wna16_moe_backend": wna16.WNA16MoEBackend.MARLIN,
        "select_fp8_moe_backend": fp8_moe.Fp8MoeBackend.TRITON,
        "select_nvfp4_moe_backend": nvfp4.NvFp4MoeBackend.MARLIN,
    }
    for name, module in list(sys.modules.items()):
        for chooser in dir(module) if name.startswith(fp8.__package__) else ():
            if re.fullmatch(r"(init|choose)_\w+_kernel", chooser):
                setattr(module, chooser, MagicMock(return_value=MagicMock(__name__="none")))
            elif chooser in backends:
                setattr(module, chooser, MagicMock(return_value=(backends[chooser], MagicMock())))
    compressed_tensors.CompressedTensorsConfig._check_scheme_supported = MagicMock()
    registry._run_in_subprocess = lambda inspect: inspect()
    # Experts without a gate, and sparse attention, are refused where there is no GPU kernel.
    moe_config.current_platform = MagicMock(wraps=moe_config.current_platform, is_xpu=lambda: True)
    attention = CpuPlatform.get_attn_backend_cls

    def dense_attention(backend, attn_selector_config, **options):
        return attention(backend, attn_selector_config._replace(use_sparse=False), **options)

    def configure(config):
        config.compilation_config.mode = 0
        config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"

    MLACommonBaseImpl.is_sparse = True
    torch.ops._C.gelu_new = None
    CpuPlatform.get_attn_backend_cls = staticmethod(dense_attention)
    CpuPlatform.check_and_update_config = staticmethod(configure)


def load(rendezvous, folder, experts_file=None):
    import torch
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader, utils
    from vllm.utils.torch_utils import set_default_torch_dtype

    sees = "vision_config" in (folder / "config.json").read_text(encoding="utf-8")
    limits = {"image": 1, "video": 0, "audio": 0}
    config = EngineArgs(
        str(folder),
        max_model_len=128,
        enforce_eager=True,
        limit_mm_per_prompt=limits if sees else {},
    ).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        if not torch.distributed.is_initialized():
            distributed.init_distributed_environment(1, 0, rendezvous, 0, "gloo")
        distributed.destroy_model_parallel()
        distributed.ensure_model_parallel_initialized(1, 1)
        model = utils.initialize_model(vllm_config=config, model_config=config.model_config)
        wanted = {
            name: parameter.data.view(-1).view(torch.uint8).fill_(UNSET)
            for name, parameter in model.named_parameters()
            if parameter.numel() and not parameter.is_meta and parameter.is_contiguous()
            if not DEFAULTED.search(name)
        }
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    for name, parameter in model.named_parameters():
        if name in wanted and parameter.data_ptr() == wanted[name].data_ptr():
            # One matrix of one expert is the least that could have been passed over.
            pieces = wanted[name].chunk(2 * len(parameter) if parameter.ndim == 3 else 1)
            if any((piece == UNSET).all() for piece in pieces):
                raise ValueError(f"{name} was not filled")
    if experts_file:
        torch.save({n: p.data for n, p in model.named_parameters() if p.ndim == 3}, experts_file)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_CACHE_ROOT=scratch, HF_HUB_OFFLINE="1")
        os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
        os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_LOGGING_LEVEL="CRITICAL")
        # Only a server needs these.
        sys.modules.update(dict.fromkeys(["xgrammar", "outlines_core"], MagicMock()))
        import vllm

        without_kernels()
        print(f"verdict: {vllm.__version__}", flush=True)
        for line in sys.stdin:
            try:
                fault = load(f"file://{scratch}/rendezvous", *map(Path, line.strip().split("\t")))
            except Exception as error:
                traceback.print_exc()
                fault = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            print(f"verdict: {fault or ''}", flush=True)


if __name__ == "__main__":
    main()
