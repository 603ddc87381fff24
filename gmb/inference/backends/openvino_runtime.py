"""OpenVINO with telemetry disabled. Import it only from this module."""

import os
from functools import cache

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # before the import, which would itself be reported

import openvino as ov

__all__ = ["get_core", "ov"]

ov.Type.u8.to_dtype()  # the first call deadlocks if two threads make it concurrently, so make it at import


@cache
def get_core() -> ov.Core:
    return ov.Core()
