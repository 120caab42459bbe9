import torch
from tensors import batch, mlp

from funclip import bridge


def train_with_accelerate(wrapped, scaled=False, gives_loss=False):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    if scaled:  # Accelerate makes a scaler only for accelerators
        accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu"), True
        accelerator.state._mixed_precision = "fp16"
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=0.1)
    clipping = bridge.stabilize(optimizer, 0.5) if wrapped else optimizer
    optimizer, norms, losses = accelerator.prepare(clipping), [], []
    model = model if scaled else accelerator.prepare(model)  # which would cast it to float16
    for step in range(8):
        with accelerator.accumulate(model):
            loss = model(batch(step + 10 * accelerator.process_index)).square().sum()
            accelerator.backward(loss)
            if accelerator.sync_gradients and not wrapped:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.5))
            elif accelerator.sync_gradients and gives_loss:
                accelerator.unscale_gradients()
                clipping.clip_grad_norm_(value=loss)
                losses.append(loss.item())
            optimizer.step()
            optimizer.zero_grad()
            if accelerator.sync_gradients and wrapped:
                norms.append(clipping.last_total_grad_norm)
    if scaled:  # all accelerators share that state
        accelerator.state._mixed_precision = "no"
    assert len(norms) == 4
    if wrapped and gives_loss:
        assert clipping.history()["loss"].tolist() == losses
    return list(model.parameters()), norms, accelerator.num_processes
