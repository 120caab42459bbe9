"""From a warning to the row of the data set, in real trainers."""

import pytest
import torch
from oracles import assert_close
from peers import need
from suspects import (
    Regressor,
    bias_norms,
    language_model,
    padded,
    passages,
    rows,
    table,
    token_losses,
    tokenizer,
    trained,
)

pytestmark = pytest.mark.filterwarnings("ignore")  # the trainers have much to say about a CPU
BAD = [17, 58, 83]


@pytest.mark.parametrize("workers", [0, 1])
def test_rows_are_named_through_shuffling_accumulation_and_a_resume(tmp_path, caplog, workers):
    settings = {"gradient_accumulation_steps": 2, "dataloader_num_workers": workers}
    settings |= {"num_train_epochs": 2, "save_steps": 5}
    trainer, callback = trained(tmp_path / "a", Regressor(), rows(101, BAD), **settings)
    assert sorted(x.index for x in callback.suspects(3)) == BAD
    assert callback.suspects()[3].ratio < 5
    for step, batches in callback.batches().items():
        suspect = next(x.examples[0] for x in callback.incidents() if x.examples[0].step == step)
        batch = batches[suspect.micro_batch]
        assert_close(batch["x"][suspect.row], table(101)[0][suspect.index], 0)
    assert f"row {callback.incidents()[0].examples[0].index} of the data set" in caplog.text

    resume = str(tmp_path / "a" / "checkpoint-5")
    _, resumed = trained(tmp_path / "b", Regressor(), rows(101, BAD), resume=resume, **settings)
    assert sorted(x.index for x in resumed.suspects(3)) == BAD
    twin, _ = trained(tmp_path / "c", Regressor(), rows(101, BAD), track=False, **settings)
    assert_close(trainer.model.state_dict(), twin.model.state_dict(), 0)
    assert not any(module._forward_hooks for module in trainer.model.modules())


def test_a_stream_has_no_indices(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(rows(40, [17]))

    _, callback = trained(tmp_path, Regressor(), Stream(), max_steps=10)
    assert [(x.step, x.row, x.index) for x in callback.suspects(1)] == [(5, 1, None)]


def test_neither_long_texts_nor_a_short_last_step_are_favoured(tmp_path):
    transformers = need("transformers")
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    config = transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=1, **drops)
    model, data = transformers.GPT2LMHeadModel(config), passages(range(3, 72, 3))
    batch = padded(data)
    expected = bias_norms(model, token_losses(model(**batch).logits, batch["labels"]))
    options = {"gradient_accumulation_steps": 5, "learning_rate": 1e-30, "collator": padded}
    _, callback = trained(tmp_path, model, data, **options)
    suspects = sorted(callback.suspects(100), key=lambda x: x.index)
    factors = torch.tensor([x.ratio for x in suspects]) / expected
    assert [x.step for x in suspects].count(2) == 3
    assert factors.max() < 1.5 * factors.min()  # each step has its own usual, at first
    for step in (1, 2):
        of_step = factors[[x.step == step for x in suspects]]
        assert_close(of_step, of_step[0].expand_as(of_step), 1e-3)


def test_a_collator_that_sorts_its_rows_gives_no_index(tmp_path):
    def sorting(features):
        return padded(sorted(features, key=lambda x: len(x["input_ids"])))

    options = {"collator": sorting, "train_sampling_strategy": "sequential"}
    _, callback = trained(tmp_path, language_model(), passages([9, 8, 7, 6]), **options)
    assert [x.index for x in callback.suspects()] == [None] * 4


@pytest.mark.parametrize("shuffle_dataset", [False, True])
def test_trl_s_rows_are_those_that_it_was_given(tmp_path, shuffle_dataset):
    data = [{"input_ids": x["input_ids"], "labels": x["labels"]} for x in passages(range(40, 80))]
    for row, prompt in ((3, 39), (11, 39), (30, 31)):  # two are dropped, and one keeps one label
        data[row]["labels"] = [-100] * prompt + data[row]["labels"][prompt:]
    given = need("datasets").Dataset.from_list(data[::-1]).select(range(39, -1, -1))
    options = {"sft": tokenizer(), "max_length": 32, "shuffle_dataset": shuffle_dataset}
    trainer, callback = trained(tmp_path, language_model(), given, **options)
    assert len(trainer.train_dataset) == 38
    assert callback.suspects()[0].index == 30
    assert {x.index for x in callback.suspects(100)} == set(range(40)) - {3, 11}


def test_trl_s_packed_rows_have_no_index_and_flattened_ones_are_refused(tmp_path):
    data = need("datasets").Dataset.from_list(passages(range(10, 26)))
    options = {"sft": tokenizer(), "packing": True, "packing_strategy": "wrapped", "max_length": 32}
    _, callback = trained(tmp_path, language_model(), data, **options)
    assert {x.index for x in callback.suspects()} == {None}
    with pytest.raises(ValueError, match="batch is flattened"):
        trained(
            tmp_path, language_model(), data, sft=tokenizer(), padding_free=True, max_length=None
        )


@pytest.mark.parametrize("is_scaled", [False, True])
def test_lightning_names_the_step_and_the_row(tmp_path, is_scaled):
    lightning = need("lightning.pytorch")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Regressor()

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    callback = need("funclip.bridge.lightning").ClipCallback.stabilize(track_examples=True)
    scaler = torch.amp.GradScaler("cpu", 1.0, growth_interval=3)
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=2,
        callbacks=[callback],
        default_root_dir=tmp_path,
        plugins=[lightning.plugins.MixedPrecision("16-mixed", "cpu", scaler)] * is_scaled,
    ).fit(Module(), torch.utils.data.DataLoader(rows(161, [134]), batch_size=4))
    first, second = callback.suspects(2)
    assert (first.step, first.micro_batch, first.row, first.index) == (17, 1, 2, None)
    assert second.ratio < 5
    assert callback.batches()[17][1]["labels"][2].abs() == 300
