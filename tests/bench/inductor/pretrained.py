"""The pretrained models that the benchmarks and tests compile. Their libraries download them."""

import importlib

import torch
import transformers
from torch import nn

# Both libraries come to import torchvision, whose wheel is built for CUDA. With a PyTorch for CPUs
# its operators do not load, and its import fails unless they are declared. No model calls them.
if torch.version.cuda is None:
    for operator in ("nms", "qnms"):
        torch.library.define(f"torchvision::{operator}", "(Tensor a, Tensor b, float c) -> Tensor")


def distilgpt2() -> tuple[nn.Module, torch.Tensor]:
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    return model, torch.randint(model.config.vocab_size, (2, 32))


def resnet18() -> tuple[nn.Module, torch.Tensor]:
    timm = importlib.import_module("timm")  # It imports torchvision at once.
    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)
    return model, torch.randn(2, 3, 224, 224)


def whisper() -> tuple[nn.Module, torch.Tensor]:
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return encoder, torch.randn(1, 80, 3000)  # It takes only 30 s of sound, in 80 bands.


MODELS = {make.__name__: make for make in (distilgpt2, resnet18, whisper)}
