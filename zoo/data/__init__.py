"""The data sets. A recipe's [data] table names one in DATA_SETS, or a kind of the user's own."""

from zoo.data.cifar import CIFAR10
from zoo.data.mnist import MNIST

DATA_SETS = {data_set.name: data_set for data_set in (CIFAR10, MNIST)}
