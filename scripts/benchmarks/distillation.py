"""Trains SmolLM2-135M on a text by `sft` and by `distill`, and finds how near the 360M each is."""

from benchmarks.race import Options
from benchmarks.runs import begun, finish
from benchmarks.tables import print_table
from zoo.base.errors import ZooError

STEPS = 40
SETTINGS = {"finetune.model": "smollm2", "data.context": 128, "data.test_limit": 16}


def distillation(options: Options) -> bool:
    if not options.data:
        raise ZooError("distill needs --data with a text.")
    steps = options.steps or STEPS
    settings = SETTINGS | {"data.path": options.data, "train.steps": steps}
    with (
        begun("distill", settings | {"task.teacher": "smollm2-360m"}, options) as distill,
        begun("sft", settings, options) as sft,
    ):
        scores = {"before": distill.task.evaluate(sft.model.eval(), final=False).metrics}
        for name, loop in (("sft", sft), ("distill", distill)):
            loop.model.train()
            finish(loop)
            scores[name] = distill.task.evaluate(loop.model.eval(), final=False).metrics
    print(f"\nSmolLM2-135M-Instruct on held-out text, after {steps} steps")
    rows = [[n, f"{x['val_loss']:.4f}", f"{x['perplexity']:.2f}"] for n, x in scores.items()]
    print_table(["", "KL from the 360M", "perplexity"], rows)
    return scores["distill"]["val_loss"] < scores["sft"]["val_loss"]
