"""`PerExampleClipping`, against the trainers themselves and against a loop."""

import copy
import math

import pytest
import torch
from oracles import assert_close, true_norm
from peers import need
from suspects import language_model, padded, passages, tokenizer, trained

pytestmark = pytest.mark.filterwarnings("ignore")  # the trainers have much to say about a CPU
# 23 rows make a short last batch, in a short last step.
SETTINGS = {"gradient_accumulation_steps": 4, "optim": "sgd", "learning_rate": 0.5}
TEXTS = passages(range(3, 26))


def encoder(kind, **more):
    hf = need("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return getattr(hf, f"BertFor{kind}")(
        hf.BertConfig(vocab_size=32, intermediate_size=8, **sizes, **more)
    )


def labelled(label):
    return [{"input_ids": x["input_ids"][:3], "labels": label(n)} for n, x in enumerate(TEXTS)]


def with_lora():
    peft = need("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(language_model(), config)


def sft():
    data = need("datasets").Dataset.from_list(TEXTS)
    return data, {"sft": tokenizer()}


RUNS = {
    "causal": lambda: (language_model(), TEXTS, {"collator": padded}),
    "autocast": lambda: (language_model(), TEXTS, {"collator": padded, "bf16": True}),
    "smoothing": lambda: (
        language_model(),
        TEXTS,
        {"collator": padded, "label_smoothing_factor": 0.2},
    ),
    "masked": lambda: (encoder("MaskedLM"), TEXTS, {"collator": padded}),
    "classes": lambda: (encoder("SequenceClassification"), labelled(lambda n: n % 2), {}),
    "regression": lambda: (
        encoder("SequenceClassification", num_labels=1),
        labelled(lambda n: n / 9),
        {},
    ),
    "several labels": lambda: (
        encoder("SequenceClassification"),
        labelled(lambda n: [1.0, n % 2]),
        {},
    ),
    "TRL": lambda: (language_model(), *sft()),
    "TRL, LoRA": lambda: (with_lora(), *sft()),
}


@pytest.mark.parametrize("name", RUNS)
def test_with_no_limit_the_weights_are_the_trainer_s_own(tmp_path, name):
    def moves(limit):
        model, data, options = RUNS[name]()
        before = copy.deepcopy(model)
        trained(tmp_path, model, data, track=False, limit=limit, **options, **SETTINGS)
        return [a - b for a, b in zip(model.parameters(), before.parameters(), strict=True)]

    ours, theirs = moves(math.inf), moves(None)
    errors = [a - b for a, b in zip(ours, theirs, strict=True)]
    assert true_norm(errors) < (0.02 if name == "autocast" else 1e-4) * true_norm(theirs)


@pytest.mark.parametrize(("size", "accumulated"), [(6, 1), (3, 2), (1, 6)])
def test_the_limit_and_the_suspects_are_in_the_units_of_one_example(tmp_path, size, accumulated):
    model, data, norms = language_model(), TEXTS[:6], []
    expected, tokens = copy.deepcopy(model), sum(len(x["labels"]) - 1 for x in data)
    for row in data:
        grads = torch.autograd.grad(model(**padded([row])).loss, list(model.parameters()))
        norms.append(true_norm(grads))
        share = (len(row["labels"]) - 1) / tokens * min(1, 3.0 / norms[-1])
        torch._foreach_sub_([p.data for p in expected.parameters()], grads, alpha=0.5 * share)
    assert min(norms) < 3.0 < max(norms)
    settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulated}
    _, callback = trained(tmp_path, model, data, collator=padded, limit=3.0, **SETTINGS | settings)
    assert_close(model.state_dict(), expected.state_dict(), 1e-4, 1e-6)
    ratios = torch.tensor([x.ratio for x in sorted(callback.suspects(), key=lambda x: x.index)])
    assert_close(ratios / ratios[0], torch.tensor(norms) / norms[0], 1e-4)


def test_auto_remembers_across_micro_batches_of_one_and_a_nan_is_left_out(tmp_path):
    data = labelled(lambda n: {20: math.nan, 22: 1e4}.get(n, 1.0))
    model, options = encoder("SequenceClassification", num_labels=1), {"limit": "auto"}
    options |= {"per_device_train_batch_size": 1, "train_sampling_strategy": "sequential"}
    trainer, callback = trained(tmp_path, model, data, gradient_accumulation_steps=4, **options)
    assert trainer.example_report.grad_norms > 1000 * trainer.example_report.max_norm
    assert [x.index for x in callback.suspects(2)] == [20, 22]
    assert callback.metrics()["skipped_total"] == 0


def test_a_loss_that_mixes_the_examples_is_refused(tmp_path):
    hf = need("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 32}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    model = hf.MixtralForCausalLM(hf.MixtralConfig(**sizes, **heads, output_router_logits=True))
    with pytest.raises(ValueError, match="output_router_logits=False"):
        trained(tmp_path, model, TEXTS, collator=padded, limit=1.0)
    assert all(p.grad is None for p in model.parameters())
