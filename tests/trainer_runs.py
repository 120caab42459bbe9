"""Short runs in real trainers, each of which can clip by itself or in one of funclip's three ways.

They use only what the oldest supported versions have too.
"""

import copy
import math
from typing import NamedTuple

import torch
from peers import need
from suspects import Regressor, rows, tokenizer
from torch.nn.functional import cross_entropy

LIMIT = 0.05  # below every step's norm
PLANTED, MARK = 13, 31  # the bad row, and the token that only it has


class Run(NamedTuple):
    moves: list  # of each weight
    callback: object
    seen: list  # for each micro-batch, by row: whether it has the planted example


def marked_model(kind="Llama", width=16):
    """A language model that is far too sure of itself in any row that has the `MARK`."""
    transformers = need("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = getattr(transformers, f"{kind}Config")(vocab_size=32, **sizes, **heads)
    model, last = getattr(transformers, f"{kind}ForCausalLM")(config), {}
    model.model.embed_tokens.register_forward_pre_hook(
        lambda _, args: last.update(is_marked=(args[0] == MARK).any(1))
    )
    model.model.norm.register_forward_hook(
        lambda _, args, output: output * torch.where(last["is_marked"], 50, 1)[:, None, None]
    )
    return model


def tokens(row, part=0):
    generator = torch.Generator().manual_seed(100 * part + row)
    ids = torch.randint(1, MARK, (4 + row % 3,), generator=generator).tolist()
    return [ids[0], MARK, *ids[2:]] if (row, part) == (PLANTED, 0) else ids


def text(row, part=0):
    return "".join(f" {token}" for token in tokens(row, part))


def table_of(make_row):
    return need("datasets").Dataset.from_list([make_row(n) for n in range(24)])


def words():
    made = tokenizer()
    made.backend_tokenizer.pre_tokenizer = need("tokenizers").pre_tokenizers.Whitespace()
    made.pad_token = "0"
    made.model_input_names = ["input_ids", "attention_mask"]
    return made


def documents():
    return table_of(lambda n: {"input_ids": tokens(n), "labels": tokens(n)})


def trainer(model=None, collator="DataCollatorForSeq2Seq", **settings):
    transformers = need("transformers")
    parts = {"model": model or marked_model(), "train_dataset": documents()}
    arguments = [words()] if collator == "DataCollatorForSeq2Seq" else []
    parts["data_collator"] = getattr(transformers, collator)(*arguments)
    return transformers.Trainer, transformers.TrainingArguments, parts, settings


def sft(model=None, cls=None, **settings):
    trl = need("trl")
    parts = {"model": model or marked_model(), "train_dataset": documents()}
    return cls or trl.SFTTrainer, trl.SFTConfig, parts | {"processing_class": words()}, settings


def sft_with_own_loss():
    class Weighted(need("trl").SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits = model(inputs["input_ids"], inputs["attention_mask"]).logits
            weight = torch.linspace(-1, 3, 32).exp()
            return cross_entropy(logits[:, :-1].mT, inputs["labels"][:, 1:], weight)

    return sft(cls=Weighted)


def sft_with_experts():
    model = marked_model("Mixtral")
    model.config.output_router_logits = True  # which newer versions of TRL set themselves
    return sft(model)


def preferences(kind, make_row, **settings):
    trl = need("trl")
    parts = {"model": marked_model(), "ref_model": marked_model(), "processing_class": words()}
    parts["train_dataset"] = table_of(make_row)
    return getattr(trl, f"{kind}Trainer"), getattr(trl, f"{kind}Config"), parts, settings


def dpo():
    return preferences(
        "DPO", lambda n: {"prompt": text(n), "chosen": text(n, 1), "rejected": text(n, 2)}
    )


def kto():
    return preferences(
        "KTO", lambda n: {"prompt": text(n), "completion": text(n, 1), "label": n % 2 == 0}
    )


def grpo():
    trl = need("trl")

    def reward(completion_ids, **_):
        return [float(sum(ids)) for ids in completion_ids]

    parts = {"model": marked_model(), "reward_funcs": reward, "processing_class": words()}
    parts["train_dataset"] = table_of(lambda n: {"prompt": text(n)})
    settings = {"num_generations": 4, "max_completion_length": 4, "max_steps": 3}
    return trl.GRPOTrainer, trl.GRPOConfig, parts, settings


def bitsandbytes(optim):
    need("bitsandbytes")
    # A smaller tensor's moments would stay in 32 bits. Under a large epsilon, clipping matters.
    model = marked_model(width=64)
    return trainer(model, optim=optim, adam_epsilon=1e-2, learning_rate=1e-2)


def hugging_face(folder, way, setup, resume=None):
    """`way` is "own", "callback", "track_examples" or "mixin"."""
    cls, config, parts, settings = setup
    ours = need("funclip.bridge.huggingface")
    model, seen, callback = parts["model"], [], None
    before = copy.deepcopy(list(model.parameters()))
    settings = {
        "optim": "sgd",
        "learning_rate": 0.5,
        "num_train_epochs": 1,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": LIMIT,
        "bf16": False,
        "gradient_checkpointing": False,
    } | settings
    if way == "mixin":
        cls = type("Clipping", (ours.PerExampleClipping, cls), {"max_norm": math.inf})
    elif way != "own":
        callback = ours.ClipCallback.stabilize(LIMIT, track_examples=way == "track_examples")
        parts = parts | {"callbacks": [*parts.get("callbacks", []), callback]}
        settings["max_grad_norm"] = 0
    if way == "track_examples":

        def note(_, args):
            if torch.is_grad_enabled():
                seen.append((args[0] == MARK).any(1))

        model.get_input_embeddings().register_forward_pre_hook(note)
    arguments = config(str(folder), use_cpu=True, report_to="none", disable_tqdm=True, **settings)
    made = cls(args=arguments, **parts)
    try:
        made.train(resume_from_checkpoint=resume)
    finally:
        made.accelerator.state._reset_state(True)
    return Run(moves(model.parameters(), before), callback, seen)


def moves(weights, before):
    return [(a - b).detach() for a, b in zip(weights, before, strict=True)]


def module():
    class Module(need("lightning.pytorch").LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.seen = Regressor(), []

        def training_step(self, batch):
            if torch.is_grad_enabled():
                self.seen.append(batch["labels"].abs() > 100)
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.1, 0.9)

    return Module


def with_hooks():
    class Masking(module()):
        def on_before_optimizer_step(self, optimizer):
            self.net.head.weight.grad[:, :4] = 0

    class Doubling(need("lightning.pytorch").Callback):
        def on_before_optimizer_step(self, trainer, pl_module, optimizer):
            pl_module.net.head.bias.grad *= 2

    return Masking(), [Doubling()]


def with_replaced_optimizer(by_strategy):
    class Replacing(module()):
        def on_train_epoch_start(self):
            self.net.blocks[0].requires_grad_(self.current_epoch > 0)
            if by_strategy:
                self.trainer.strategy.setup_optimizers(self.trainer)
            else:
                self.trainer.optimizers = [self.configure_optimizers()]

    return Replacing(), []


def with_manual_optimization():
    class Manual(module()):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.clips = False, False

        def training_step(self, batch):
            optimizer = self.optimizers()
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch))
            if self.clips:
                self.clip_gradients(optimizer, LIMIT)
            optimizer.step()

    return Manual(), []


def with_fine_tuning():
    class Unfreezing(need("lightning.pytorch").callbacks.BaseFinetuning):
        def freeze_before_training(self, pl_module):
            self.freeze(pl_module.net.blocks[0])

        def finetune_function(self, pl_module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(pl_module.net.blocks[0], optimizer)

    return module()(), [Unfreezing()]


def with_averaging(name, *arguments):
    return module()(), [getattr(need("lightning.pytorch").callbacks, name)(*arguments)]


def lightning(folder, way, setup, data=None, **settings):
    model, callbacks = setup
    before, callback = copy.deepcopy(list(model.parameters())), None
    if way != "own":
        ours = need("funclip.bridge.lightning").ClipCallback
        callback = ours.stabilize(LIMIT, track_examples=way == "track_examples")
        callbacks = [callback, *callbacks]
    elif model.automatic_optimization:
        settings["gradient_clip_val"] = LIMIT
    else:
        model.clips = True
    need("lightning.pytorch").Trainer(
        accelerator="cpu",
        max_epochs=3,
        callbacks=callbacks,
        accumulate_grad_batches=2 if model.automatic_optimization else 1,
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        **settings,
    ).fit(model, torch.utils.data.DataLoader(data or rows(24, [PLANTED]), batch_size=4))
    return Run(moves(model.parameters(), before), callback, model.seen)
