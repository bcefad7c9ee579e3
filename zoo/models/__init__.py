"""The models. A recipe's [model] table names one in MODELS and gives its arguments."""

from zoo.models.cifar import CifarNet
from zoo.models.mnist import MnistNet

__all__ = ["CifarNet", "MnistNet"]

MODELS: dict[str, type] = {"CifarNet": CifarNet, "MnistNet": MnistNet}
