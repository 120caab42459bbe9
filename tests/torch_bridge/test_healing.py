"""heal=True, in the wrapper and in both callbacks."""

import copy
import io
import pickle
from pathlib import Path

import jax.numpy as jnp
import optax
import pytest
import torch
from healing import END, SHARD, START, Regression, held_out, jumping
from oracles import assert_close
from peers import need

import funclip
from funclip import bridge

pytestmark = pytest.mark.filterwarnings("ignore")  # the trainers have much to say about a CPU
SAVED = Path(__file__).parents[1] / "saved" / "healing-1"


def steady(step):
    return 0.01


def wrapped(model, heal=True, rate=steady, **settings):
    inner = torch.optim.AdamW(model.parameters(), 1.0, **settings)
    optimizer = bridge.stabilize(inner, model=model, heal=heal)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: rate(n + 1))


def train(model, optimizer, schedule, steps=range(1, END), way="plain", between=lambda _: None):
    scaler = torch.amp.GradScaler("cpu", enabled=way == "scaler")
    parts = 2 if way == "accumulation" else 1
    for step in steps:

        def passes(step=step):
            optimizer.zero_grad()
            total = 0
            for part in range(parts):
                loss = model([step], part)["loss"] / parts
                scaler.scale(loss).backward()
                total += loss.detach()
            return total

        if way == "closure":
            optimizer.step(passes)
        else:
            scaler.step(optimizer, value=passes())
        scaler.update()
        schedule.step()
        between(step)
    return optimizer


@pytest.mark.parametrize("fused", [False, True])
def test_with_nothing_wrong_the_weights_are_the_same_to_the_bit(cpu_route, fused):
    models = Regression(), Regression()
    for model, heal in zip(models, (False, True), strict=True):
        optimizer = train(model, *wrapped(model, heal, fused=fused), range(1, 70))
    assert_close(*(model.state_dict() for model in models), 0)
    assert (optimizer.incidents(), optimizer.metrics()["rate_factor"]) == ([], 1)


@pytest.mark.parametrize("way", ["plain", "accumulation", "scaler", "closure"])
def test_a_shard_is_skipped_and_nothing_sees_a_trial_s_weights(cpu_route, way):
    model, seen = Regression(SHARD), {}

    def look(step):
        seen[step] = copy.deepcopy(model.state_dict()), held_out(model)

    optimizer = train(model, *wrapped(model, fused=True), way=way, between=look)
    (incident,) = optimizer.incidents()
    assert (incident.step, incident.kind, incident.cause) == (START, "loss_rise", "data")
    assert f"failed on steps {START} to {SHARD[-1]} too" in str(incident)
    last_taken = START - 1 if cpu_route.name == "CPU" else START + 2
    for step in range(last_taken, SHARD[-1] + 3):
        assert_close(seen[step], seen[last_taken], 0)
    history, metrics = optimizer.history(), optimizer.metrics()
    assert history["step"].tolist() == list(range(1, END))
    assert (metrics["skipped_total"], metrics["rate_factor"]) == (history["skipped"].sum(), 1)
    assert held_out(model) < 0.4


@pytest.mark.parametrize("way", ["plain", "accumulation", "scaler"])
def test_too_high_a_rate_is_undone_and_lowered(cpu_route, way, caplog):
    model, alone = Regression(), Regression()
    optimizer, schedule = wrapped(model, rate=jumping, fused=True)
    train(model, optimizer, schedule, way=way)
    assert any("Went back to them, and halved the rate." in x for x in caplog.messages)
    assert optimizer.incidents()[0].cause == "steps"
    losses = []  # left alone it thrashes, so any one step's loss is luck
    unhealed = wrapped(alone, heal=False, rate=jumping)
    train(alone, *unhealed, way=way, between=lambda _: losses.append(held_out(alone)))
    assert held_out(model) < 0.6 < 1 < sum(losses[-50:]) / 50
    factor = optimizer.metrics()["rate_factor"]
    assert (optimizer.param_groups[0]["lr"], factor < 0.2) == (2.0, True)
    assert_close(optimizer.history()["learning_rate"][-1], 2 * factor)


def test_the_lower_rate_holds_over_a_resume_under_a_scheduler_that_reads_the_rate():
    def make():
        model = Regression()
        inner = torch.optim.AdamW(model.parameters(), 0.01)
        optimizer = bridge.stabilize(inner, model=model, heal=True)
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [START], 200)

    train(*(whole := make()))
    torch.save([x.state_dict() for x in whole], file := io.BytesIO())
    for part, saved in zip(resumed := make(), torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(saved)
    for parts in (whole, resumed):
        optimizer = train(*parts, range(END, END + 5))
    assert_close(resumed[0].state_dict(), whole[0].state_dict(), 0)
    assert optimizer.metrics()["rate_factor"] == whole[1].metrics()["rate_factor"] < 1
    assert optimizer.history()["step"][-1] == END + 4
    assert optimizer.incidents()[0].cause == "steps"


def test_a_stored_checkpoint_keeps_its_rate_and_its_incidents():
    optimizer, _ = wrapped(Regression())
    optimizer.load_state_dict(torch.load(SAVED / "wrapper.pt", weights_only=True))
    assert optimizer.metrics()["rate_factor"] == 0.125
    assert [(x.step, x.cause) for x in optimizer.incidents()] == [(START + 1, "steps")]
    state = pickle.loads((SAVED / "state.pickle").read_bytes())
    fresh = funclip.Healer.wrap(optax.adam(0.1))
    assert fresh.update(jnp.ones(2), state)[0].tolist() == pytest.approx([-0.05, -0.05], 1e-4)


def test_a_deep_copy_heals_its_own_model():
    model = Regression()
    model, optimizer = copy.deepcopy((model, wrapped(model)[0]))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, jumping)
    assert train(model, optimizer, schedule).incidents()[0].cause == "steps"


def test_the_shard_s_rows_are_still_suspects():
    model = Regression(SHARD, torch.nn.LayerNorm)
    inner = torch.optim.AdamW(model.parameters(), 1.0)
    optimizer = bridge.stabilize(inner, model=model, heal=True, track_examples=True)
    train(model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, steady))
    (incident,) = optimizer.incidents()
    assert (incident.cause, incident.examples[0].step in SHARD) == ("data", True)


def test_nan_weights_are_undone(cpu_route):
    def spoil(step):
        if step == START:
            model.net[0].weight.data[0, 0] = torch.nan

    model = Regression()
    optimizer = train(model, *wrapped(model), between=spoil)
    assert [(x.kind, x.cause) for x in optimizer.incidents()] == [("nonfinite", "steps")]
    assert held_out(model) < 0.4


def test_it_gives_up_loudly_with_the_good_weights_in_place(tmp_path):
    model = Regression()
    inner = torch.optim.AdamW(model.parameters(), 1.0)
    optimizer = bridge.stabilize(inner, model=model, heal=True, record=tmp_path)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.01 if n < START else 1e4)
    with pytest.raises(RuntimeError, match="gave up"):
        train(model, optimizer, schedule, range(1, 400))
    assert held_out(model) < 0.4
    assert funclip.History.load(tmp_path)["trial_gave_up"][-1] == 1


def test_under_lora_only_what_trains_is_copied():
    peft = need("peft")
    config = peft.LoraConfig(target_modules=["0", "3"])
    model = peft.get_peft_model(Regression(norm=torch.nn.LayerNorm), config)
    optimizer = train(model, *wrapped(model, rate=jumping))
    assert (optimizer.incidents()[0].cause, held_out(model) < 0.6) == ("steps", True)
    copied = optimizer._watch.healer.healing._copies[0].weights.values()
    assert sum(x.numel() for x in copied) == model.get_nb_trainable_parameters()[0]


def test_a_compiled_model_is_healed_and_a_compiled_function_refused():
    class Compiled(Regression):
        def __init__(self):
            super().__init__()
            self.net = torch.compile(self.net, backend="eager")

    model = Compiled()
    assert train(model, *wrapped(model, rate=jumping)).incidents()[0].cause == "steps"
    model = torch.nn.Linear(2, 1)
    optimizer, _ = wrapped(model)
    (loss := torch.compile(lambda x: model(x).sum(), backend="eager")(torch.ones(2))).backward()
    with pytest.raises(RuntimeError, match="saw no call of the model"):
        optimizer.step(value=loss)


def test_what_it_can_t_undo_is_refused_before_a_step():
    class Lookahead(torch.optim.AdamW):
        pass

    model = Regression()
    for kind, options, cause in [
        (Lookahead, {"model": model}, "under Lookahead, which may keep its own copy"),
        (torch.optim.ASGD, {"model": model}, "under ASGD"),
        (torch.optim.AdamW, {"model": model, "rl": True}, "reinforcement learning"),
        (torch.optim.AdamW, {}, "needs the model"),
    ]:
        with pytest.raises(ValueError, match=cause):
            bridge.stabilize(kind(model.parameters()), heal=True, **options)
    optimizer, _ = wrapped(model)
    model([1])["loss"].backward()
    with pytest.raises(ValueError, match="needs the loss"):
        optimizer.step()
    assert not optimizer.state


def in_hugging_face(folder, model, rate, look, **options):
    transformers = need("transformers")
    callback = need("funclip.bridge.huggingface").ClipCallback.stabilize(**options)

    class Looking(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            look(state.global_step + 0.5)

        def on_step_end(self, args, state, control, **_):
            look(state.global_step)

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=END,
        max_grad_norm=0,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1.0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: rate(n + 1))
    data = [{"labels": 1 + n // 2} for n in range(2 * END)]
    parts = {"callbacks": [Looking(), callback], "optimizers": (optimizer, schedule)}
    transformers.Trainer(model, arguments, train_dataset=data, **parts).train()
    return callback


def in_lightning(folder, model, rate, look, **options):
    pl = need("lightning.pytorch")
    callback = need("funclip.bridge.lightning").ClipCallback.stabilize(**options)

    class Looking(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            look((batch_idx + 1) / 2)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(batch)["loss"]

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 1.0)
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: rate(n + 1))
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    pl.Trainer(
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=2,
        callbacks=[Looking(), callback],
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
    ).fit(Module(), torch.utils.data.DataLoader([1 + n // 2 for n in range(2 * END)]))
    return callback


@pytest.mark.parametrize("fit", [in_hugging_face, in_lightning])
class TestInATrainer:
    def test_a_shard(self, tmp_path, fit):
        model, seen = Regression(SHARD), {}

        def look(step):
            seen[step] = copy.deepcopy(model.state_dict() if step % 1 == 0 else model.net[0].weight)

        (incident,) = fit(tmp_path, model, steady, look, heal=True).incidents()
        assert (incident.step, incident.cause) == (START, "data")
        for step in SHARD:
            assert_close(seen[step], seen[START - 1], 0)
            assert_close(seen[step + 0.5], seen[START - 1]["net.0.weight"], 0)

    def test_a_rate(self, tmp_path, fit):
        callback = fit(tmp_path, model := Regression(), jumping, id, heal=True)
        assert (callback.incidents()[0].cause, held_out(model) < 0.6) == ("steps", True)
        assert callback.metrics()["rate_factor"] < 0.2
        assert "halved the rate" in funclip.History.load(tmp_path)._repr_html_()

    def test_nothing_wrong(self, tmp_path, fit):
        models = Regression(), Regression()
        for model, heal in zip(models, (False, True), strict=True):
            fit(tmp_path, model, steady, id, heal=heal)
        assert_close(*(model.state_dict() for model in models), 0)


if __name__ == "__main__":  # in a new folder of tests/saved
    stored = Regression()
    healed = train(stored, *wrapped(stored, rate=jumping), range(1, START + 16))
    torch.save(healed.state_dict(), "wrapper.pt")
    adam = funclip.Healer.wrap(optax.adam(0.1)).init(jnp.zeros(2))
    Path("state.pickle").write_bytes(pickle.dumps(adam._replace(rate_factor=jnp.float32(0.5))))
