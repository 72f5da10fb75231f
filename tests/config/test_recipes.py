import math
import sys
from pathlib import Path

import pytest

from pretrain_engine import Callback, ConfigError, PretrainEngine
from pretrain_engine.config.assignments import read_assignments
from pretrain_engine.config.launch_options import LaunchOptions
from pretrain_engine.config.recipes import Recipe, recipe_text
from pretrain_engine.pretrain import engine_of
from pretrain_engine.providers import gpt_forward_step
from tests.runs import NO_TOKENIZER, metric, run

BASE = "preset: gpt2\nmicro_batch_size: 1\nglobal_batch_size: 2\ntrain_iters: 10\n"
TYPED = """\
# a comment
lr: 1e-4
min_lr: "1E-5"
train_iters: 1_000
seed: 010
data_path:
  - .0333
  - 2024
  - 1
  - ${CORPORA}/b é
split: 99990,8,2
bf16: Yes
position_embedding_type: none
wandb_exp_name: 1.10
load: ~
save: "null"
tensorboard_dir: $HOME/$${CORPORA}
moe_layer_freq: [0, 1]
launch:
  time: 04:00:00
  account: 007
  env: {NCCL_DEBUG: off, X: 1e3}
"""


def recipe(text, name="a.yaml", encoding="utf-8"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode(encoding))
    return name


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_yaml_is_read_as_people_type_it(monkeypatch, encoding, end):
    monkeypatch.setenv("CORPORA", "x: [y]\n")
    read = Recipe.read(recipe(TYPED.replace("\n", end), encoding=encoding))
    assert read.keywords == {
        "lr": 1e-4,
        "min_lr": 1e-5,
        "train_iters": 1000,
        "seed": 10,
        "data_path": [".0333", "2024", "1", "x: [y]\n/b é"],
        "split": "99990,8,2",
        "bf16": True,
        "position_embedding_type": "none",
        "wandb_exp_name": "1.10",
        "load": None,
        "save": "null",
        "tensorboard_dir": "$HOME/${CORPORA}",
        "moe_layer_freq": [0, 1],
    }
    assert LaunchOptions.read(read.launch) == LaunchOptions(
        time=14400, account="007", env={"NCCL_DEBUG": "off", "X": "1e3"}
    )
    assert Recipe.read(recipe(recipe_text(read.keywords))).keywords == read.keywords


@pytest.mark.parametrize(
    ("text", "seconds"), [("2-01:00:30", 176430), ("100:00:00", 360000), (90, 5400), ("4h", 14400)]
)
def test_durations(text, seconds):
    assert LaunchOptions.read({"time": text}).time == seconds


def test_every_mistake_is_reported_at_once_with_its_line():
    mistakes = "lr: fast\nhiden_size: 64\ntrain_iters: 5\nsave: ${NOT_SET}\ntp: 5\nlaunch:\n  node: 2\n  time: 04:00\n"
    with pytest.raises(ConfigError) as caught:
        PretrainEngine.from_yaml(recipe(BASE + mistakes + "forward_step: nowhere:step\n"), "seed=-1")
    for words in (
        "a.yaml, line 5: lr='fast' is not valid",
        "a.yaml, line 6: hiden_size is not a keyword. Did you mean hidden_size?",
        "a.yaml, line 7: train_iters is already given on line 4",
        "a.yaml, line 8: the environment variable NOT_SET is not set",
        "a.yaml, line 9: num_attention_heads=12 cannot be split over tp=5",
        "a.yaml, line 11: launch.node is not a key of `launch`. Use nodes",
        "a.yaml, line 12: launch.time='04:00' is not valid",
        "a.yaml, line 13: forward_step names nowhere:step, but there is no nowhere here",
        "- seed=-1 is not valid",
    ):
        assert words in str(caught.value)
    assert len(caught.value.problems) == 10, "tp does not divide the FFN either"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (BASE + "\tlr: 1", "line 5: this is not valid YAML"),
        (BASE + "---\nlr: 1", "line 5: this is not valid YAML"),
        (BASE + "data_path: &a [*a]", "holds itself"),
        (BASE + "lr:\xa01\ntp: 2", "has no-break spaces"),
        (BASE + "launch: 2", "launch must hold keys"),
        (BASE + "engine: other", "engine='other'"),
        ("", "holds no keywords"),
    ],
)
def test_a_file_that_is_no_recipe(text, words):
    with pytest.raises(ConfigError, match=words):
        PretrainEngine.from_yaml(recipe(text))


def test_a_bad_override_spoils_no_other():
    read = Recipe.of([recipe(BASE), "data_path=[a", "moe_layer_freq=[0]*2+[1]*10", "num_experts=2", "launch.env.A=1"])
    with pytest.raises(ConfigError, match=r"^data_path=\[a is not a valid list"):
        engine_of(read)
    assert read.launch == {"env": {"A": "1"}}


OWN = """
from pretrain_engine import Callback
from pretrain_engine.providers import gpt_forward_step

def halved(batches, model):
    output, loss = gpt_forward_step(batches, model)
    return output / 2, loss

class StopAt(Callback):
    def __init__(self, step, label="x"):
        self.step, self.label = step, label

    def on_step_end(self, run, record):
        run.log({self.label: 1})
        if run.iteration == self.step:
            run.stop()
"""


@pytest.fixture
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("own_parts", None)


def test_providers_and_callbacks_by_path_and_config_yaml_repeats_the_run(own_imports):
    recipe(OWN, "recipes/own_parts.py")
    named = 'forward_step: own_parts:halved\ncallbacks:\n  - own_parts.StopAt: {step: 3, label: "12"}\n'
    name = recipe(recipe_text(NO_TOKENIZER) + named, "recipes/a.yaml")
    assert PretrainEngine.from_yaml(name, "tensorboard_dir=first/logs", lr=1e-2).run().iteration == 3
    PretrainEngine.from_yaml("first/logs/config.yaml", tensorboard_dir="again/logs").run()
    run("plain", NO_TOKENIZER, lr=1e-2)
    assert metric("again") == metric("first")
    assert metric("first")[0] == pytest.approx(metric("plain")[0] / 2)
    assert metric("again", "12", "callback") == [1, 1, 1]


class Counting(Callback):
    def __init__(self, every, what=None):
        assert isinstance(what, dict) or list(what) == [math.inf, "1"]
        self.every = every

    def on_step_end(self, run, record):
        run.log(every=self.every)


def test_a_scripts_config_yaml_names_what_it_can_and_never_passes_over_the_rest(own_imports):
    run("first", NO_TOKENIZER, train_iters=1, save=None, callbacks=[Counting(7, (math.inf, "1"))])
    PretrainEngine.from_yaml("first/logs/config.yaml", tensorboard_dir="again/logs").run()
    assert metric("again", "every", "callback") == [7]
    nameless = {"forward_step": lambda *both: gpt_forward_step(*both), "callbacks": Counting(7, {2: 0.5})}
    run(".", NO_TOKENIZER | nameless, train_iters=1, save=None)
    with pytest.raises(
        ConfigError, match=r"(?s)<lambda>', which is no import path.*arguments that a recipe cannot hold"
    ):
        PretrainEngine.from_yaml("logs/config.yaml")


@pytest.mark.parametrize(
    ("source", "keywords", "words"),
    [
        (OWN, {"forward_step": "own_parts.py:halfed"}, "has no halfed"),
        (OWN, {"callbacks": {"own_parts:StopAt": {"stop": 1}}}, "arguments that it does not take"),
        ("import not_installed", {"model_provider": "own_parts:x"}, "No module named 'not_installed'"),
        (
            f"import pretrain_engine as p\np.PretrainEngine(**{NO_TOKENIZER}).run()",
            {"forward_step": "own_parts:x"},
            "__main__",
        ),
    ],
    ids=range(4),
)
def test_what_fails_on_import_is_named(own_imports, source, keywords, words):
    recipe(source, "own_parts.py")
    with pytest.raises(ConfigError, match=words):
        run(".", NO_TOKENIZER | keywords)


@pytest.mark.timeout(20)
def test_aliases_that_multiply_are_refused_by_the_stated_limit():
    lines = ["a0: &a0 [x]", *(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 7)}]" for n in range(1, 12))]
    Path("many.yaml").write_text("\n".join(lines))
    with pytest.raises(ConfigError, match="more than 200,000 values"):
        PretrainEngine.from_yaml("many.yaml")
    with pytest.raises(ConfigError, match="data_path has more than 200,000 values"):
        read_assignments([f"data_path={{{', '.join(lines)}}}"])
    Path("deep.yaml").write_text("data_path: " + "[" * 2000 + "]" * 2000)
    with pytest.raises(ConfigError, match="more than 20 deep"):
        PretrainEngine.from_yaml("deep.yaml")
