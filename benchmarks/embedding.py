"""Embedding input statistics against FBGEMM's own."""

import os
from collections.abc import Iterator
from importlib.util import find_spec

import numpy as np
import torch
from harness import in_turn
from tables import Row, versus

import funclip

TABLES, ROWS, BATCH, POOLING = [0, 0, 1, 2, 3], 10**7, 100_000, 20


def speed(device: str) -> Iterator[Row]:
    """embedding_input_stats on 10 million skewed indices, against FBGEMM's debug print."""
    if find_spec("fbgemm_gpu") is None:
        print("Not run: this needs FBGEMM.")
        return
    os.environ["FBGEMM_DEBUG_PRINT_INPUT_STATS"] = "1"
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    table = ROWS, 4, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
    module = ops.SplitTableBatchedEmbeddingBagsCodegen([table] * 4, TABLES)
    bags = len(TABLES) * BATCH
    original = torch.from_numpy(np.random.default_rng(0).zipf(1.1, bags * POOLING) % ROWS)
    indices, offsets = (
        original.to(device, copy=True),
        torch.arange(bags + 1, device=device) * POOLING,
    )

    def reset() -> None:  # FBGEMM changes its input, and prints only every 100th time
        indices.copy_(original)
        module.debug_step = 0

    contestants = {
        "ours": lambda: funclip.embedding_input_stats(indices, offsets, feature_table_map=TABLES),
        "fbgemm": lambda: module._debug_print_input_stats(indices, offsets),
    }
    times = in_turn(contestants, device, 5, reset)
    yield versus("5 features, 4 tables", times["ours"], times["fbgemm"])
