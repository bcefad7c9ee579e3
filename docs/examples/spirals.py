"""A model, data and loss of one's own, on zoo's trainer: which arm of a spiral is a point on?"""

from dataclasses import dataclass

import numpy as np

import engine.nn.functional as F
import zoo
from engine import nn


class Spirals(zoo.Task):
    @dataclass
    class Settings:
        width: int = 64

    def build_model(self):
        width = self.settings.width
        return nn.Sequential(nn.Linear(2, width), nn.GELU(), nn.Dropout(0.1), nn.Linear(width, 3))

    def train_data(self):
        return spirals(3000, seed=0)

    def validation_data(self):
        return spirals(300, seed=1)

    def loss(self, model, batch):
        points, arms = batch
        logits = model(points)
        self.log(accuracy=logits.argmax(1) == arms)
        return F.cross_entropy(logits, arms)


def spirals(count, seed):
    random = np.random.default_rng(seed)
    arms, radii = random.integers(3, size=count), random.uniform(0.2, 2, count)
    angles = 2 * np.pi * arms / 3 + 2 * radii + random.normal(0, 0.2, count)
    return list(
        zip(np.stack([radii * np.cos(angles), radii * np.sin(angles)], 1), arms, strict=True)
    )


if __name__ == "__main__":
    trainer = zoo.Trainer(Spirals(), "runs/spirals", epochs=20, batch_size=100, lr=0.01)
    print(trainer.fit(resume=True))
