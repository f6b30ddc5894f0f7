"""`engine.fuse` and `engine.shard` on PEFT models that the user built, against the same models untouched."""

import copy
import json
import subprocess
import sys

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import default_collate

import engine
from engine.parallel.ranks import join
from tests.support import reference, tiny
from tests.support.layouts import changes
from tests.support.ranks import ROOT, free_port, run_ranks
from tests.support.reference import DEVICE, assert_same, error

ROWS = tiny.make_rows([3, 19])


def gradients(model, rows=ROWS):
    with DEVICE:
        loss, found = reference.gradients(model.to(DEVICE), rows)
    return loss, {name: gradient.clone() for name, gradient in found.items()}


def functions_in_graph(loss):
    names = set()
    seen = set()
    nodes = [loss.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            names.add(node.name())
            nodes += [following for following, _ in node.next_functions]
    return {name.removesuffix("Backward") for name in names if name.startswith("_")}


@pytest.mark.parametrize(
    "name", ["llama", "qwen3", "phi3", "gemma2", "gemma3", "gemma4", "gemma4-unified", "gpt2", "mixtral"]
)
def test_same_numbers_and_names(zoo, name, tmp_path):
    model = reference.load(*zoo(name))
    keys = list(model.state_dict())
    (expected_loss, expected) = gradients(model)
    assert engine.fuse(model) is model
    loss, found = gradients(model)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_same(found, expected)
    assert list(model.state_dict()) == keys
    with DEVICE:
        ours = functions_in_graph(reference.loss(model, ROWS))
    gated = set() if name in ("phi3", "gpt2", "mixtral") else {"_Glu"}
    assert ours == {"_Project", "_AddUpdate", "_Logprobs"} | gated | (set() if name == "gpt2" else {"_Norm"})
    model.save_pretrained(tmp_path)
    assert_same(*(load_file(folder / "adapter_model.safetensors") for folder in (tmp_path, zoo(name)[1])), 0)


def test_on_the_kernels(short_base, short_adapter):
    model = reference.load(short_base, short_adapter)
    rows = tiny.make_rows([3], longest_prompt=1)
    expected = gradients(model, rows)[1]
    assert_same(gradients(engine.fuse(model, kernels="triton"), rows)[1], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("stored", ["fp32", "half", "nf4"])
def test_under_autocast(base, adapter, dtype, stored):
    """Over several rows, since a small tensor's error on one row is too much a matter of chance."""
    ids = torch.randint(tiny.VOCAB, (4, 300), generator=torch.Generator().manual_seed(0))
    batches = [[engine.Example(row)] for row in ids]
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    options = {
        "dtype": torch.float32 if stored == "fp32" else dtype,
        "quantization_config": nf4 if stored == "nf4" else None,
    }
    model = transformers.AutoModelForCausalLM.from_pretrained(base, device_map={"": 0}, **options)
    model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)

    def scaled_gradients(rows):
        model.zero_grad()
        with DEVICE, torch.autocast("cuda", dtype):
            loss = reference.loss(model, rows) * 1024
        loss.backward()
        return {name: parameter.grad / 1024 for name, parameter in reference.parameters(model).items()}

    in_fp32 = reference.load(base, adapter, "nf4" if stored == "nf4" else "none", rounded=dtype)
    exact = default_collate([gradients(in_fp32, rows)[1] for rows in batches])
    theirs = default_collate([scaled_gradients(rows) for rows in batches])
    engine.fuse(model)
    ours = default_collate([scaled_gradients(rows) for rows in batches])
    for name in exact:
        assert error(ours[name], exact[name]) <= 2 * error(theirs[name], exact[name]), name


def test_pefts_own_switches_still_work(base, adapter):
    plain = reference.load(base, adapter)
    ids = torch.tensor([[5, 6, 7, 8]])
    fused = copy.deepcopy(engine.fuse(reference.load(base, adapter)))

    def states(model):
        yield model(ids).logits
        with model.disable_adapter():
            yield model(ids).logits
        model.merge_adapter()
        yield model(ids).logits
        model.unmerge_adapter()
        model.load_adapter(adapter, "second", torch_device="cpu")
        model.base_model.set_adapter(["default", "second"])
        yield model(ids).logits
        yield model.generate(input_ids=ids, max_new_tokens=3, do_sample=False)
        yield model.merge_and_unload()(ids).logits

    for ours, theirs in zip(states(fused), states(plain), strict=True):
        assert error(ours, theirs) < 1e-5


def test_dropout_is_unbiased_and_survives_checkpointing(base, tmp_path):
    model = engine.fuse(reference.load(base, tiny.write_adapter(base, tmp_path, lora_dropout=0.25))).to(DEVICE)
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    x = torch.ones(4000, 64, device=DEVICE)
    without = layer(x) - layer.base_layer(x)
    dropped = layer.train()(x) - layer.base_layer(x)
    assert error(dropped, without) > 0.3
    assert error(dropped.mean(0), without[0]) < 0.05
    torch.manual_seed(0)
    expected = gradients(model.train())[1]
    model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.manual_seed(0)
    assert_same(gradients(model)[1], expected)


@pytest.mark.parametrize("verb", [engine.fuse, engine.shard])
def test_a_model_without_adapters_is_refused(base, verb):
    with pytest.raises(engine.InputError, match="get_peft_model"):
        verb(transformers.AutoModelForCausalLM.from_pretrained(base))


def assert_same_trl_run(adapter, folder, may_save_nothing=False):
    ours, theirs = (json.loads((folder / kind / "result.json").read_text()) for kind in ("fused", "plain"))
    assert len(ours["loss"]) == 4
    for key in ("loss", "grad_norm"):
        assert ours[key] == pytest.approx(theirs[key], rel=1e-4)
    start, *ends = (
        load_file(each / "adapter_model.safetensors") for each in (adapter, folder / "fused", folder / "plain")
    )
    assert ends[0].keys() == ends[1].keys()
    # With the first FSDP, some versions of the stock trainer save an empty adapter, fused or not.
    if ends[1] or not may_save_nothing:
        assert_same(*(changes(end, start) for end in ends))
    return ours


def test_trl_alone(base, adapter, tmp_path):
    from tests.support.trl_run import train

    for kind in ("fused", "plain"):
        train(base, adapter, tmp_path / kind, kind)
    assert_same_trl_run(adapter, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("version", [1, 2])
def test_trl_under_accelerate_with_fsdp(base, adapter, version, tmp_path):
    """accelerate has FSDP only on GPUs."""

    def start(kind):
        flags = ["--use_fsdp", "--num_processes=2", f"--fsdp_version={version}", f"--main_process_port={free_port()}"]
        flags += ["--fsdp_auto_wrap_policy=TRANSFORMER_BASED_WRAP", "--fsdp_state_dict_type=FULL_STATE_DICT"]
        flags += ["--fsdp_use_orig_params=false", "--fsdp_cpu_ram_efficient_loading=false", "--mixed_precision=no"]
        flags += ["--fsdp_reshard_after_forward=" + ("true" if version == 2 else "FULL_SHARD")]
        command = [sys.executable, "-m", "accelerate.commands.launch", *flags, "-m", "tests.support.trl_run"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([*command, base, adapter, tmp_path / kind, kind], cwd=ROOT, **pipes)

    for process in [start("fused"), start("plain")]:
        output = process.communicate(timeout=400)[0]
        assert process.returncode == 0, output
    assert assert_same_trl_run(adapter, tmp_path, may_save_nothing=version == 1)["fsdp"]


def with_a_and_b_sharded(base, adapter):
    """As accelerate wraps a PEFT model: each A and each B is a unit that is freed after its own forward."""
    model = engine.fuse(reference.load(base, adapter))
    mesh = dist.init_device_mesh(join().device.type, (2,))
    for name, module in model.named_modules():
        if name.endswith(("lora_A.default", "lora_B.default")):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
    with DEVICE:
        found = reference.gradients(fully_shard(model, mesh=mesh), ROWS)[1]
    return {name: gradient.full_tensor().cpu() for name, gradient in found.items()}


@pytest.mark.skipif(
    torch.__version__ < "2.8" and DEVICE.type == "cpu", reason="its FSDP sums over gloo, where it should average"
)
def test_a_and_b_may_be_freed_outside_their_own_forward(base, adapter):
    assert_same(run_ranks(2, with_a_and_b_sharded, base, adapter)[0], gradients(reference.load(base, adapter))[1])


STEPS = [tiny.make_rows([5, 7, 3, 9], seed) for seed in range(3)]


def plain_loop(model, rank=0, size=1):
    """Two backwards a step on each of two ranks, or four alone."""
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    losses = []
    for rows in STEPS:
        for row in rows[rank::size]:
            ids = torch.tensor(row.input_ids[None], device=model.device).long()
            loss = model(input_ids=ids, labels=ids).loss
            (loss * size / len(rows)).backward()
            losses.append(loss.item())
        torch.nn.utils.clip_grad_norm_(reference.parameters(model).values(), 0.3)
        optimizer.step()
        optimizer.zero_grad()
    return losses


def sharded_loop(models, out):
    ranks = join()
    results = []
    for number, (base, adapter) in enumerate(models):
        model = reference.load(base, adapter)
        for parameter in reference.parameters(model).values():
            parameter.data += ranks.rank  # as if each rank had its own seed
        keys = list(model.state_dict())
        model = engine.shard(engine.fuse(model))
        assert list(model.state_dict()) == keys
        if number:
            model.train().gradient_checkpointing_enable({"use_reentrant": False})
        results.append(plain_loop(model, ranks.rank, ranks.size))
        for name, parameter in model.named_parameters():
            is_frozen_matrix = name.endswith(("base_layer.weight", "_proj"))
            assert isinstance(parameter, DTensor) == is_frozen_matrix, name
            assert (
                not is_frozen_matrix
                or parameter.to_local().shape == torch.empty(parameter.shape).chunk(2)[ranks.rank].shape
            )
        if ranks.rank == 0:
            model.save_pretrained(out / str(number))
    return results


def test_a_plain_loop_with_shard(zoo, tmp_path):
    mixture = zoo("mixtral")[0]
    on_experts = tiny.write_adapter(mixture, tmp_path / "experts", target_parameters=[*tiny.EXPERTS, "gate.weight"])
    models = [zoo("gpt2"), zoo("qwen3"), (mixture, on_experts)]
    by_rank = run_ranks(2, sharded_loop, models, tmp_path)
    for number, (base, adapter) in enumerate(models):
        expected = plain_loop(model := reference.load(base, adapter))
        for rank, results in enumerate(by_rank):
            assert results[number] == pytest.approx(expected[rank::2], rel=1e-5)
        start, saved = (load_file(each / "adapter_model.safetensors") for each in (adapter, tmp_path / str(number)))
        assert_same(changes(saved, start), changes(reference.parameters(model), start))
