"""Inference backends for OpenVINO and PyTorch."""
