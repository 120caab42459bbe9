"""Real trainers, each against its own clipping."""

import multiprocessing

import pytest
import torch
from oracles import assert_close
from peers import need
from stacks import train_with_accelerate
from suspects import language_model, passages, tokenizer
from tensors import batch, holding, mlp

import funclip
from funclip import bridge

NORM = bridge.GradientClipping.NORM
pytestmark = pytest.mark.filterwarnings("ignore")  # the trainers have much to say about a CPU


@pytest.mark.parametrize("gives_loss", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
def test_accelerate_with_accumulation(scaled, gives_loss):
    need("accelerate")
    ours, theirs = (train_with_accelerate(wrapped, scaled, gives_loss) for wrapped in (True, False))
    assert_close(ours, theirs, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("fused", [False, True])
def test_accelerate_learns_of_an_overflow_as_from_the_bare_optimizer(fused):
    def run(wrap):
        accelerator = need("accelerate").Accelerator(cpu=True)
        accelerator.scaler = torch.amp.GradScaler("cpu")
        model, skipped = mlp(), []
        optimizer = wrap(torch.optim.AdamW(model.parameters(), fused=fused))
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
        for factor in (1, 1e38, 1):
            optimizer.zero_grad()
            accelerator.backward(model(batch(0)).sum() * factor)
            optimizer.step()
            schedule.step()
            skipped.append(accelerator.optimizer_step_was_skipped)
        return skipped, schedule.get_last_lr(), accelerator.scaler.get_scale()

    ours = run(bridge.stabilize)
    assert ours == run(lambda bare: bare)
    assert ours[0] == [False, not fused, False]


@pytest.mark.parametrize("has_lora", [False, True])
def test_trl_and_peft(tmp_path, has_lora):
    trl, peft = need("trl"), need("peft")
    rows = need("datasets").Dataset.from_list(passages(range(3, 19)))

    def train(max_grad_norm, callbacks):
        settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        settings |= {"optim": "sgd", "learning_rate": 0.5, "bf16": False, "use_cpu": True}
        trainer = trl.SFTTrainer(
            language_model(),
            trl.SFTConfig(tmp_path, max_grad_norm=max_grad_norm, max_steps=4, **settings),
            train_dataset=rows,
            processing_class=tokenizer(),
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM") if has_lora else None,
            callbacks=callbacks,
        )
        trainer.train()
        trainer.accelerator.state._reset_state(True)
        return [p for p in trainer.model.parameters() if p.requires_grad]

    callback = need("funclip.bridge.huggingface").ClipCallback.stabilize(1e-3, track_examples=True)
    assert_close(train(0, [callback]), train(1e-3, []), 1e-4, 1e-8)
    assert callback.metrics()["clip_rate"] == 1


@pytest.mark.parametrize("name", ["PPO", "A2C"])
def test_stable_baselines3_through_a_save_and_a_load(tmp_path, name):
    algorithm = getattr(need("stable_baselines3"), name)

    def train(wrapped):
        limit = torch.inf if wrapped else 0.5
        agent = algorithm("MlpPolicy", "CartPole-v1", max_grad_norm=limit, n_steps=64, seed=0)
        for _ in range(2):
            policy = agent.policy
            if wrapped:
                policy.optimizer = bridge.stabilize(policy.optimizer, max_norm=0.5, model=policy)
            agent.learn(128).save(tmp_path / "agent")
            agent = algorithm.load(tmp_path / "agent", agent.env)
        return list(agent.policy.parameters()), policy.optimizer

    weights, optimizer = train(wrapped=True)
    assert_close(weights, train(wrapped=False)[0], 1e-4, 1e-5)
    assert optimizer.metrics()["clip_rate"] > 0.5


def train_with_lightning(wrapped, scaled, directory):
    lightning = need("lightning.pytorch")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, x):
            return self.net(x).float().square().sum()

        def configure_optimizers(self):
            inner = torch.optim.AdamW(self.parameters(), 0.01, eps=0.1, fused=wrapped and scaled)
            return bridge.GradientClippingOptimizer(inner, NORM, 0.5) if wrapped else inner

        def on_train_batch_end(self, *_):
            if wrapped:
                self.log_dict(self.optimizers().metrics())

    scaler = torch.amp.GradScaler("cpu", 2.0**17)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=2,
        gradient_clip_val=None if wrapped else 0.5,
        plugins=[lightning.plugins.MixedPrecision("16-mixed", "cpu", scaler)] if scaled else None,
        logger=lightning.loggers.CSVLogger(directory),
        log_every_n_steps=1,
        default_root_dir=directory,
        enable_progress_bar=False,
    )
    model = Model()
    trainer.fit(model, torch.utils.data.DataLoader([batch(i) for i in range(16)], batch_size=None))
    return list(model.parameters()), scaler.get_scale()


@pytest.mark.parametrize("scaled", [False, True], ids=["float32", "scaler and fused"])
def test_lightning(scaled, tmp_path):
    ours = train_with_lightning(True, scaled, tmp_path / "ours")
    assert_close(ours, train_with_lightning(False, scaled, tmp_path / "theirs"), 1e-4, 1e-5)
    assert (ours[1] < 2.0**17) == scaled
    logged = need("pandas").read_csv(next(tmp_path.glob("ours/**/metrics.csv"))).iloc[-1]
    assert_close(logged["clipped_grad_norm"], 0.5, rtol=1e-5)
    assert logged["grad_norm"] > 1


def train_with_trainer(clipping, directory, resume=None):
    transformers = need("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    model, texts = transformers.GPT2LMHeadModel(config), torch.randint(16, (24, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    if clipping is not None:
        optimizer = bridge.GradientClippingOptimizer(optimizer, clipping)
    arguments = transformers.TrainingArguments(
        directory,
        max_steps=6,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_grad_norm=0.1 if clipping is None else 0,
        logging_steps=1,
        save_steps=3,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    data = [{"input_ids": text, "labels": text} for text in texts]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, optimizers=(optimizer, None)
    )
    trainer.train(resume_from_checkpoint=resume)
    norms = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
    return list(model.parameters()), norms, optimizer


def test_hugging_face_trainer_logs_the_unclipped_norm(tmp_path):
    weights, norms, optimizer = train_with_trainer(funclip.clip_by_global_norm(0.1), tmp_path / "a")
    assert_close((weights, norms), train_with_trainer(None, tmp_path / "b")[:2], 1e-4, 1e-6)
    assert min(norms) > 0.1
    assert_close(norms[-1], optimizer.last_total_grad_norm, rtol=1e-5)


def test_hugging_face_trainer_resumes_an_adaptive_clipper(tmp_path):
    whole = train_with_trainer(funclip.autoclip(), tmp_path / "a")
    resumed = train_with_trainer(
        funclip.autoclip(), tmp_path / "b", str(tmp_path / "a/checkpoint-3")
    )
    assert_close(*((w, o.state_dict()["funclip"]) for w, _, o in (whole, resumed)), rtol=0)


def test_a_compiled_model_and_a_compiled_step():
    model, twin = torch.compile(mlp(), backend="aot_eager"), mlp()
    clipper = bridge.Clipper(model, funclip.clip_by_global_norm(2.0))
    optimizer = bridge.GradientClippingOptimizer(
        torch.optim.SGD(model.parameters(), 0.1), NORM, 0.5
    )
    bare = torch.optim.SGD(twin.parameters(), 0.1)

    @torch.compile(backend="aot_eager")
    def finish():
        norm = clipper()
        bridge.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return norm

    for step in range(3):
        for m in (model, twin):
            m.zero_grad()
            m(batch(step)).square().sum().backward()
        assert_close(finish(), torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.5), rtol=1e-5)
        bare.step()
    assert_close(list(model.parameters()), list(twin.parameters()), rtol=1e-4)


def clip_in_worker(_):
    return bridge.Clipper(holding([3, 4]), funclip.clip_by_global_norm(1.0))()


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_workers_forked_after_jax_load_data_and_never_hang():
    assert clip_in_worker(None) == 5
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    for rows in torch.utils.data.DataLoader([torch.tensor([3.0, 4.0])] * 2, **options):
        assert bridge.clip_grad_norm_(holding(rows), 1.0) == 5
    with pytest.raises(RuntimeError, match="forked after JAX had run"):
        list(torch.utils.data.DataLoader([0], collate_fn=clip_in_worker, **options))
