import torch
from tensors import batch, mlp

from funclip import bridge


def train_with_accelerate(wrapped, scaled=False):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    if scaled:  # Accelerate makes a scaler only for accelerators
        accelerator.scaler = torch.amp.GradScaler("cpu")
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=0.1)
    if wrapped:
        optimizer = bridge.GradientClippingOptimizer(optimizer, bridge.GradientClipping.NORM, 0.5)
    clipping, norms = optimizer, []
    model, optimizer = accelerator.prepare(model, optimizer)
    for step in range(8):
        with accelerator.accumulate(model):
            accelerator.backward(model(batch(step + 10 * accelerator.process_index)).square().sum())
            if accelerator.sync_gradients and not wrapped:
                if scaled:
                    accelerator.scaler.unscale_(clipping)
                norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.5))
            optimizer.step()
            optimizer.zero_grad()
            if accelerator.sync_gradients and wrapped:
                norms.append(clipping.last_total_grad_norm)
    assert len(norms) == 4
    return list(model.parameters()), norms, accelerator.num_processes
