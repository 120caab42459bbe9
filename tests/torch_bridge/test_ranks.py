import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager

import jax
import pytest
import rank_cases as cases
import rank_parts as parts
import rank_stacks as stacks
from peers import need
from resuming import DCP_OPTIONS
from routes import Route


@contextmanager
def world(size, directory):
    """Starts the ranks once, and gives a function that runs a case on all of them."""
    spawn = multiprocessing.get_context("spawn")
    cache = f"{jax.config.jax_compilation_cache_dir}/of-{size}"
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(
                ProcessPoolExecutor(1, spawn, cases.join, (directory / "store", r, size, cache))
            )
            for r in range(size)
        ]

        def run(case, *arguments, route=Route.CPU):
            futures = [rank.submit(cases.failure_of, route, case, *arguments) for rank in ranks]
            failures = [failure for future in futures if (failure := future.result())]
            assert not failures, failures[0]

        yield run


@pytest.fixture(scope="class")
def run(request, tmp_path_factory):
    with world(request.cls.size, tmp_path_factory.mktemp("ranks")) as run:
        yield run


class TestTwoRanks:
    size = 2

    @pytest.mark.parametrize(
        "strategy", ["ddp", "ddp with bucket views", "fsdp2", "tp", "tp beside plain"]
    )
    def test_agrees_with_one_process(self, run, strategy):
        run(cases.agrees_with_one_process, strategy)

    @pytest.mark.parametrize(
        "case",
        [
            cases.plain_shards,
            cases.the_log_line_has_the_rank_and_both_parts,
            cases.ranks_may_hold_different_tables,
            cases.a_rank_with_nothing,
            cases.bad_values_on_one_rank,
            cases.partial_gradients,
            cases.pipeline_stages,
            cases.fsdp1_is_refused_or_right,
            cases.collectives_do_not_grow_with_the_tensors,
            cases.bad_arguments_are_refused_before_any_collective,
            cases.the_wrapper_clips_shards_by_value,
            cases.one_rank_may_watch,
            cases.settings_that_decide_must_match,
            cases.one_rank_may_raise,
            cases.a_change_on_one_rank_makes_all_clip_again,
            cases.every_rank_skips_together,
            cases.fsdp2_under_a_scaler_backs_off_on_every_rank,
            parts.fsdp2_splits_the_layers,
            parts.a_group_spans_pipeline_stages,
            parts.shards_have_one_norm_and_one_verdict_with_no_flag,
            parts.every_rank_s_scaler_backs_off,
            parts.an_overflow_that_only_one_rank_s_scaler_saw_stops_all,
            parts.a_shard_that_is_replaced_must_be_listed_again,
            parts.groups_of_the_same_ranks_may_be_listed_in_any_order,
            parts.a_nan_in_one_rank_s_shard_that_is_set_aside_skips_on_all,
            parts.one_rank_warns_of_a_fault_on_another,
            parts.examples_are_clipped_under_ddp,
            parts.ranks_with_different_losses_reach_one_verdict,
        ],
    )
    def test_case(self, run, case, chosen_route):
        run(case, route=chosen_route)

    @pytest.mark.usefixtures("torchrec")
    def test_the_wrapper_agrees_with_torchrec(self, run):
        run(cases.the_wrapper_agrees_with_torchrec)

    @pytest.mark.usefixtures("torchrec")
    def test_a_sharded_recommender(self, run):
        run(stacks.a_sharded_recommender_is_clipped_and_watched)

    def test_a_distributed_checkpoint_needs_no_loss(self, run):
        run(parts.a_distributed_checkpoint_needs_no_loss)

    @pytest.mark.parametrize("route", [Route.DEVICE, Route.HOST], ids=str)
    def test_who_waits(self, run, route):
        run(parts.under_fsdp2_a_fused_step_skips_without_a_wait, route=route)

    def test_a_callback_sees_the_loss_of_every_rank(self, run, tmp_path):
        run(stacks.bad_data_on_one_rank_is_told_and_recorded_by_the_first, tmp_path)

    @pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
    def test_suspects(self, run, strategy, tmp_path):
        run(stacks.a_bad_row_on_another_rank_is_named_with_no_collective, strategy, tmp_path)

    @pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
    @pytest.mark.parametrize(("fault", "route"), [("data", Route.CPU), ("steps", Route.DEVICE)])
    def test_healing(self, run, strategy, fault, route):
        run(stacks.all_ranks_heal_alike, strategy, fault, route=route)

    def test_suspects_in_the_trainer(self, run, tmp_path):
        need("transformers")
        run(stacks.the_trainer_s_rows_are_named_on_every_rank, tmp_path)

    def test_clipping_each_example_in_the_trainer(self, run, tmp_path):
        need("transformers")
        run(stacks.the_mixin_without_a_limit_has_the_trainer_s_weights, tmp_path)

    def test_a_refusal(self, run):
        run(stacks.a_refusal_on_one_rank_reaches_all)

    def test_a_deep_copy(self, run):
        run(stacks.a_copy_is_split_over_the_same_groups)

    def test_accelerate(self, run):
        need("accelerate")
        run(cases.accelerate_on_two_processes)


@pytest.mark.slow
class TestFourRanks:
    size = 4

    @pytest.mark.parametrize("strategy", ["fsdp2", "hsdp", "fsdp2 over tp"])
    def test_agrees_with_one_process(self, run, strategy):
        run(cases.agrees_with_one_process, strategy)

    @pytest.mark.parametrize("case", [cases.experts_and_several_groups, cases.two_meshes])
    def test_case(self, run, case):
        run(case)

    def test_a_distributed_checkpoint_resumes_on_another_number_of_ranks(self, run, tmp_path):
        with world(2, tmp_path) as run_on_two:
            for kind in DCP_OPTIONS:
                (folder := tmp_path / kind).mkdir()
                run_on_two(stacks.train_and_save, kind, folder)
                run(stacks.resume, kind, folder)
