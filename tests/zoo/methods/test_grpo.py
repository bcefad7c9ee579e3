import asyncio
import copy
import json
from pathlib import Path

import numpy as np
import pytest
import transformers

import engine
import zoo as library
from tests.zoo.families import samples
from tests.zoo.methods.conftest import (
    PLAIN_SGD,
    STRATEGIES,
    THEIR_RUN,
    THEIR_SGD,
    assert_devices_agree,
    assert_resumes,
    assert_same_update,
    decoder,
    logged,
    train,
    write_rows,
)
from zoo.base.errors import ZooError
from zoo.config.code import Code, name_of
from zoo.data.sources import DataFile, Row
from zoo.data.text.prompts import Prompt
from zoo.decoding.groups import Sampled
from zoo.decoding.rounded import Rounded
from zoo.tasks.grpo import advantages
from zoo.tasks.rewards import Question, Rewards, TrainerState

REWARDS = """
import json, os

def low(completion_ids):
    return [-sum(each) / 256 for each in completion_ids]

def side(completion_ids, **row):
    return [float((each[0] >= 128) == high) for each, high in zip(completion_ids, row["isHigh"])]

def noted(completion_ids):
    with open("sampled.jsonl", "a") as file:
        print(json.dumps(completion_ids), file=file)
    return low(completion_ids)

def late(completion_ids, trainer_state, log_metric, log_extra):
    print("Scoring")
    log_metric("share", trainer_state.global_step / trainer_state.max_steps)
    log_extra("note", ["fine"] * len(completion_ids))
    return low(completion_ids)

def flat(completions, solution=None):
    assert os.path.exists("mended")
    return [1] * len(completions)

def solved(solution):
    return solution

def fragile(prompts, completion_ids):
    if os.path.exists("run/metrics.jsonl") and os.path.getsize("run/metrics.jsonl"):
        assert os.path.exists("mended")
    return low(completion_ids)
"""
SHORT = "--set=task.max_completion_length=3", "--set=task.num_generations=4"
LOW = "--reward=code/rewards.py:low", *SHORT


@pytest.fixture
def base():
    Path("code").mkdir()
    Path("code/rewards.py").write_text(REWARDS)
    write_rows({"prompt": f"{n:02}{'ab'[n % 2]}", "isHigh": bool(n % 2)} for n in range(40))
    return decoder()


def test_it_learns_a_skill_that_depends_on_the_prompt(zoo, base):
    """A reply that takes no note of the prompt is right half of the time."""
    flags = "--steps=40", "--batch-size=32", "--lr=0.01", "--set=data.validation_share=0.25"
    short = "--set=task.max_completion_length=1", "--set=task.slots=8", "--set=eval.times=0"
    results = train(
        "grpo", "run", "--reward=code/rewards.py:side", *flags, *short, "--eval-every=40", "--json"
    ).json
    assert results["initial_reward"] < 0.65 and results["reward"] > 0.9
    assert "[reward 1]" in Path("run/report.html").read_text()
    assert 'reward = "rewards.py:side"' in Path("run/config.toml").read_text()
    assert zoo("eval", "run").refused("--code")
    assert (
        zoo("eval", "run", "--code=code/rewards.py", "--json").json["reward"] == results["reward"]
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "flags",
    [
        ["--batch-size=2", "--accumulate=2", "--dtype=bf16"],
        ["--set=task.num_iterations=2", "--set=task.beta=0.1"],
        ["--lora=2", "--quantize=int8", "--set=task.beta=0.1", "--dtype=bf16"],
    ],
    ids=["accumulated", "iterated", "qlora"],
)
def test_it_resumes(base, flags):
    assert_resumes("grpo", *LOW, "--lr=0.01", *flags)


@pytest.mark.exhaustive
def test_a_failing_reward_leaves_a_checkpoint(zoo, base):
    flags = "--reward=code/rewards.py:fragile", *SHORT, "--steps=3"
    outcome = train("grpo", "run", *flags, "--set=data.validation_share=0")
    assert outcome.refused(
        "rows.jsonl, line", "fragile raised AssertionError", "checkpoint of step 1"
    )
    Path("mended").touch()
    assert zoo("train", "--resume", "--out=run", "--code=code/rewards.py").code == 0
    assert logged("run", "step") == [1, 2, 3]


@pytest.mark.exhaustive
@pytest.mark.parametrize("flag", ["--lora=2", "--set=data.validation_share=0"])
def test_a_reward_that_fails_at_once_leaves_a_checkpoint_too(zoo, base, flag):
    outcome = train("grpo", "run", "--reward=code/rewards.py:flat", *SHORT, "--steps=2", flag)
    assert outcome.refused("raised AssertionError (line", "checkpoint of step 0")
    tokens = engine.tensor([[1, 2, 3]], device="cpu")
    saved, first = (library.load(each, device="cpu")(tokens) for each in ("run", "base"))
    assert engine.allclose(saved, first, atol=1e-5)
    Path("mended").touch()
    command = outcome.err.partition("Begin again with: zoo ")[2].splitlines()[0]
    again = zoo(*command.split(), "--json")
    assert logged("run", "step") == [1, 2] and "rewards have been equal" in again.err
    assert again.json.get("initial_reward") == (1 if "lora" in flag else None)


@pytest.mark.exhaustive
def test_a_reward_knows_the_step_and_may_log_and_print(zoo, base):
    flags = "--reward=code/rewards.py:late", *SHORT, "--steps=2", "--context=5", "--json"
    outcome = train("grpo", "run", *flags)
    assert outcome.json["val_share"] == 1 and logged("run", "share") == [0, 0.5]
    assert "; note: fine]" in outcome.json["sample"] and "Scoring" in outcome.err
    assert "cuts before task.max_completion_length does: 40" in outcome.err
    assert zoo("eval", "run", "--code=code/rewards.py", "--json").json["val_share"] == 1


@pytest.mark.exhaustive
def test_a_program_gives_functions_and_chats(base):
    seen = []

    async def length(prompts, completions):
        seen.append((prompts[0], completions[0]))
        return [len(each[0]["content"]) for each in completions]

    write_rows([{"prompt": [{"role": "user", "content": "Hi"}]}])
    settings = {"task.max_completion_length": 3, "task.mask_truncated_completions": True}
    flags = {"from_model": "base", "data": "rows.jsonl", "steps": 1, "settings": settings}
    library.Trainer("grpo", "run", reward=[length], **flags).fit()
    ((prompt, [reply]),) = seen
    assert (prompt[0]["content"], reply["role"]) == ("Hi", "assistant")
    assert (logged("run", "completions/clipped_ratio"), logged("run", "grad_norm")) == ([1], [0])


def test_settings_that_cannot_work_are_refused(base):
    assert train("grpo", "run").refused("--reward FILE.py:NAME")
    assert train("grpo", "run", "--reward=code/rewards.py:lov").refused("no function", "low")
    assert train("grpo", "run", *LOW, "--batch-size=6").refused("whole groups of 4")
    assert train("dpo", "run", LOW[0]).refused("--reward is for `zoo train grpo`")
    assert train("grpo", "run", "--teacher=base").refused("--teacher is for `zoo train distill`")
    assert train("grpo", "run", *LOW, LOW[0]).refused("one name")
    assert train("grpo", "run", "--reward=code/rewards.py:solved").refused("--column solution=")
    write_rows([{"prompt": "Q", "completions": ["A"]}])
    assert train("grpo", "run", *LOW).refused("line 1", "hide the column")
    write_rows([{"prompt": "What is this?", "image": "a.png"}])
    assert train("grpo", "run", *LOW).refused("line 1", "'image'")


@pytest.mark.parametrize(
    ("give", "phrase"),
    [
        (lambda n: [1 / each for each in n], "line 2.*ZeroDivisionError"),
        (lambda n: [each or float("nan") for each in n], "line 2.*gave nan"),
        (lambda n: [each or "1" for each in n], "line 2.*gave '1'"),
        (lambda n: [each or None for each in n], "None for rows.jsonl, line 2"),
        (lambda n: [each for each in n if each], "line 2.*not a list of 2"),
    ],
)
def test_a_bad_reward_names_the_row(give, phrase):
    def reward(n):
        return give(n)

    rows = [Row(DataFile(Path("rows.jsonl")), line, {"n": 2 - line}) for line in (1, 1, 2, 2)]
    attempts = [(Question(row, Prompt("Q"), [1]), Sampled([2], "A", False)) for row in rows]
    with pytest.raises(ZooError, match=phrase):
        Rewards([name_of(reward)], (), Code(given=(reward,)))(attempts, 2, ["n"], TrainerState())


def _rewarded(reward, **fields):
    row = Row(DataFile(Path("rows.jsonl")), 1, {name.lower(): x for name, x in fields.items()})
    attempts = [(Question(row, Prompt("Q"), [1]), Sampled([2], "A", False))] * 2
    rewards = Rewards([name_of(reward)], (), Code(given=(reward,)))
    return rewards(attempts, 2, list(fields), TrainerState()).sums.tolist()


@pytest.mark.parametrize(
    "give", [iter, np.array, engine.tensor, lambda x: list(map(np.bool_, x)), lambda x: (1, 0.0)]
)
def test_rewards_may_come_in_any_sequence_of_any_numbers(give):
    def reward():
        return give([1, 0])

    assert _rewarded(reward) == [1, 0]


def test_rewards_of_one_name_are_told_apart_by_their_files():
    for name in "ab":
        Path(f"{name}.py").write_text(f"def score(): return {name!r}\nother = score")
    names, code = ["a.py:score", "b.py:score", "b.py:other"], Code().with_files(["a.py", "b.py"])
    found = {name: each() for name, each in Rewards(names, (), code).functions.items()}
    assert found == {"a.score": "a", "b.score": "b", "other": "b"}


def test_each_reply_has_its_own_copy_of_the_row():
    def reward(tests):
        return [each.pop() for each in tests]

    assert _rewarded(reward, tests=[1, 2]) == [2, 2]


def test_a_reward_gets_columns_as_the_file_or_its_parameters_spell_them():
    def reward(answer, LEVEL, **others):
        return [answer[0] + LEVEL[0] + others["groundTruth"][0]] * 2

    assert _rewarded(reward, Answer=1, level=2, groundTruth=4) == [7, 7]


def test_an_async_reward_keeps_its_loop_even_if_the_caller_has_one():
    loops = set()

    async def reward():
        loops.add(asyncio.get_running_loop())
        return [len(loops)] * 2

    async def notebook():
        return _rewarded(reward)

    assert _rewarded(reward) == asyncio.run(notebook()) == [1, 1]


def test_equal_rewards_give_no_advantage():
    found = advantages(np.array([[0.1, 0.1, 0.1], [0, 1, 2]]), "group")
    assert not found[0].any() and found[1] == pytest.approx([-1, 0, 1], abs=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_devices_agree(base, strategy):
    flags = "--set=task.num_iterations=2", "--set=data.validation_share=0"
    assert_devices_agree("grpo", strategy, *LOW, *flags)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", samples.SAMPLES)
def test_every_family_learns(base, name):
    samples.save(samples.configure(name), "other")
    flags = "--from=other", "--steps=2", "--lr=0.01", "--set=data.validation_share=0"
    assert train("grpo", "run", *LOW, *flags).code == 0
    assert min(logged("run", "grad_norm")) > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", samples.SAMPLES)
def test_matrices_rounded_once_follow_the_weights_and_then_take_no_memory(name):
    samples.save(samples.configure(name), "other")
    model, tokens = library.load("other", device="cpu"), engine.tensor([[1, 2, 3]], device="cpu")
    rounded = Rounded(model, engine.bfloat16)
    assert rounded.model.dtype is model.dtype
    with engine.no_grad(), engine.autocast("cpu", dtype=engine.bfloat16):
        for parameter in model.parameters():
            parameter.mul_(1.1).realize()
        held = engine.memory_allocated("cpu")
        with rounded.current():
            assert engine.memory_allocated("cpu") > held
            assert rounded.model(tokens).tolist() == model(tokens).tolist()
    assert sum(x.numel() for x in rounded.model.parameters() if x.dtype is engine.bfloat16) == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_devices_sample_in_bf16(base, strategy):
    flags = "--steps=2", "--dtype=bf16", "--set=data.validation_share=0"
    assert train("grpo", "run", *LOW, *flags, "--devices=2", "--strategy", strategy).code == 0
    assert min(logged("run", "grad_norm")) > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["dapo", "grpo", "dr_grpo"])
def test_steps_on_the_same_replies_are_trls(base, kind):
    """The second step clips, and has left the reference. One token in ten ends a reply."""
    import datasets
    import trl

    ends = list(range(231, 257))
    Path("base/generation_config.json").write_text(json.dumps({"eos_token_id": ends[::-1]}))
    write_rows(rows := [{"prompt": "one"}])
    settings = {"loss_type": kind, "beta": 0.3, "temperature": 0.8, "num_iterations": 2}
    settings |= {"max_completion_length": 5, "epsilon": 0.1, "epsilon_high": 0.15}
    own = [f"--set=task.{key}={value}" for key, value in settings.items()]
    flags = "--reward=code/rewards.py:noted", "--steps=2", "--lr=0.03", *PLAIN_SGD, *own
    assert train("grpo", "run", *flags).code == 0
    sampled, before = (
        json.loads(Path("sampled.jsonl").read_text()),
        copy.deepcopy(base.state_dict()),
    )
    assert len(set(map(len, sampled))) > 1 and logged("run", "clip_ratio/region_mean")[1] > 0

    def noted(completion_ids, **others):
        return [-sum(each) / 256 for each in completion_ids]

    def replay(prompts, trainer):
        return {"prompt_ids": [list(b"one")] * 8, "completion_ids": sampled, "logprobs": None}

    trainer = trl.GRPOTrainer(
        "base",
        noted,
        trl.GRPOConfig(
            "trl", max_steps=2, learning_rate=0.03, **settings, **THEIR_RUN, **THEIR_SGD
        ),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained("base"),
        rollout_func=replay,
    )
    trainer.train()
    theirs = trainer.state.log_history[0]
    for name in (name for name in theirs if name.startswith(("reward", "completions/", "num_"))):
        assert logged("run", name)[0] == pytest.approx(theirs[name], rel=1e-5), name
    clips = (f"clip_ratio/{side}_mean" for side in ("region", "low", "high"))
    extremes = "clip_ratio/low_min", "clip_ratio/high_max"
    for name in ("loss", "grad_norm", "kl", "entropy", *clips, *extremes):
        wanted = [each[name] for each in trainer.state.log_history[:2]]
        ours = logged("run", "train_loss" if name == "loss" else name)
        assert ours == pytest.approx(wanted, rel=2e-3, abs=1e-5), name
    assert_same_update("run", before, trainer.model.state_dict())
