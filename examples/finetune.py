"""Fine-tune a pretrained GPT-2 on a text file, with bfloat16 weights and int8 AdamW or Muon state.

python run.py finetune FILE.txt               the same command resumes an interrupted run
python run.py finetune FILE.txt --baseline    float32 optax AdamW, for comparison
"""

import argparse
import functools
import hashlib
import itertools
import math
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import text_file
from gpt2 import GPT2, Params
from tqdm import tqdm

import jaxopt_suite as js

WEIGHT_DECAY = 0.01
CLIP_NORM = 1.0
MOST_HELD_OUT = 8192
PROMPT, SAMPLE = 8, 24


def finetune(
    model: GPT2, params: Params, data: Any, args: argparse.Namespace, folder: Path
) -> tuple[Params, int]:
    """The tuned weights and their step. `params` is emptied, so that it is not held twice."""
    opt = getattr(js, args.optimizer)(
        args.learning_rate, weight_decay=WEIGHT_DECAY, state_dtype="int8", rounding=args.rounding
    )
    opt = js.clip(opt, global_norm=CLIP_NORM)
    trainer = js.Trainer(model.loss, opt, microbatches=args.microbatches)
    state = trainer.init(params)
    params.clear()
    report_memory(trainer.step, state, data, args.compiler_memory)
    saving = dict(checkpoint_dir=folder, checkpoint_every=args.checkpoint_every, keep=2)
    state, _ = js.fit(
        trainer, state, data, steps=args.steps, **(saving if args.checkpoint_every else {})
    )
    if (done := int(state.batches_seen)) > args.steps:
        print(f"This run had already made {done} steps, so the results are for those")
    return state.params, done


def baseline(model: GPT2, params: Params, data: Any, args: argparse.Namespace) -> Params:
    """The same training in plain optax: one compiled step, which donates its state."""
    adamw = optax.adamw(args.learning_rate, weight_decay=WEIGHT_DECAY)
    opt = optax.chain(optax.clip_by_global_norm(CLIP_NORM), adamw)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: tuple[Params, Any], batch: jax.Array) -> tuple[Any, jax.Array]:
        params, opt_state = state

        def add(total: Any, tokens: jax.Array) -> tuple[Any, None]:
            part = jax.value_and_grad(model.loss)(params, tokens)
            return optax.tree.add_scale(total, 1 / args.microbatches, part), None

        parts = batch.reshape(args.microbatches, -1, batch.shape[1])
        (loss, grads), _ = jax.lax.scan(add, optax.tree.zeros_like((0.0, params)), parts)
        updates, opt_state = opt.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), loss

    state = params, opt.init(params)
    report_memory(step, state, data, args.compiler_memory)
    batches = itertools.chain.from_iterable(map(data.epoch, itertools.count()))
    for batch in (bar := tqdm(itertools.islice(batches, args.steps), total=args.steps)):
        state, loss = step(state, batch)
        bar.set_postfix(loss=float(loss), refresh=False)
    return state[0]


def split(tokens: np.ndarray, context: int, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows of `context + 1` tokens to train on, and others from the text's last tenth to test on.

    Training rows overlap just enough to fill whole batches, so that the step compiles once.
    """
    if len(tokens) < (needed := 2 * (context + 1)):
        raise ValueError(
            f"the text is too short: it has {len(tokens)} tokens, and --context {context} "
            f"needs {needed}"
        )
    held_rows = max(1, min(len(tokens) // 10, MOST_HELD_OUT) // context)
    train, held_out = np.split(tokens, [len(tokens) - held_rows * context - 1])
    rows = batch_size * math.ceil((len(train) - 1) / (context * batch_size))
    starts = np.linspace(0, len(train) - context - 1, rows).round().astype(int)
    windows = functools.partial(np.lib.stride_tricks.sliding_window_view, window_shape=context + 1)
    return windows(train)[starts], windows(held_out)[::context]


def sample(model: GPT2, params: Params, prompt: np.ndarray, seed: int) -> list[int]:
    """`prompt`, continued by drawing from the 40 likeliest tokens."""

    @jax.jit
    def extend(params: Params, tokens: jax.Array, i: int) -> jax.Array:
        logits = model.logits(params, tokens[None])[0, i - 1]
        best, ids = jax.lax.top_k(logits, min(40, len(logits)))
        key = jax.random.fold_in(jax.random.key(np.uint32(seed)), i)
        return tokens.at[i].set(ids[jax.random.categorical(key, best)])

    tokens = jnp.pad(prompt, (0, SAMPLE))[: model.positions]
    for i in range(len(prompt), len(tokens)):
        tokens = extend(params, tokens, i).block_until_ready()
    return tokens.tolist()


def report_memory(step: Callable[..., Any], state: Any, data: Iterable, compiled: bool) -> None:
    print(f"Weights and state: {sum(x.nbytes for x in jax.tree.leaves(state)) / 1e6:,.0f} MB")
    if compiled:
        program = jax.jit(step, donate_argnums=0).lower(state, next(iter(data))).compile()
        sizes: Any = program.memory_analysis()
        kept = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        scratch = sizes.temp_size_in_bytes
        print(f"A step takes {(kept + scratch) / 1e6:,.0f} MB, {scratch / 1e6:,.0f} MB as scratch")
        sys.exit(0)


def report_peak() -> None:
    if stats := jax.devices()[0].memory_stats():
        print(f"Peak memory of the device: {stats['peak_bytes_in_use'] / 1e6:,.0f} MB")
    if sys.platform != "win32":
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        print(f"Peak memory of the process: {peak / 1e6:,.0f} MB")


def run_folder(args: argparse.Namespace, tokens: np.ndarray, params: Params) -> Path:
    """A folder of its own for each text, model and setting, so that no run resumes another."""
    names = "baseline", "context", "batch_size", "learning_rate", "rounding", "seed"
    digest = hashlib.sha256(repr([getattr(args, name) for name in names]).encode())
    if args.optimizer != "adamw":  # AdamW's folders keep the names that they have always had.
        digest.update(args.optimizer.encode())
    for array in jax.tree.leaves((tokens, params)):
        digest.update(np.asarray(array).view(np.uint8).data)
    return args.runs / f"{args.file.stem}-{digest.hexdigest()[:8]}"


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )

    def option(flag: str, default: Any, help: str, **more: Any) -> None:
        help = f"{help} (default: {default})"
        parser.add_argument(flag, type=type(default), default=default, help=help, **more)

    parser.add_argument("file", type=Path, help="plain text")
    parser.add_argument("--encoding", help="the file's, if it is not recognised")
    option("--model", "distilbert/distilgpt2", "a GPT-2 on the Hugging Face Hub, or a folder")
    option("--steps", 100, "the total; raise it to train on")
    option("--context", 128, "tokens in a row")
    option("--batch-size", 8, "rows in a step")
    option("--microbatches", 4, "parts of a batch")
    option("--optimizer", "adamw", "the rule", choices=["adamw", "muon"])
    option("--learning-rate", 1e-4, "constant")
    option("--rounding", "compensated", "of the weights", choices=["compensated", "stochastic"])
    option("--seed", 0, "of the rows' order and the sample")
    option("--runs", Path("runs"), "where checkpoints and the tuned model go")
    option("--checkpoint-every", 25, "steps, or 0 for no checkpoints")
    parser.add_argument("--baseline", action="store_true", help="float32 optax, no checkpoints")
    parser.add_argument(
        "--compiler-memory", action="store_true", help="only print the memory that a step takes"
    )
    args = parser.parse_args(argv)
    least = dict(steps=1, context=1, batch_size=1, microbatches=1, checkpoint_every=0, seed=0)
    for name, low in least.items():
        if not low <= (value := getattr(args, name)) < 2**31:
            parser.error(f"--{name.replace('_', '-')} must be from {low} to 2**31 - 1, got {value}")
    if args.baseline and args.optimizer != "adamw":
        parser.error(f"--baseline is AdamW, so it cannot go with --optimizer {args.optimizer}")
    if args.batch_size % args.microbatches:
        parser.error(f"--microbatches {args.microbatches} must divide the batch, {args.batch_size}")
    if not 0 < args.learning_rate < math.inf:
        parser.error(f"--learning-rate must be positive and finite, got {args.learning_rate}")
    return args


def run(args: argparse.Namespace) -> None:
    text = text_file.read(args.file, args.encoding)
    model = GPT2.open(args.model)
    if args.context > model.positions:
        raise ValueError(f"--context {args.context} exceeds the model's {model.positions}")
    tokenizer = model.tokenizer()
    tokens = np.array(tokenizer.encode(text).ids, np.int32)
    train, held_out = split(tokens, args.context, args.batch_size)
    params = model.load(jnp.float32 if args.baseline else jnp.bfloat16)
    if tokens.max() >= len(params["wte.weight"]):
        raise ValueError(f"the tokenizer of {args.model} has tokens that its weights lack")
    folder = run_folder(args, tokens, params)
    print(f"{optax.tree.size(params):,} weights, {len(tokens):,} tokens")

    def held_out_loss(params: Params) -> float:
        return np.mean([float(jax.jit(model.loss)(params, row[None])) for row in held_out]).item()

    if not args.compiler_memory:
        folder.mkdir(parents=True, exist_ok=True)
        print(f"Held-out loss before: {held_out_loss(params):.4f}", flush=True)
    data = js.batches(train, args.batch_size, seed=args.seed)
    if args.baseline:
        params, steps = baseline(model, params, data, args), args.steps
    else:
        params, steps = finetune(model, params, data, args, folder)
    print(f"Held-out loss after: {held_out_loss(params):.4f}")
    report_peak()
    model.save(params, tuned := folder / f"model-{steps}")
    print(f"The tuned model is in {tuned}", flush=True)
    continued = tokenizer.decode(sample(model, params, held_out[0, :PROMPT], args.seed))
    encoding = sys.stdout.encoding or "utf-8"
    print("Sample:", continued.encode(encoding, "replace").decode(encoding))


def main(argv: list[str] | None = None) -> None:
    try:
        run(parse_arguments(argv))
    except (OSError, ValueError, FloatingPointError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
