"""Fine-tunes the published ResNet-18 on class folders, in zoo and in PyTorch, and scores both.

Both start from the same new head and see the same crops, so that what differs is the training.
"""

import math
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.race import Options
from benchmarks.reference_models import ResNet
from benchmarks.reference_steps import StepReference
from benchmarks.tables import duration, print_table
from zoo.base.errors import ZooError
from zoo.config.overrides import Overrides, resolve
from zoo.config.recipes import find_recipe
from zoo.data.images.class_folders import image_folders
from zoo.data.images.folders import list_images
from zoo.data.images.loader import Framing, scoring_images
from zoo.data.workers import shared_workers
from zoo.tasks.model_builder import settle
from zoo.train.loop import Loop
from zoo.train.run import prepare

TOLERANCE = 0.01  # of the accuracy


def fine_tune(options: Options) -> bool:
    held_out = options.data and image_folders(Path(options.data))[1]
    if not held_out:
        raise ZooError("finetune needs --data with a folder that has train/ and val/.")
    flags = {
        "finetune.model": "resnet18",
        "data.path": options.data,
        "data.image_size": options.sizes[0][0] if options.sizes else None,
        "train.device": options.device,
        "train.dtype": options.dtype,
        "train.batch_size": options.batch_size,
        "train.epochs": options.epochs,
    }
    trainer, facts = prepare(settle(resolve(find_recipe("resnet18"), Overrides(flags=flags))))
    trainer.start()
    config, weights = trainer.config, trainer.model.state_dict()
    model = ResNet(trainer.model.config, config.loss.label_smoothing)
    reference = StepReference(model, weights, config, options.peer, torch.channels_last)
    began = time.perf_counter()
    for _ in range(trainer.schedule.steps):
        trainer.advance()
    ours, middle = trainer.validation.evaluate(final=False).metrics["accuracy"], time.perf_counter()
    theirs = _in_pytorch(reference, trainer, held_out, options.peer)
    print(
        f"\nResNet-18 fine-tuned on {facts['train_examples']:,} pictures at {facts['image_size']} "
        f"pixels for {facts['steps']:,} steps, and scored on {facts['test_examples']:,}"
    )
    rows = [
        ["zoo", f"{ours:.2%}", duration(middle - began)],
        ["torch eager", f"{theirs:.2%}", duration(time.perf_counter() - middle)],
    ]
    print_table(["", "accuracy", "time, with compiling"], rows)
    return abs(ours - theirs) <= TOLERANCE


def _in_pytorch(reference: StepReference, trainer: Loop, held_out: list, device: str) -> float:
    shape, entry, steps = (
        trainer.model.config,
        trainer.config.optimizer["all"],
        trainer.schedule.steps,
    )
    mean, deviation = (torch.tensor(each, device=device) for each in (shape.mean, shape.deviation))
    rising = round(entry.group.warmup * steps)

    def normalized(pixels: np.ndarray) -> torch.Tensor:
        return ((torch.tensor(pixels, device=device) / 255 - mean) / deviation).permute(0, 3, 1, 2)

    def factor(step: int) -> float:
        falling = (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2
        return (step + 1) / rising if step < rising else falling

    schedule = torch.optim.lr_scheduler.LambdaLR(reference.optimizer, factor)
    for step in range(steps):
        batch = trainer.task.batch(*trainer.schedule.batches(step)[0])
        labels = torch.tensor(batch["labels"].numpy(), device=device)
        reference.step(normalized(batch["pixels"].numpy()), labels)
        schedule.step()
    workers, framing = shared_workers(0), Framing(shape.image_size, shape.interpolation, shape.crop)
    files = list_images(held_out, workers).numbered_as(shape.labels)
    with torch.no_grad(), reference.precision():
        guesses = [
            reference.model.eval().logits(normalized(pixels)).argmax(1).cpu().numpy()
            for pixels in scoring_images(files, framing, workers, 64)
        ]
    return float(np.mean(np.concatenate(guesses) == files.labels))
