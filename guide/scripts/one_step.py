"""Runs one program, and prints what the device did."""

import json

import torch

import torch_systolic  # noqa: F401

torch.randn(64, 64, device="tpu").softmax(-1).square().sum().item()
print(json.dumps(torch.tpu.stats()))
