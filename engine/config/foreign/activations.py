"""The keywords of each activation function, for formats that name it by one word."""

from typing import Any


def _own(name: str, *, is_gated: bool) -> dict[str, Any]:
    return {"swiglu": False, "activation": f"torch.nn.functional.{name}", "gated_activation": is_gated}


GELU = {"swiglu": False}
TANH_GELU = {"swiglu": False, "openai_gelu": True}
SQUARED_RELU = {"swiglu": False, "squared_relu": True}
RELU = _own("relu", is_gated=False)
SILU = _own("silu", is_gated=False)
SWIGLU = {"swiglu": True}
GEGLU = _own("gelu", is_gated=True)
TANH_GEGLU = {"swiglu": False, "geglu": True}
REGLU = _own("relu", is_gated=True)
