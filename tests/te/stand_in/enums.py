"""The enums of TE's extension, by the names in its `pybind_helper.h` and `pybind.cpp`."""

from enum import IntEnum

import torch

_LAYOUTS = """
    SB3HD SBH3D SBHD_SB2HD SBHD_SBH2D SBHD_SBHD_SBHD BS3HD BSH3D BSHD_BS2HD BSHD_BSH2D BSHD_BSHD_BSHD T3HD TH3D
    THD_T2HD THD_TH2D THD_THD_THD SBHD_BSHD_BSHD BSHD_SBHD_SBHD THD_BSHD_BSHD THD_SBHD_SBHD BHSD_BHSD_BHSD
    Paged_KV_BSHD_BSHD_BSHD Paged_KV_BSHD_SBHD_SBHD Paged_KV_SBHD_BSHD_BSHD Paged_KV_SBHD_SBHD_SBHD
    Paged_KV_THD_BSHD_BSHD Paged_KV_THD_SBHD_SBHD
"""
_PREFIXED = {
    "NVTE_Bias_Type": "NO_BIAS PRE_SCALE_BIAS POST_SCALE_BIAS ALIBI",
    "NVTE_Mask_Type": """
        NO_MASK PADDING_MASK CAUSAL_MASK PADDING_CAUSAL_MASK CAUSAL_BOTTOM_RIGHT_MASK PADDING_CAUSAL_BOTTOM_RIGHT_MASK
    """,
    "NVTE_Softmax_Type": "VANILLA_SOFTMAX OFF_BY_ONE_SOFTMAX LEARNABLE_SOFTMAX",
    "NVTE_QKV_Format": "BSHD SBHD THD SBHD_2BSHD BSHD_2SBHD THD_2BSHD THD_2SBHD BHSD QKV_Format_NOT_SET",
    "NVTE_QKV_Layout": _LAYOUTS,
    "NVTE_Fused_Attn_Backend": "No_Backend F16_arbitrary_seqlen FP8",
}
_PLAIN = {
    "DType": "kByte kInt32 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2 kFloat4E2M1",
    "NVTERoutingMapFormat": "BYTEMAP BITMAP_U8",
    "CommOverlapType": "RS AG",
    "FP8FwdTensors": " ".join(f"GEMM{n}_{role}" for n in (1, 2, 3) for role in ("INPUT", "WEIGHT", "OUTPUT")),
    "FP8BwdTensors": " ".join(f"GRAD_{role}{n}" for n in (1, 2, 3) for role in ("OUTPUT", "INPUT")),
}

ENUMS = {name: IntEnum(name, members.split(), start=0) for name, members in _PLAIN.items()}
for name, members in _PREFIXED.items():
    ENUMS[name] = IntEnum(name, [f"NVTE_{member}" for member in members.split()], start=0)

_TORCH_TYPES = {
    "kFloat32": torch.float32,
    "kFloat16": torch.float16,
    "kBFloat16": torch.bfloat16,
    "kFloat8E4M3": torch.float8_e4m3fn,
    "kFloat8E5M2": torch.float8_e5m2,
}


def torch_type(te_type):
    return _TORCH_TYPES[te_type.name]
