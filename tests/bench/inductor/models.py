"""The models whose kernels the benchmark compiles."""

import torch
from torch import nn


def transformer() -> tuple[nn.Module, torch.Tensor]:
    # Without dropout, so that compiled and eager runs can be compared.
    layer = nn.TransformerEncoderLayer(
        d_model=64, nhead=4, dim_feedforward=128, dropout=0.0, activation="gelu", batch_first=True
    )
    return layer, torch.randn(4, 32, 64)


def convnet() -> tuple[nn.Module, torch.Tensor]:
    net = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, 10),
        nn.LogSoftmax(dim=1),
    )
    return net, torch.randn(4, 3, 16, 16)


MODELS = (transformer, convnet)
