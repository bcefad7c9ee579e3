"""The models. A recipe's [model] table names one in MODELS and gives its arguments."""

from zoo.models.cifar import CifarNet
from zoo.models.gpt2 import GPT2, GPT2Config
from zoo.models.llama import Llama, LlamaConfig, RopeScaling
from zoo.models.mnist import MnistNet

__all__ = ["GPT2", "CifarNet", "GPT2Config", "Llama", "LlamaConfig", "MnistNet", "RopeScaling"]

LanguageModel = GPT2 | Llama

MODELS: dict[str, type] = {"CifarNet": CifarNet, "MnistNet": MnistNet}
LANGUAGE_MODELS: dict[str, type[GPT2Config | LlamaConfig]] = {
    "GPT2": GPT2Config,
    "Llama": LlamaConfig,
}
