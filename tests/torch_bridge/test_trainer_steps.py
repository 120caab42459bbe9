"""The optimizer that steps is the one that is clipped, and a skipped step never reaches it."""

import copy
import inspect
import math

import pytest
import torch
import trainer_runs as runs
from oracles import assert_close, true_norm
from peers import need
from suspects import Regressor, rows
from trainer_runs import LIMIT, hugging_face, lightning

from funclip.__main__ import main

pytestmark = pytest.mark.filterwarnings("ignore")  # the trainers have much to say about a CPU


def assert_same_moves(ours, theirs):
    assert true_norm(runs.moves(ours.moves, theirs.moves)) < 1e-3 * true_norm(theirs.moves)


def test_an_8_bit_lora_fine_tune_skips_a_nan_resumes_and_is_reported(tmp_path, capsys):
    transformers, peft = need("transformers"), need("peft")
    need("bitsandbytes")

    class Dropping(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            if state.global_step == 6:
                model.zero_grad()

    def setup(*callbacks, is_spoiled=False):
        config = peft.LoraConfig(r=64, task_type="CAUSAL_LM")  # large enough for 8 bits
        model = peft.get_peft_model(runs.marked_model(width=64), config)

        class Spoiling(transformers.Trainer):
            def compute_loss(self, *args, **kwargs):
                is_bad = is_spoiled and self.state.global_step == 6
                return super().compute_loss(*args, **kwargs) * (math.nan if is_bad else 1)

        options = {"optim": "adamw_8bit", "adam_epsilon": 1e-2, "learning_rate": 1e-2}
        _, config, parts, settings = runs.trainer(
            model, num_train_epochs=3, save_steps=4, **options
        )
        return Spoiling, config, parts | {"callbacks": list(callbacks)}, settings

    ours = hugging_face(tmp_path / "ours", "callback", setup(is_spoiled=True))
    assert_same_moves(ours, hugging_face(tmp_path / "theirs", "own", setup(Dropping())))
    assert ours.callback.metrics()["skipped_total"] == 1
    moments = torch.load(tmp_path / "ours/checkpoint-4/optimizer.pt")["state"]
    assert "uint8" in str(moments)

    resume = str(tmp_path / "ours" / "checkpoint-4")
    resumed = hugging_face(tmp_path / "again", "callback", setup(is_spoiled=True), resume)
    assert_close(resumed.moves, ours.moves, 0)
    capsys.readouterr()
    main(["report", str(tmp_path / "again")])
    assert "nonfinite at step 7" in capsys.readouterr().out


def by_hand(make, data, limit=LIMIT):
    """The oracle: torch's clip, and no call of `step` on a NaN."""
    model = Regressor()
    optimizer = make(model.parameters())
    torch.manual_seed(0)
    for batch in torch.utils.data.DataLoader(data, 4, generator=torch.Generator()):
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        if torch.nn.utils.clip_grad_norm_(model.parameters(), limit).isfinite():
            optimizer.step()
    return list(model.parameters())


def spoiled_rows():
    data = rows(32, [])
    data[9]["x"] = data[9]["x"] * math.nan
    return data


def under_lightning(folder, make, data, limit=LIMIT):
    model = runs.module()()
    model.configure_optimizers = lambda: make(model.parameters())
    model.on_train_batch_start = lambda _, index: None if index else torch.manual_seed(0)
    callback = need("funclip.bridge.lightning").ClipCallback.stabilize(limit, record=False)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = need("lightning.pytorch").Trainer(
        accelerator="cpu", max_epochs=1, callbacks=[callback], default_root_dir=folder, **options
    )
    trainer.fit(model, torch.utils.data.DataLoader(data, 4))
    return list(model.parameters())


def under_the_trainer(folder, make, data):
    transformers, model = need("transformers"), Regressor()

    class InOrder(transformers.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(data, 4, generator=torch.Generator())

    parts = {"model": model, "train_dataset": data, "optimizers": (make(model.parameters()), None)}
    settings = {"gradient_accumulation_steps": 1, "lr_scheduler_type": "constant", "seed": 0}
    hugging_face(folder, "callback", (InOrder, transformers.TrainingArguments, parts, settings))
    return list(model.parameters())


@pytest.mark.parametrize("train", [under_the_trainer, under_lightning])
@pytest.mark.parametrize("name", ["AdamP", "Lamb", "Prodigy", "ScheduleFreeAdamW", "Lookahead"])
def test_a_skipped_step_is_not_counted_by_an_optimizer(tmp_path, train, name):
    kind = getattr(need("pytorch_optimizer"), name)

    def make(parameters):
        if name == "Lookahead":
            return kind(torch.optim.SGD(parameters, 0.1), k=3)
        return kind(parameters, lr=0.1)

    assert_close(train(tmp_path, make, spoiled_rows()), by_hand(make, spoiled_rows()), 1e-4, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("package", ["bitsandbytes.optim", "pytorch_optimizer"])
def test_every_optimizer_that_steps_by_hand_steps_under_a_callback(tmp_path, package):
    """With no limit, since those that take eigenvectors magnify the last bit of a factor."""
    kinds = {x for x in vars(need(package)).values() if inspect.isclass(x)}
    kinds = [x for x in kinds if issubclass(x, torch.optim.Optimizer)]
    tried, differing = 0, []
    for kind in sorted(kinds, key=str):
        try:
            expected = by_hand(kind, spoiled_rows(), math.inf)
        except Exception:  # it needs more arguments, a closure, a Hessian or a GPU
            continue
        tried += 1
        found = under_lightning(tmp_path, kind, spoiled_rows(), math.inf)
        pairs = zip(found, expected, strict=True)
        if not all(a.allclose(b, 0, 0, equal_nan=True) for a, b in pairs):
            differing.append(kind.__name__)
    print(f"{tried} of {len(kinds)} step by hand")
    assert tried > len(kinds) / 2
    assert not differing


def test_the_trainer_s_other_callbacks_see_what_they_saw(tmp_path):
    class Reading(need("transformers").TrainerCallback):
        def __init__(self):
            self.norms = []

        def on_pre_optimizer_step(self, *_, model, **__):
            self.norms.append(true_norm([p.grad for p in model.parameters()]))

    def norms(way):
        cls, config, parts, settings = runs.trainer()
        hugging_face(
            tmp_path, way, (cls, config, parts | {"callbacks": [x := Reading()]}, settings)
        )
        return x.norms

    assert_close(norms("callback"), norms("own"), 1e-4)


def test_the_trainer_s_optimizer_may_be_replaced(tmp_path):
    def setup():
        cls, *rest = runs.trainer()

        class Replacing(cls):
            def training_step(self, model, *args):
                if self.state.global_step == 1 and not model.lm_head.weight.requires_grad:
                    model.requires_grad_(True)
                    self.optimizer = torch.optim.SGD(model.parameters(), 0.1)
                return super().training_step(model, *args)

        rest[1]["model"].lm_head.requires_grad_(False)
        return Replacing, *rest

    assert_same_moves(*(hugging_face(tmp_path, way, setup()) for way in ("callback", "own")))


def test_an_optimizer_of_a_part_of_the_trainer_s_model_is_refused(tmp_path):
    cls, config, parts, settings = runs.trainer()
    parts["optimizers"] = torch.optim.SGD(parts["model"].model.parameters()), None
    with pytest.raises(ValueError, match=r"'lm_head.weight' had a gradient"):
        hugging_face(tmp_path, "callback", (cls, config, parts, settings))


def scaled():
    scaler = torch.amp.GradScaler("cpu", 4.0)
    return {
        "plugins": [need("lightning.pytorch").plugins.MixedPrecision("16-mixed", "cpu", scaler)]
    }


@pytest.mark.parametrize("by_strategy", [False, True])
def test_lightning_s_new_optimizer_is_unscaled_once_and_skips_a_nan(tmp_path, by_strategy):
    ours, theirs = (
        lightning(
            tmp_path, way, runs.with_replaced_optimizer(by_strategy), spoiled_rows(), **scaled()
        )
        for way in ("callback", "own")  # in which the scaler skips
    )
    assert_same_moves(ours, theirs)
    assert ours.callback.metrics()["skipped_total"] == 3


def test_lightning_s_hooks_have_gradients_on_a_skipped_step(tmp_path):
    run = lightning(tmp_path, "callback", runs.with_hooks(), spoiled_rows())
    assert run.callback.metrics()["skipped_total"] == 3
    assert math.isfinite(true_norm(run.moves))


class Ascending(torch.optim.SGD):
    """Sharpness-aware, with no method named as a step."""

    @torch.no_grad()
    def step(self, closure):
        weights = self.param_groups[0]["params"]
        torch._foreach_add_(weights, 0.1)
        torch.enable_grad()(closure)()
        torch._foreach_sub_(weights, 0.1)
        super().step()


class Twice(torch.optim.SGD):
    def step(self, closure):
        closure()
        super().step(closure)


@pytest.mark.parametrize("kind", [Ascending, Twice])
def test_several_passes_are_refused_by_what_the_optimizer_does(tmp_path, kind):
    model = runs.module()()
    model.configure_optimizers = lambda: kind(model.parameters())
    before = copy.deepcopy(list(model.parameters()))
    with pytest.raises(ValueError, match="several passes"):
        lightning(tmp_path, "callback", (model, []))
    assert_close(list(model.parameters()), before, 0)


@pytest.mark.parametrize("way", ["bare", "sharpness-aware"])
def test_a_step_that_passes_lightning_by_is_refused(tmp_path, way):
    class Manual(runs.module()):
        automatic_optimization = False

        def training_step(self, batch):
            optimizer = self.optimizers(use_pl_optimizer=False)
            self.manual_backward(super().training_step(batch))
            if way == "bare":
                optimizer.step()
            else:
                optimizer.first_step()
                optimizer.second_step()

        def configure_optimizers(self):
            if way == "bare":
                return super().configure_optimizers()
            return need("pytorch_optimizer").SAM(self.parameters(), torch.optim.SGD)

    model = Manual()
    before = copy.deepcopy(list(model.parameters()))
    with pytest.raises(RuntimeError, match="stepping without Lightning"):
        lightning(tmp_path, "callback", (model, []))
    assert_close(list(model.parameters()), before, 0)
    torch.optim.SGD(model.parameters()).step()  # the callback has let go


def test_lightning_refuses_a_module_that_clips_and_an_optimizer_more(tmp_path):
    model, _ = runs.with_manual_optimization()
    model.clips = True
    with pytest.raises(ValueError, match="calls clip_gradients"):
        lightning(tmp_path, "callback", (model, []))

    model, _ = runs.with_manual_optimization()

    def add_one():
        model.trainer.optimizers = [model.configure_optimizers() for _ in "ab"]
        model.optimizers = lambda: type(model).optimizers(model)[1]

    model.on_train_epoch_start = add_one
    with pytest.raises(RuntimeError, match="began with 1 optimizers"):
        lightning(tmp_path, "callback", (model, []))


@pytest.mark.parametrize(
    ("package", "version", "train", "setup"),
    [
        ("transformers", "4.56.2", hugging_face, runs.trainer),
        ("trl", "0.9.6", hugging_face, runs.sft),
        ("lightning", "2.3.3", lightning, runs.with_hooks),
    ],
)
def test_an_older_trainer_is_refused(tmp_path, monkeypatch, package, version, train, setup):
    made = setup()
    monkeypatch.setattr(need(package), "__version__", version)
    with pytest.raises(ValueError, match=f"needs {package} .* or later, and this is {version}"):
        train(tmp_path, "callback", made)
