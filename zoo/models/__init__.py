"""The models. A recipe's [model] table names one of them and gives its arguments."""

from typing import Any

from zoo.models.bert import Bert, BertConfig
from zoo.models.cifar import CifarNet
from zoo.models.gpt2 import GPT2, GPT2Config
from zoo.models.llama import Llama, LlamaConfig, RopeScaling
from zoo.models.mnist import MnistNet
from zoo.models.resnet import ResNet, ResNetConfig
from zoo.models.unet3d import UNet3D, UNet3DConfig

__all__ = [
    "GPT2",
    "Bert",
    "BertConfig",
    "CifarNet",
    "GPT2Config",
    "Llama",
    "LlamaConfig",
    "MnistNet",
    "ResNet",
    "ResNetConfig",
    "RopeScaling",
    "UNet3D",
    "UNet3DConfig",
]

LanguageModel = GPT2 | Llama
# Those that a config.json describes, and that can be published and fine-tuned.
HubModel = LanguageModel | Bert | ResNet | UNet3D
Architecture = GPT2Config | LlamaConfig | BertConfig | ResNetConfig | UNet3DConfig

# Made from their own arguments, for a set of small images.
MODELS: dict[str, type] = {"CifarNet": CifarNet, "MnistNet": MnistNet}
# Made from a dataclass of settings, which has sizes to choose from.
LANGUAGE_MODELS: dict[str, type[GPT2Config | LlamaConfig]] = {
    "GPT2": GPT2Config,
    "Llama": LlamaConfig,
}
HUB_MODELS: dict[str, Any] = {
    **LANGUAGE_MODELS,
    "Bert": BertConfig,
    "ResNet": ResNetConfig,
    "UNet3D": UNet3DConfig,
}
