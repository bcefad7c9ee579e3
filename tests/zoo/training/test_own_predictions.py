"""`zoo predict` with a task of the user's own, on a table."""

import csv
from pathlib import Path

import pytest

from tests.zoo.sources.tables import write

TASK = """
import json
import numpy as np
import zoo
from engine import nn

class Demand(zoo.Task):
    def build_model(self):
        return nn.Linear(1, 1)

    def train_data(self):
        return np.ones((4, 1))

    def loss(self, model, batch):
        return model(batch).square().mean()
"""
PREDICT = """
    def predict(self, model, query):
        return [{row["store"]: float(row["price"])} for row in map(json.loads, query.inputs)]
"""


@pytest.mark.parametrize("kind", ["parquet", "csv", "jsonl"])
def test_a_task_is_told_to_add_predict_and_is_then_given_the_rows(zoo, kind):
    Path("demand.py").write_text(TASK)
    assert zoo("train", "demand.py:Demand", "--steps=1", "--batch-size=4", "--out=run").code == 0
    table = write(f"a.{kind}", [{"Store": "a", "price": 0.25}, {"Store": "b", "price": 0.5}])
    assert zoo("predict", "run", table).refused("--code")
    outcome = zoo("predict", "run", table, "--code=demand.py")
    assert outcome.refused("Demand has no method predict", "predict(self, model, query)")
    Path("mended").mkdir()
    Path("mended/demand.py").write_text(TASK + PREDICT)
    printed = zoo("predict", "run", table, "--code=mended/demand.py", "--format=csv").out
    found = [row[2:] for row in csv.reader(printed.splitlines())]
    assert found == [["prediction", "probability"], ["a", "0.25"], ["b", "0.5"]]
