"""Times `model.generate` beside a floor, and beside transformers + peft's `generate`.

The weights are random, and every projection has an adapter of rank 16. Decoding's rate is the difference between a
long call and a short one, so it has all the host's work but no prefill. The floor is one token for each row as one CUDA
graph of only the matmuls, norms, flash attention and a draw: no adapter, no RoPE, and 16-bit weights even beside NF4.

On the CPU: python -m benchmarks.sampling --shapes tiny-nf4 --rows 4 --prompt 16 --new 8
"""

import argparse
import gc
import statistics
import time
from collections import Counter
from pathlib import Path

import peft
import torch
import transformers
from tabulate import tabulate
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu
from torch.profiler import ProfilerActivity, profile
from triton.testing import do_bench

import engine
from benchmarks.memory import checkpoint
from benchmarks.shapes import SHAPES
from engine.weights.bnb import import_bitsandbytes

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
RANK = 16
SHORT_CALL = 4  # new tokens
REPEATS = 7
PEFT_STEPS = 24  # it is so slow that fewer steps do, at the same mean context


def seconds_of(call):
    """Also returns the call's result."""
    synchronize = torch.cuda.synchronize if DEVICE.type == "cuda" else lambda: None
    synchronize()
    start = time.perf_counter()
    result = call()
    synchronize()
    return time.perf_counter() - start, result


def mean_context(options):
    return options.prompt + options.new // 2


def random_prompts(rows, length, vocab):
    return torch.randint(3, vocab, (rows, length), generator=torch.Generator().manual_seed(0))


def time_ours(folder, options):
    """Tokens a second: of decoding, of a whole call, and of one in which each prompt has eight answers."""
    model = engine.load(folder, lora=engine.Lora(r=RANK), max_length=options.prompt + SHORT_CALL + options.new)
    for name, parameter in model.adapter_parameters().items():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.01)
    prompts = random_prompts(options.rows, options.prompt, model.definition.spec.vocab).tolist()

    def generate(new_tokens, n=1):
        """Returns the number of tokens, since an answer may stop early."""
        some = prompts[: max(len(prompts) // n, 1)]
        results = model.generate(some, max_new_tokens=new_tokens, temperature=1.0, top_p=options.top_p, n=n)
        return sum(len(answer.token_ids) for answers in results for answer in answers)

    def median(*arguments):
        timings = [seconds_of(lambda: generate(*arguments)) for _ in range(REPEATS)]
        return statistics.median(seconds for seconds, _ in timings), timings[0][1]

    generate(SHORT_CALL)  # the first call compiles
    short_seconds, short_tokens = median(SHORT_CALL)
    seconds, tokens = median(SHORT_CALL + options.new)
    shared_seconds, shared_tokens = median(SHORT_CALL + options.new, 8)
    print(
        f"A call of {SHORT_CALL} new tokens takes {short_seconds:.3f} s, and one of {options.new} more {seconds:.3f}."
    )
    if options.profile:
        print_kernels_of_a_step(generate, min(options.new, 32))
    return (tokens - short_tokens) / (seconds - short_seconds), tokens / seconds, shared_tokens / shared_seconds


def print_kernels_of_a_step(generate, steps):
    """From the difference between two calls, which takes out the prefill and the recording of the graph."""
    on_gpu = DEVICE.type == "cuda"
    microseconds = Counter()
    launches = Counter()
    for new_tokens, sign in ((SHORT_CALL, -1), (SHORT_CALL + steps, 1)):
        with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
            generate(new_tokens)
        for event in profiler.key_averages():
            if own := event.self_device_time_total if on_gpu else event.self_cpu_time_total:
                microseconds[event.key] += sign * own / steps
                launches[event.key] += sign * event.count / steps
    names = [name for name, _ in microseconds.most_common() if launches[name] > 0]
    rows = [[name[:70], launches[name], microseconds[name] / launches[name], microseconds[name]] for name in names]
    total = ["all", sum(row[1] for row in rows), None, sum(row[3] for row in rows)]
    print(tabulate([*rows[:24], total], ["kernel", "in a step", "us each", "us in a step"], floatfmt=".1f"), flush=True)


def time_floor(config, options):
    """Tokens a second."""
    rows = options.rows
    hidden = config.hidden_size
    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads
    head_dim = config.head_dim
    context = mean_context(options)
    capacity = 1 << context.bit_length()

    def random(*shape, scale=1.0):
        return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(0, scale)

    matrices = [
        ((heads + 2 * kv_heads) * head_dim, hidden),
        (hidden, heads * head_dim),
        (2 * config.intermediate_size, hidden),
        (hidden, config.intermediate_size),
    ]
    layers = [[random(*shape, scale=0.02) for shape in matrices] for _ in range(config.num_hidden_layers)]
    caches = [random(2, rows * capacity, kv_heads, head_dim) for _ in layers]
    head = random(config.vocab_size, hidden)
    embedded = random(rows, hidden)
    q_bounds = torch.arange(rows + 1, dtype=torch.int32, device=DEVICE)
    k_bounds = q_bounds * capacity
    lengths = torch.full((rows,), context, dtype=torch.int32, device=DEVICE)

    def attend(q, k, v):
        if DEVICE.type == "cuda":
            flash = torch.ops.aten._flash_attention_forward
            return flash(q, k, v, q_bounds, k_bounds, 1, capacity, 0.0, False, False, seqused_k=lengths)[0]
        k, v = (each.unflatten(0, (rows, -1))[:, :context].transpose(1, 2) for each in (k, v))
        return scaled_dot_product_attention(q[:, :, None], k, v, enable_gqa=True)

    def step():
        x = embedded
        for (qkv, o, gate_up, down), cache in zip(layers, caches, strict=True):
            q = (rms_norm(x, (hidden,)) @ qkv.T)[:, : heads * head_dim].unflatten(1, (heads, head_dim))
            x = x + attend(q, *cache).flatten(1) @ o.T
            gate, up = (rms_norm(x, (hidden,)) @ gate_up.T).chunk(2, dim=1)
            x = x + (silu(gate) * up) @ down.T
        logits = (x @ head.T).float()
        return (logits - torch.empty_like(logits).exponential_().log()).argmax(1)

    step()
    if DEVICE.type != "cuda":
        return rows / seconds_of(step)[0]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return 1000 * rows / do_bench(graph.replay, warmup=10, rep=100, return_mode="median")


def time_peft(folder, options):
    """Tokens a second, of decoding."""
    import_bitsandbytes()
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map=str(DEVICE))
    # In bf16 the adapters need no casts, which is PEFT's faster way.
    lora = peft.LoraConfig(r=RANK, target_modules="all-linear")
    model = peft.get_peft_model(base, lora, autocast_adapter_dtype=False).eval()
    steps = min(PEFT_STEPS, options.new)
    ids = random_prompts(options.rows, mean_context(options) - steps // 2, base.config.vocab_size).to(DEVICE)

    def generate(new_tokens):
        # cuDNN would compile its attention for each new length.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
            model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                do_sample=True,
                top_k=0,
                top_p=options.top_p,
                min_new_tokens=new_tokens,
                max_new_tokens=new_tokens,
                pad_token_id=0,
            )

    generate(2)
    short_seconds, _ = seconds_of(lambda: generate(2))
    seconds, _ = seconds_of(lambda: generate(2 + steps))
    return options.rows * steps / (seconds - short_seconds)


def then_free(result):
    gc.collect()
    torch.cuda.empty_cache()
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--shapes", nargs="+", choices=SHAPES, metavar="SHAPE", default=["qwen3-1.7b", "llama-3-8b-nf4"]
    )
    parser.add_argument("--models", type=Path, default=Path("outputs/shapes"), help="where the checkpoints are kept")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--prompt", type=int, default=256, help="tokens of each prompt")
    parser.add_argument("--new", type=int, default=96, help="tokens whose decoding is timed")
    parser.add_argument("--top_p", type=float, default=1.0)
    parser.add_argument("--profile", action="store_true", help="also print the kernels of one decoding step")
    parser.add_argument("--only_ours", action="store_true", help="for shapes other than dense ones with full attention")
    options = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()

    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}: {options.rows} rows at about {mean_context(options)} tokens. Tokens/s:")
    folders = {shape: checkpoint(shape, options.models) for shape in options.shapes}
    decoding = {}
    for shape, folder in folders.items():
        decoding[shape], whole, shared = then_free(time_ours(folder, options))
        print(
            f"{shape}: decoding {decoding[shape]:,.0f}; whole call {whole:,.0f}; with 8 answers a prompt {shared:,.0f}",
            flush=True,
        )
        if not options.only_ours:
            floor = then_free(time_floor(transformers.AutoConfig.from_pretrained(folder), options))
            print(f"{shape}: floor {floor:,.0f}; our decoding is {decoding[shape] / floor:.0%} of it", flush=True)
    for shape in () if options.only_ours else options.shapes:
        theirs = then_free(time_peft(folders[shape], options))
        print(f"{shape}: transformers + peft {theirs:,.0f}; ours is {decoding[shape] / theirs:.1f}x", flush=True)


if __name__ == "__main__":
    main()
