"""The callbacks in real trainers, against the trainers' own clipping and against the wrapper."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from oracles import assert_close, true_norm
from peers import need
from resuming import END, SPIKE, STOP, loss_at, wrapped
from routes import Route, take
from tensors import mlp

import funclip
from funclip.__main__ import main

pytestmark = pytest.mark.filterwarnings("ignore")  # the trainers have much to say about a CPU
FIXED = funclip.clip_by_global_norm(0.5, track_leaves=True)
ADAPTIVE = funclip.autoclip(50, window=8)


def hide_gradients(model):
    for p in model.parameters():
        p.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    return model


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, labels):
        return {"loss": loss_at(lambda x: self.net(x).float(), int(labels[0]))}


def clipping(trainer, tx, options):
    callback = need(f"funclip.bridge.{trainer}").ClipCallback
    if tx == "stabilize":
        return [callback.stabilize(**options or {})]
    return [callback(tx, **options or {})] if tx else []


def hugging_face(
    folder, tx=None, options=None, *, model=None, resume=None, fp16=False, cls=None, **settings
):
    transformers = need("transformers")
    callbacks = clipping("huggingface", tx, options)
    defaults = {"max_grad_norm": 0, "report_to": "none", "weight_decay": 0.1, "adam_epsilon": 0.1}
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=END,
        learning_rate=0.01,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_steps=STOP,
        use_cpu=True,
        disable_tqdm=True,
        **defaults | settings,
    )
    data = [{"labels": step // 2} for step in range(2 * END)]
    trainer = (cls or transformers.Trainer)(
        model or Regression(), arguments, train_dataset=data, callbacks=callbacks
    )
    if fp16:  # Accelerate sets these only on an accelerator
        accelerator = trainer.accelerator
        accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu", 1024.0), True
        accelerator.state._shared_state["_mixed_precision"] = "fp16"
    try:
        trainer.train(resume_from_checkpoint=resume)
    finally:
        trainer.accelerator.state._reset_state(True)
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    return list(trainer.model.parameters()), logs, trainer, *callbacks


@pytest.mark.parametrize("precision", [{}, {"bf16": True}, {"fp16": True}], ids=str)
def test_the_trainer_gets_the_weights_of_its_own_clipping(tmp_path, precision):
    weights, logs, *_, callback = hugging_face(tmp_path / "a", FIXED, **precision)
    expected, their_logs, trainer = hugging_face(tmp_path / "b", max_grad_norm=0.5, **precision)
    assert_close(weights, expected, 1e-4, 1e-5)
    ours, theirs = ([x["grad_norm"] for x in found] for found in (logs, their_logs))
    overflows = [not math.isfinite(norm) for norm in theirs]
    assert any(overflows) == ("fp16" in precision)
    assert [entry["recent_skips"] for entry in logs] == overflows
    assert_close(*([x for x in norms if math.isfinite(x)] for norms in (ours, theirs)), 1e-3)
    assert set(callback.leaf_norms()) == set(dict(trainer.model.named_parameters()))


def test_the_trainer_measures_nothing_and_tensorboard_has_our_metrics(tmp_path, monkeypatch):
    monkeypatch.delattr(torch.nn.utils, "clip_grad_norm_")
    _, logs, trainer, _ = hugging_face(tmp_path, FIXED, report_to="tensorboard")
    events = need("tensorboard.backend.event_processing.event_accumulator")
    read = events.EventAccumulator(str(next(tmp_path.glob("**/events.*")))).Reload()
    for name in ("grad_norm", "recent_clip_rate", "incidents"):
        assert_close([x.value for x in read.Scalars(f"train/{name}")], [x[name] for x in logs])
    assert not {"log", "_get_grad_norm"} & {
        k for k, x in vars(trainer).items() if not hasattr(x, "__self__")
    }


@pytest.mark.parametrize("options", [{}, {"skip_above": funclip.spike_limit(4, 20)}])
def test_the_trainer_resumes_and_meets_a_spike(tmp_path, options):
    weights, logs, *_ = hugging_face(tmp_path / "a", ADAPTIVE, options)
    checkpoint = str(tmp_path / "a" / f"checkpoint-{STOP}")
    assert_close(hugging_face(tmp_path / "b", ADAPTIVE, options, resume=checkpoint)[0], weights, 0)
    assert logs[6]["clip_threshold"] < 0.01 * logs[6]["grad_norm"]
    assert sum(entry["recent_skips"] for entry in logs) == len(options)


def test_the_trainer_judges_the_loss_that_it_logs(tmp_path):
    _, logs, _, callback = hugging_face(tmp_path, FIXED, {"skip_loss_above": 100.0})
    assert_close(callback.history()["loss"], [entry["loss"] for entry in logs], 1e-3)
    assert_close(callback.metrics()["judged_loss"], logs[-1]["loss"], 1e-3)
    assert [entry["step"] - 1 for entry in logs if entry["recent_skips"]] == [SPIKE]


def test_the_trainer_refuses_what_would_protect_nothing(tmp_path):
    with pytest.raises(ValueError, match="max_grad_norm=0"):
        hugging_face(tmp_path, FIXED, max_grad_norm=1.0)
    with pytest.raises(RuntimeError, match="keeps the gradients to itself"):
        hugging_face(tmp_path, FIXED, model=hide_gradients(Regression()))


def fit(folder, tx=None, options=None, *, model=None, resume=None, **settings):
    lightning = need("lightning.pytorch")
    callbacks = clipping("lightning", tx, options)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=END,
        callbacks=callbacks,
        logger=lightning.loggers.CSVLogger(folder),
        log_every_n_steps=1,
        default_root_dir=folder,
        enable_progress_bar=False,
        **{"accumulate_grad_batches": 2} | settings,
    )
    model = model or need("lightning_model").Model()
    trainer.fit(model, torch.utils.data.DataLoader(range(4 * STOP)), ckpt_path=resume)
    return list(model.parameters()), *callbacks[:1]


@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "16-mixed", "16-mixed, fused"])
def test_lightning_gets_the_weights_of_its_own_clipping(tmp_path, precision):
    def settings():
        if not precision.startswith("16"):
            return {"precision": precision}
        plugins, scaler = need("lightning.pytorch").plugins, torch.amp.GradScaler("cpu", 1024.0)
        return {"plugins": [plugins.MixedPrecision("16-mixed", "cpu", scaler)]}

    model = need("lightning_model").Model(fused="fused" in precision)
    weights, callback = fit(tmp_path / "a", FIXED, model=model, **settings())
    assert_close(weights, fit(tmp_path / "b", gradient_clip_val=0.5, **settings())[0], 1e-4, 1e-5)
    logged = need("pandas").read_csv(next(tmp_path.glob("a/**/metrics.csv")))
    assert set(logged["clip_threshold"]) == {0.5}
    assert logged["recent_skips"].sum() == (precision[0] == "1")
    assert "net.0.weight" in callback.leaf_norms()


@pytest.mark.parametrize("way", ["callback", "wrapper"])
def test_lightning_resumes_and_meets_a_spike(tmp_path, way):
    def run(folder, **settings):
        settings["accumulate_grad_batches"] = 1  # Lightning itself would resume out of step
        model = need("lightning_model").Model(wrapped if way == "wrapper" else None)
        return fit(
            tmp_path / folder, ADAPTIVE if way == "callback" else None, model=model, **settings
        )[0]

    run("a", max_epochs=1, limit_train_batches=STOP)
    assert_close(run("b", resume=next(tmp_path.glob("a/**/*.ckpt"))), run("c"), 0)


def test_lightning_skips_as_the_wrapper_does_under_ddp_spawn(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    options, make = {"skip_above": 1000.0}, need("lightning_model").Model
    weights, _ = fit(tmp_path / "a", ADAPTIVE, options, strategy="ddp_spawn", devices=2)
    assert funclip.History.load(tmp_path / "a/lightning_logs/version_0")["skipped"].sum() == 1
    model = make(lambda inner: wrapped(inner, **options))
    assert_close(weights, fit(tmp_path / "b", model=model)[0], 1e-5, 1e-7)


def test_lightning_judges_the_unscaled_mean_loss(tmp_path):
    plugins, scaler = need("lightning.pytorch").plugins, torch.amp.GradScaler("cpu", 1024.0)
    precision = plugins.MixedPrecision("16-mixed", "cpu", scaler)
    weights, callback = fit(tmp_path, FIXED, {"skip_loss_above": 0.0}, plugins=[precision])
    start = need("lightning_model").Model()
    assert_close(weights, list(start.parameters()), 0)
    assert_close(callback.metrics()["judged_loss"], loss_at(start.net, END - 1), 1e-2)


def test_lightning_refuses_what_would_protect_nothing(tmp_path):
    make = need("lightning_model").Model
    with pytest.raises(ValueError, match="gradient_clip_val"):
        fit(tmp_path, FIXED, gradient_clip_val=1.0)
    with pytest.raises(ValueError, match="clips already"):
        fit(tmp_path, FIXED, model=make(wrapped))
    with pytest.raises(RuntimeError, match="keeps the gradients to itself"):
        fit(tmp_path, FIXED, model=hide_gradients(make()))


@pytest.mark.parametrize("optim", ["adamw_torch", "sgd"])
def test_stabilize_has_the_weights_of_the_trainer_s_default_and_moves_in(tmp_path, optim):
    weights, *_ = hugging_face(tmp_path / "a", max_grad_norm=1.0, optim=optim)
    for name, resume in (("b", None), ("c", "a"), ("d", "b")):
        resume = resume and str(tmp_path / resume / f"checkpoint-{STOP}")
        ours, *_ = hugging_face(tmp_path / name, "stabilize", optim=optim, resume=resume)
        assert_close(ours, weights, 1e-4, 1e-6)


@pytest.mark.parametrize("route", [Route.DEVICE, Route.HOST], ids=str)
@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("trainer", ["huggingface", "lightning"])
def test_on_an_accelerator_a_fused_step_clips_and_skips(
    tmp_path, monkeypatch, trainer, is_scaled, route
):
    def run(folder):
        model = (
            Regression() if trainer == "huggingface" else need("lightning_model").Model(None, True)
        )
        passes = itertools.count()
        model.net[0].bias.register_hook(lambda grad: grad * (math.nan if next(passes) == 5 else 1))
        if trainer == "huggingface":
            settings = {"optim": "adamw_torch_fused", "fp16": is_scaled}
            weights, *_, callback = hugging_face(folder, "stabilize", model=model, **settings)
        else:
            scaler = torch.amp.GradScaler("cpu", 1024.0)
            precision = need("lightning.pytorch").plugins.MixedPrecision("16-mixed", "cpu", scaler)
            weights, callback = fit(
                folder, "stabilize", model=model, plugins=[precision] * is_scaled
            )
        return weights, callback.history()["skipped"], callback.metrics()["skipped_total"]

    expected = run(tmp_path / "a")
    take(route, monkeypatch)
    monkeypatch.delattr("funclip.bridge._grads.gradients.Gradients.scale_")  # the step must do it
    found = run(tmp_path / "b")
    assert_close(found, expected, 1e-3, 1e-5)
    assert found[1][2] == 1


def test_on_an_accelerator_another_callback_sees_clipped_gradients(tmp_path, on_device):
    transformers = need("transformers")
    seen = []

    class Looking(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **objects):
            seen.append(true_norm([p.grad for p in model.parameters()]))

    def with_looking(*arguments, callbacks, **settings):
        return transformers.Trainer(*arguments, callbacks=[Looking(), *callbacks], **settings)

    hugging_face(tmp_path, FIXED, cls=with_looking, optim="adamw_torch_fused")
    assert_close(max(seen), 0.5)


def test_stabilize_has_the_weights_of_lightning_s_clipping(tmp_path):
    weights, callback = fit(tmp_path, "stabilize", {"track_leaves": True})
    assert_close(weights, fit(tmp_path, gradient_clip_val=1.0)[0], 1e-4, 1e-6)
    assert len(callback.leaf_norms()) == len(weights)


def test_a_callback_with_a_clipper_skips_a_nan(tmp_path):
    class Model(need("lightning_model").Model):
        def training_step(self, batch):
            return super().training_step(batch) * (math.nan if batch == 3 else 1)

    weights, callback = fit(tmp_path, FIXED, model=Model())
    assert all(x.isfinite().all() for x in weights)
    assert callback.metrics()["skipped_total"] == 1


def test_a_wrapper_in_a_trainer_that_clips_too_is_refused(tmp_path):
    class Wrapping(need("transformers").Trainer):
        def create_optimizer(self, *_):
            self.optimizer = wrapped(torch.optim.SGD(self.model.parameters()))
            return self.optimizer

    with pytest.raises(ValueError, match="max_grad_norm=0"):
        hugging_face(tmp_path, cls=Wrapping, max_grad_norm=1.0)
    with pytest.raises(ValueError, match="gradient_clip_val"):
        fit(tmp_path, model=need("lightning_model").Model(wrapped), gradient_clip_val=1.0)


def test_a_callback_refuses_an_optimizer_with_several_passes(tmp_path):
    model = need("lightning_model").Model(lambda _: torch.optim.LBFGS(model.parameters()))
    with pytest.raises(ValueError, match="several passes"):
        fit(tmp_path, FIXED, model=model)


def test_frozen_parameters_are_not_blamed_on_the_engine(tmp_path):
    class Model(need("lightning_model").Model):
        def training_step(self, batch):
            return self.net(torch.ones(6, requires_grad=True)).sum()

    with pytest.raises(RuntimeError, match="parameters are frozen"):
        fit(tmp_path, FIXED, model=Model().requires_grad_(False))


def test_a_subclass_of_the_trainer_is_given_the_norm(tmp_path):
    seen = []

    class Reading(need("transformers").Trainer):
        def _maybe_log_save_evaluate(self, loss, grad_norm, *args, **kwargs):
            seen.append(float(grad_norm))
            super()._maybe_log_save_evaluate(loss, grad_norm, *args, **kwargs)

    _, logs, *_ = hugging_face(tmp_path, FIXED, cls=Reading)
    assert_close(seen[:END], [entry["grad_norm"] for entry in logs])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
def test_lightning_s_accumulation_may_end_with_no_loss(tmp_path, fused, scaled):
    class Model(need("lightning_model").Model):
        def training_step(self, batch):
            return None if batch == 3 else super().training_step(batch)

    def run(tx, **settings):
        plugins, scaler = need("lightning.pytorch").plugins, torch.amp.GradScaler("cpu", 1024.0)
        settings["plugins"] = [plugins.MixedPrecision("16-mixed", "cpu", scaler)] * scaled
        model = Model(fused=fused and tx is not None)
        return fit(tmp_path, tx, model=model, max_epochs=1, limit_train_batches=8, **settings)[0]

    assert_close(run(FIXED), run(None, gradient_clip_val=0.5), 1e-4, 1e-5)


@pytest.mark.parametrize("options", [{}, {"skip_loss_above": 1e9}])
def test_lightning_s_second_optimizer_may_start_late(tmp_path, options):
    class Model(need("lightning_model").Model):
        automatic_optimization = False

        def training_step(self, batch):
            self.zero_grad()
            self.net[0].requires_grad_(bool(batch >= 2))
            self.manual_backward(self.net(torch.ones(6)).square().sum())
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(self.net[i].parameters(), 0.01) for i in (0, 2)]

    settings = {"accumulate_grad_batches": 1, "max_epochs": 1, "limit_train_batches": 4}
    _, callback = fit(tmp_path, FIXED, options, model=Model(), **settings)
    states = [x["state"] for x in callback.state_dict()["optimizers"]]
    assert [state["clip_state/step_count"] for state in states] == [2, 4]
    for history in (
        callback.history(),
        funclip.History.load(tmp_path / "lightning_logs/version_0"),
    ):
        assert [sum(history[f"{i}/grad_norm"] > 0) for i in (0, 1)] == [2, 4]
        assert {"0/net.0.bias", "1/net.2.bias"} <= set(history.leaf_columns())


def test_lightning_keeps_a_module_s_own_grad_norm(tmp_path):
    class Model(need("lightning_model").Model):
        def on_before_optimizer_step(self, optimizer):
            self.log("grad_norm", -1.0, prog_bar=True)

    fit(tmp_path, FIXED, model=Model())
    logged = need("pandas").read_csv(next(tmp_path.glob("**/metrics.csv")))
    assert set(logged["grad_norm"].dropna()) == {-1}
    assert logged["clip_threshold"].count() == END


def test_lightning_forgets_a_checkpoint_that_it_only_validated(tmp_path):
    class Model(need("lightning_model").Model):
        def validation_step(self, batch):
            pass

    fit(tmp_path, ADAPTIVE)
    (callback,), data = clipping("lightning", ADAPTIVE, {}), torch.utils.data.DataLoader(range(2))
    options = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
    trainer = need("lightning.pytorch").Trainer(
        max_steps=1, callbacks=[callback], default_root_dir=tmp_path, **options
    )
    trainer.validate(Model(), data, next(tmp_path.glob("**/*.ckpt")))
    trainer.fit(Model(), data)
    assert callback.state_dict()["optimizers"][0]["state"]["clip_state/step_count"] == 1


def eventful(net, step):
    """A spike in one layer at step 17, and a NaN batch at step 23."""
    x = torch.randn(16, 6, generator=torch.Generator().manual_seed(step))
    loss = net(x * torch.nan if step == 23 else x).square().mean()
    return loss + 1e3 * net[0][2].bias.sum() * (step == 17)


@pytest.mark.parametrize("trainer", ["huggingface", "lightning"])
def test_what_happens_between_log_lines_leaves_a_trace(tmp_path, caplog, trainer):
    net = torch.nn.Sequential(mlp(), torch.nn.BatchNorm1d(3))
    (callback,), data = clipping(trainer, "stabilize", {}), range(1, 31)
    if trainer == "lightning":
        lightning, model = need("lightning.pytorch"), need("lightning_model").Model()
        model.net, model.training_step = net, lambda step: eventful(net, int(step))
        options = {"logger": lightning.loggers.CSVLogger(tmp_path), "enable_checkpointing": False}
        run = lightning.Trainer(
            accelerator="cpu", max_epochs=1, log_every_n_steps=10, callbacks=[callback], **options
        )
        run.fit(model, torch.utils.data.DataLoader(data))
        logs = need("pandas").read_csv(next(tmp_path.glob("**/metrics.csv"))).to_dict("records")
    else:
        transformers, model = need("transformers"), Regression()
        model.net, model.forward = net, lambda labels: {"loss": eventful(net, int(labels))}
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=30,
            logging_steps=10,
            max_grad_norm=0,
            use_cpu=True,
            per_device_train_batch_size=1,
            train_sampling_strategy="sequential",
        )
        rows = [{"labels": step} for step in data]
        run = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[callback])
        run.train()
        logs = run.state.log_history[:3]
    spike, nan = callback.incidents()
    assert (spike.step, spike.layers[0], nan.step) == (17, "net.0.2.bias", 23)
    warned = [x.message for x in caplog.records if x.name == "funclip"]
    assert warned == [str(replace(x, recovered=False, loss_after=None)) for x in (spike, nan)]
    assert [x["incidents"] for x in logs] == [0, 1, 2]
    assert logs[1].get("incident") == ("spike at step 17" if trainer == "huggingface" else None)
    ours = {"grad_norm", "grad_norm_max", "clip_threshold", "recent_clip_rate", "recent_skips"}
    assert logs[0].keys() - {"step", "epoch", "loss", "learning_rate"} == {*ours, "incidents"}
    assert [x["grad_norm_max"] > 100 for x in logs] == [False, True, False]
    assert [x["recent_skips"] for x in logs] == [0, 0, 1]
    recent = sum(x["recent_clip_rate"] for x in logs) / 3
    assert recent == pytest.approx(callback.metrics()["clip_rate"])
    assert net[1].running_mean.isfinite().all()


@pytest.mark.parametrize("folder", ["a", "b"], ids=["in place", "elsewhere"])
def test_the_trainer_s_record_carries_on_from_the_checkpoint(tmp_path, folder):
    _, logs, _, whole = hugging_face(tmp_path / "a", "stabilize")
    assert_close(funclip.History.load(tmp_path / "a")["loss"], [x["loss"] for x in logs], 1e-3)
    resume = str(tmp_path / "a" / f"checkpoint-{STOP}")
    *_, resumed = hugging_face(tmp_path / folder, "stabilize", resume=resume)
    for history in (resumed.history(), funclip.History.load(tmp_path / folder)):
        assert list(history) == list(whole.history())
        assert_close(history.leaf_columns(), whole.history().leaf_columns(), 0)
        assert [(x.step, x.kind) for x in history.incidents()] == [(SPIKE + 1, "spike")]
    assert len(list(tmp_path.glob("**/earlier-*"))) == (folder == "a")
    from_its_log = funclip.History.load(tmp_path / folder / f"checkpoint-{END}")
    assert [x.step for x in from_its_log.incidents()] == [SPIKE + 1]


def test_lightning_s_record_follows_a_resume_into_its_new_folder(tmp_path):
    settings = {"accumulate_grad_batches": 1}
    fit(tmp_path, "stabilize", max_epochs=1, limit_train_batches=SPIKE + 1, **settings)
    _, callback = fit(tmp_path, "stabilize", resume=next(tmp_path.glob("**/*.ckpt")), **settings)
    history = funclip.History.load(tmp_path / "lightning_logs" / "version_1")
    assert history["step"].tolist() == list(range(1, END + 1))
    assert_close(history["loss"][0], loss_at(mlp(), 0))
    assert [x.step for x in history.incidents()] == [x.step for x in callback.incidents()] == [7]


def test_the_report_is_of_the_latest_run_in_the_trainer_s_folder(tmp_path, capsys):
    def is_of_the_record():
        main(["report", str(tmp_path)])
        return "funclip-record'" in capsys.readouterr().out

    *_, trainer, _ = hugging_face(tmp_path, "stabilize")
    trainer.state.save_to_json(tmp_path / "trainer_state.json")
    assert is_of_the_record()
    _, logs, *_ = hugging_face(tmp_path, max_grad_norm=0.01)
    assert not is_of_the_record()
    assert_close(funclip.History.load(tmp_path)["loss"], [x["loss"] for x in logs])


def test_the_report_is_of_the_latest_run_whatever_its_optimizers(tmp_path):
    class Model(need("lightning_model").Model):
        automatic_optimization = False

        def training_step(self, batch):
            self.manual_backward(self.net(torch.ones(6)).sum())
            for optimizer in self.optimizers() if count > 1 else [self.optimizers()]:
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD([p]) for p in list(self.parameters())[:count]]

    for count in (1, 3, 2, 1):
        fit(tmp_path, FIXED, {"record": tmp_path / "a"}, model=Model(), accumulate_grad_batches=1)
        names = funclip.History.load(tmp_path / "a").columns()
        assert sum(name.endswith("grad_norm") for name in names) == count


@pytest.mark.parametrize("options", [{"record": False}, {"incidents": False}])
def test_a_callback_may_write_no_record(tmp_path, options):
    hugging_face(tmp_path, "stabilize", options)
    assert not list(tmp_path.glob("**/*.rows"))


def test_a_reward_that_lightning_logs_sets_rl_and_on_incident_is_called(tmp_path):
    class Agent(need("lightning.pytorch").LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            self.log("train/reward", 1.0)
            step = self.global_step + 1
            return self.weight * (math.nan if step == 50 else 1) + step**2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    seen = []
    callbacks = clipping("lightning", "stabilize", {"on_incident": seen.append})
    need("lightning.pytorch").Trainer(
        accelerator="cpu",
        callbacks=callbacks,
        default_root_dir=tmp_path,
        logger=False,
        max_epochs=1,
    ).fit(Agent(), torch.utils.data.DataLoader(range(60)))
    assert [(x.step, x.kind) for x in seen] == [(50, "nonfinite")]


def test_a_second_fit_carries_the_record_on(tmp_path):
    (callback,), model = clipping("lightning", "stabilize", {}), need("lightning_model").Model()
    trainer = need("lightning.pytorch").Trainer(
        accelerator="cpu", callbacks=[callback], default_root_dir=tmp_path, logger=False
    )
    for trainer.fit_loop.max_epochs in (1, 2):
        trainer.fit(model, torch.utils.data.DataLoader(range(4)))
    assert funclip.History.load(tmp_path)["step"].tolist() == list(range(1, 9))
