"""The models. A recipe's [model] table names one in MODELS and gives its arguments."""

from engine import nn
from zoo.models.cifar import CifarNet
from zoo.models.mnist import MnistNet

__all__ = ["CifarNet", "MnistNet"]

MODELS: dict[str, type[nn.Module]] = {"CifarNet": CifarNet, "MnistNet": MnistNet}
