"""Plans for runs that sample between their steps."""

import re
from dataclasses import replace

import pytest

import engine
from engine.hardware.profile import GIB
from engine.planner.data_workloads import of_answers
from engine.planner.description import as_json, describe
from engine.planner.leaner import leaner, leaner_together
from engine.planner.remedies import make_plan
from engine.planner.sampling import SamplingLoad
from engine.planner.search import fits
from tests.support.jobs import job_for

LOAD = SamplingLoad(prompts=8, answers=8, longest_prompt=256, mean_prompt=256, new_tokens=1024)
LLAMA_7B_TOKEN = 512 << 10  # bytes of keys and values


def sampling_job(shape, gpus, load=LOAD, **keys):
    job = job_for(shape, gpus, **keys)
    prompts = [load.longest_prompt] * load.prompts
    workload = of_answers(prompts, load.prompts, load.answers, load.new_tokens, job.spec)
    return replace(job, workload=workload, sampling=load)


def without_sampling(job):
    return make_plan(replace(job, sampling=None))


def test_the_peak_is_that_of_the_larger_phase():
    job = sampling_job("llama-7b", "h200", recompute="all", micro_batch_tokens=2048, offload_weights="none")
    (training,) = without_sampling(job).ranks
    plan = make_plan(job)
    (rank,) = plan.ranks
    cache = LLAMA_7B_TOKEN * 8 * (256 + 8 * 1023)
    beside = training.memory.peak - training.memory.activations - training.graph_bytes
    assert plan.answers_at_once == 64
    assert beside + cache < rank.peak_without_graphs < beside + 1.1 * cache

    few = replace(job, sampling=LOAD._replace(prompts=1, new_tokens=8))
    assert 0 <= make_plan(few).ranks[0].peak_without_graphs - training.peak_without_graphs < 0.25 * GIB


def test_a_step_of_long_prompts_has_room_too_but_a_usual_one_sets_the_time():
    def plan_on(gpus, mean_prompt):
        load = LOAD._replace(longest_prompt=2000, mean_prompt=mean_prompt, new_tokens=48)
        return make_plan(sampling_job("llama-7b", gpus, load, offload_weights="none"))

    assert plan_on("h100", 100).ranks[0].memory.sampling > 8 * 2000 * LLAMA_7B_TOKEN
    assert plan_on("rtx3090", 100).answers_at_once > plan_on("rtx3090", 2000).answers_at_once


def test_sampling_takes_longer_with_less_room_and_less_time_with_more_steps_for_each_batch():
    job = sampling_job("llama-7b", "h100", offload_weights="none")
    roomy = make_plan(job)
    tight = make_plan(sampling_job("llama-7b", "h100", offload_weights="none", gpu_memory=20))
    assert tight.answers_at_once < roomy.answers_at_once / 4
    assert tight.sampling_seconds > 2 * roomy.sampling_seconds
    # Each token reads all the weights at least.
    assert roomy.seconds - roomy.training_seconds > 1024 * 13e9 / job.gpus[0].speed.bandwidth
    reused = make_plan(replace(job, sampling=LOAD._replace(steps=4)))
    assert reused.sampling_seconds == pytest.approx(roomy.sampling_seconds / 4)


def test_weights_that_stay_in_place_are_preferred():
    job = sampling_job("llama-3-70b", "h100x4", LOAD._replace(new_tokens=256))
    assert without_sampling(job).fetches_weights
    assert not make_plan(job).fetches_weights
    sharded = make_plan(sampling_job("llama-3-70b", "h100x4", job.sampling, parallel="fsdp"))
    assert sharded.sampling_seconds > 256 * 100e9 / job.gpus[0].speed.link
    assert "Weights cross the links for every sampled token" in describe(sharded)


def test_layers_move_to_make_room_for_more_answers():
    job = sampling_job("llama-7b", "v100-16gb,gtx1070x2", parallel="pipeline", offload_weights="none")
    assert len(make_plan(job).layout.stages[0]) < len(without_sampling(job).layout.stages[0]) - 4
    job = sampling_job("llama-3-70b", "rtx3090", quantize="nf4")
    plan = make_plan(job)
    assert plan.layout.streamed > without_sampling(job).layout.streamed
    assert plan.answers_at_once >= 16


def test_trainings_cuda_graphs_get_no_memory_that_the_cache_can_use():
    load = LOAD._replace(prompts=32, longest_prompt=64, mean_prompt=64, new_tokens=448)
    job = sampling_job("qwen3-1.7b", "rtx4090", load, micro_batch_tokens=512)
    (rank,) = make_plan(job).ranks
    assert not rank.shortfall
    assert rank.graph_bytes
    gib = (rank.peak_without_graphs + rank.placement.gpu.context) / GIB + 0.01
    tight = sampling_job("qwen3-1.7b", "rtx4090", load, micro_batch_tokens=512, gpu_memory=gib)
    assert without_sampling(tight).ranks[0].graph_bytes
    assert not make_plan(tight).ranks[0].graph_bytes
    assert make_plan(tight).answers_at_once == 256


def test_a_plan_without_room_for_one_answer_is_refused_with_remedies_that_fit():
    load = LOAD._replace(longest_prompt=8192, mean_prompt=8192, new_tokens=12000)
    keys = {"host_memory": 0, "max_length": 32768}
    job = sampling_job("llama-7b", "rtx4090", load, **keys)
    assert fits(replace(job, sampling=None))
    with pytest.raises(engine.InputError, match="does not fit") as refusal:
        make_plan(job)
    message = str(refusal.value)
    assert "max_length" not in message
    limit = int(re.search(r"max_new_tokens: (\d+)", message)[1])
    assert make_plan(sampling_job("llama-7b", "rtx4090", load._replace(new_tokens=limit), **keys)).answers_at_once == 1
    assert not fits(sampling_job("llama-7b", "rtx4090", load._replace(new_tokens=limit + 32), **keys))
    length = int(re.search(r"prompts of up to ([\d,]+) tokens", message)[1].replace(",", ""))
    assert fits(sampling_job("llama-7b", "rtx4090", load._replace(longest_prompt=length, mean_prompt=length), **keys))


def test_a_shared_prompt_shortens_the_training_pass_unless_dropout_forbids_sharing():
    load = LOAD._replace(longest_prompt=2048, mean_prompt=2048, new_tokens=256)
    shared, repeated = (make_plan(sampling_job("qwen3-1.7b", "h100", load, lora_dropout=share)) for share in (0, 0.1))
    assert shared.ranks[0].budget >= 2048 + 8 * 256
    assert repeated.training_seconds > 3 * shared.training_seconds


def test_the_description_says_how_many_answers_run_at_once():
    plan = make_plan(sampling_job("qwen3-1.7b", "h100x2"))
    assert "Sampling: 32 of 32 answers at once on each of 2 replicas" in describe(plan)
    assert as_json(plan)["answers_at_once"] == 32
    assert "Sampling" not in describe(without_sampling(plan.job))


def test_a_leaner_plan_keeps_room_for_sampling():
    plan = make_plan(sampling_job("llama-7b", "gtx1070x5", LOAD._replace(prompts=2)))
    assert (plan.layout.name, plan.answers_at_once) == ("pipeline", 16)
    lean = leaner_together(plan, {0: plan.ranks[0].placement.gpu.memory})
    assert lean.ranks[0].memory.activations < plan.ranks[0].memory.activations
    assert not lean.shortfall
    assert lean.answers_at_once > 8
    for rank in lean.ranks:
        cache = lean.answers_at_once * 1023 * LLAMA_7B_TOKEN * len(rank.placement.layers) / 32
        assert rank.memory.sampling > cache

    alone = make_plan(sampling_job("llama-7b", "h100"))
    assert leaner(alone.job, alone.ranks[0], 1280).memory.activations < alone.ranks[0].memory.activations
