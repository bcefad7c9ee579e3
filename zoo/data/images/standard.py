"""The standard sets of small images, by the names that a recipe's `data.name` gives them."""

from zoo.data.images.cifar import CIFAR10
from zoo.data.images.mnist import MNIST

DATA_SETS = {data_set.name: data_set for data_set in (CIFAR10, MNIST)}
