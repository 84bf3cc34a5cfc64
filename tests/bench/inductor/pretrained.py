"""The pretrained models whose kernels the benchmark compiles. Their libraries download them."""

import importlib

import torch
import transformers
from torch import nn

# Both libraries come to import torchvision, whose wheel is built for CUDA. With a PyTorch for CPUs
# its operators do not load, and its import fails unless they are declared. No model calls them.
for operator in ("nms", "qnms"):
    torch.library.define(f"torchvision::{operator}", "(Tensor a, Tensor b, float limit) -> Tensor")


def distilgpt2() -> tuple[nn.Module, torch.Tensor]:
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    return model, torch.randint(model.config.vocab_size, (2, 32))


def resnet18() -> tuple[nn.Module, torch.Tensor]:
    timm = importlib.import_module("timm")  # It imports torchvision at once.
    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)
    return model, torch.randn(2, 3, 224, 224)


MODELS = {make.__name__: make for make in (distilgpt2, resnet18)}
