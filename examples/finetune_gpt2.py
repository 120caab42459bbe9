"""Fine-tune distilgpt2 in the Hugging Face Trainer, through a resume and then a bad batch.

It needs `transformers` and `accelerate`, and downloads the model (350 MB) from huggingface.co.
"""

import argparse
import tempfile
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import funclip
from funclip.bridge.huggingface import ClipCallback

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--steps", type=int, default=8, help="before the stop; three more follow")
arguments = parser.parse_args()

torch.manual_seed(0)
tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)
texts = tokens[torch.randint(len(tokens) - 64, (2 * (arguments.steps + 3), 1)) + torch.arange(64)]
labels = texts.clone()
labels[-4:-2] = tokenizer.eos_token_id  # the last batch but one is labelled with padding


class Report(transformers.TrainerCallback):
    """Prints what funclip logged, and stops the run once it has a checkpoint."""

    def on_log(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if "loss" in (logs := objects["logs"]):
            print(
                f"step {state.global_step:3}  loss {logs['loss']:6.3f}"
                f"  norm {logs['grad_norm']:6.2f}  limit {logs['clip_threshold']:5.2f}"
                + "  skipped"
                * int(logs["recent_skips"])
            )
            if logs["recent_skips"]:
                print(funclip.leaf_report(clipping.leaf_norms(), top=3))

    def on_save(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        control.should_training_stop = True


with tempfile.TemporaryDirectory() as folder:
    for resume in (False, True):
        print("Resuming, with the history of norms from the checkpoint." if resume else "Starting.")
        clipping = ClipCallback(
            funclip.autoclip(50, track_leaves=True), skip_above=funclip.spike_limit(window=8)
        )
        settings = TrainingArguments(
            folder,
            max_grad_norm=0,  # the callback clips
            max_steps=arguments.steps + 3,
            per_device_train_batch_size=2,
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no" if resume else "steps",
            save_steps=arguments.steps,
            dataloader_pin_memory=False,
            disable_tqdm=True,
        )
        data: Any = [{"input_ids": x, "labels": y} for x, y in zip(texts, labels, strict=True)]
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
        trainer = Trainer(model, settings, train_dataset=data, callbacks=[clipping, Report()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train(resume_from_checkpoint=resume)
