"""The data sets. A recipe's [data] table names one in DATA_SETS or TEXT_SETS."""

from zoo.data.cifar import CIFAR10
from zoo.data.mnist import MNIST

DATA_SETS = {data_set.name: data_set for data_set in (CIFAR10, MNIST)}
# The user's text or chats. With no path, "stdlib" is the source of Python's standard library.
TEXT_SETS = ("text", "stdlib")
