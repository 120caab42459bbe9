"""Under torchrun: the three ways against the trainers' own clipping, with DDP."""

import sys

import torch.distributed as dist
import trainer_runs as runs
from oracles import true_norm

for setup in (runs.trainer, runs.sft):
    theirs = runs.hugging_face(sys.argv[1], "own", setup(ddp_find_unused_parameters=True))
    for way in ("mixin", "track_examples"):
        ours = runs.hugging_face(sys.argv[1], way, setup(ddp_find_unused_parameters=True))
        assert dist.get_world_size() == 2
        assert true_norm(runs.moves(ours.moves, theirs.moves)) < 1e-4 * true_norm(theirs.moves)
    assert ours.callback.suspects()[0].index == runs.PLANTED, ours.callback.suspects(3)
dist.destroy_process_group()
