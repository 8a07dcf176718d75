"""Writes gradients.safetensors beside this script: one step's gradients of a small network."""

from pathlib import Path

import torch
from safetensors.torch import save_file

torch.manual_seed(0)
network = torch.nn.Sequential(torch.nn.Linear(16, 24), torch.nn.ReLU(), torch.nn.Linear(24, 4))
inputs = torch.randn(32, 16)
torch.nn.functional.cross_entropy(network(inputs), inputs[:, :4].argmax(dim=1)).backward()
gradients = {name: parameter.grad for name, parameter in network.named_parameters()}
save_file(gradients, Path(__file__).with_name("gradients.safetensors"))
