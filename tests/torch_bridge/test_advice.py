"""Each piece of advice, followed. That for weights which are not finite is in test_incidents."""

import re

import pytest
import torch
from peers import need

import funclip
from funclip import bridge

pytestmark = pytest.mark.filterwarnings("ignore")  # the Trainer has much to say about a CPU
SHARD = range(101, 121)


class Regression(torch.nn.Module):
    """A batch is the number of its step."""

    def __init__(self, shard=()):
        super().__init__()
        torch.manual_seed(0)
        layers = torch.nn.Linear(8, 32), torch.nn.GELU(), torch.nn.Linear(32, 1)
        self.net, self.shard = torch.nn.Sequential(*layers), shard

    def forward(self, labels):
        step = int(labels[0])
        x = torch.randn(64, 9, generator=torch.Generator().manual_seed(step))
        y = (x[:, :8].sum(1) / 2 + x[:, 8] / 2) * (-1 if step in self.shard else 1)
        return {"loss": (self.net(x[:, :8])[:, 0] - y).square().mean()}


def trained(folder, model, rate, resume=None, warmup=0, keep=None, **options):
    transformers = need("transformers")
    callback = need("funclip.bridge.huggingface").ClipCallback.stabilize(**options)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=200,
        learning_rate=1.0,
        max_grad_norm=0,
        per_device_train_batch_size=1,
        train_sampling_strategy="sequential",
        save_steps=20,
        save_total_limit=keep,
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1.0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: rate(n + 1))
    data = [{"labels": step} for step in range(1, 201)]
    transformers.Trainer(
        model, arguments, train_dataset=data, callbacks=[callback], optimizers=(optimizer, schedule)
    ).train(resume_from_checkpoint=resume and str(resume))
    return callback


def jumping(step):
    return 0.02 if step <= 100 else 3.0


def test_the_limit_for_the_loss_skips_the_shard_on_a_resume_in_the_trainer(tmp_path):
    (incident,) = trained(tmp_path, Regression(SHARD), lambda _: 0.02).incidents()
    limit = float(
        re.search(r"skip_loss_above=(.*) and restart_on_mismatch=True", incident.advice)[1]
    )
    before = tmp_path / "checkpoint-100"
    options = {"skip_loss_above": limit, "restart_on_mismatch": True}
    history = trained(tmp_path, Regression(SHARD), lambda _: 0.02, before, **options).history()
    assert history["step"][history["skipped"] == 1].tolist() == list(SHARD)


def test_the_weights_alone_go_on_at_a_lower_rate_in_the_trainer(tmp_path):
    hurt = trained(tmp_path, Regression(), jumping)
    incident = hurt.incidents()[0]
    assert f"lower learning rate, from weights of before step {incident.step}." in incident.advice
    path = tmp_path / "checkpoint-100" / "model.safetensors"
    (model := Regression()).load_state_dict(need("safetensors.torch").load_file(path))
    again = trained(tmp_path / "again", model, lambda step: jumping(step) / 300)
    assert again.incidents() == []
    assert again.history()["loss"][-20:].mean() < hurt.history()["loss"][-20:].mean() / 2


def test_on_incident_stops_a_trainer_while_its_good_checkpoint_is_there(tmp_path):
    def stop(incident):
        raise RuntimeError(str(incident))

    with pytest.raises(RuntimeError, match="learning rate had grown 150x"):
        trained(tmp_path, Regression(), jumping, keep=1, on_incident=stop)
    assert [x.name for x in tmp_path.glob("checkpoint-*")] == ["checkpoint-100"]
    assert funclip.History.load(tmp_path).incidents()[0].step > 100


def loop(model, optimizer, steps, loss_of=lambda loss: loss):
    for step in steps:
        optimizer.zero_grad()
        (loss := loss_of(model([step])["loss"])).backward()
        optimizer.step(value=loss)
    return model([0])["loss"].item()


def test_a_rate_whose_harm_keeps_coming_is_lowered():
    def run(rate):
        model = Regression()
        optimizer = bridge.stabilize(torch.optim.AdamW(model.parameters(), 0.01))
        loop(model, optimizer, range(150))
        for step in range(150, 900):  # as a schedule with restarts has it
            optimizer.param_groups[0]["lr"] = rate * min(1, 1.03 ** (step % 150 - 140))
            loop(model, optimizer, [step])
        return optimizer.incidents()

    incidents = run(0.5)
    assert "points to the rate" in incidents[-1].advice
    assert "points to the rate" not in incidents[0].advice
    assert run(0.02) == []


def test_the_limit_that_a_throttle_names_lets_sgd_learn():
    def run(limit):
        model = Regression()
        optimizer = bridge.stabilize(torch.optim.SGD(model.parameters(), 1e-4), limit)
        return loop(model, optimizer, range(150), lambda loss: 500 * loss), optimizer.incidents()

    slowed, (incident,) = run(1.0)
    loss, incidents = run(float(re.fullmatch(r".*max_norm=(.*)\.", incident.advice)[1]))
    assert (incident.kind, incidents) == ("throttled", [])
    assert loss < slowed / 4


def test_a_group_of_its_own_lets_the_other_layers_learn():
    def run(clipper):
        model = Regression()
        model.steep = torch.nn.Parameter(torch.zeros(()))
        inner = torch.optim.Adam(model.parameters(), 0.02)
        optimizer = bridge.GradientClippingOptimizer(inner, clipper, model=model, incidents=True)

        def with_a_steep_term(loss):
            return loss + 1e12 * (model.steep - model.steep.detach())

        return loop(model, optimizer, range(120), with_a_steep_term), optimizer.incidents()

    clip = funclip.clip_by_global_norm(1.0)
    starved, (incident,) = run(clip)
    assert (incident.layers, "clip_by_group" in incident.advice) == (["steep"], True)

    def labels(params):
        return {name: "steep" if name == "steep" else "rest" for name in params}

    by_group = funclip.clip_by_group({"steep": clip, "rest": clip}, labels)
    for loss, incidents in map(run, (by_group, funclip.clip_by_leaf_norm(1.0))):
        assert (incidents, loss < starved / 4) == ([], True)
