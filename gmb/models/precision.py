"""Mixed precision in PyTorch, on devices that support it natively."""

import torch


def select_autocast_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    capabilities = torch.cpu.get_capabilities()
    return torch.bfloat16 if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else torch.float32


def enable_autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    # No cache of cast weights: a CUDA graph cannot record it, and each weight is used once.
    is_mixed = dtype != torch.float32
    if device.type == "cuda" and not is_mixed:
        torch.backends.cudnn.allow_tf32 = False  # TF32 convolutions have only a 10-bit mantissa
    return torch.autocast(device.type, dtype if is_mixed else None, enabled=is_mixed, cache_enabled=False)
