"""Fine-tune SmolLM2 on a text file with low-rank adapters, as an NNX model in bfloat16.

python run.py lora FILE.txt               the same command resumes an interrupted run
python run.py lora FILE.txt --baseline    the same training in plain optax, for comparison
"""

import argparse
import time
from typing import Any

import jax
import jax.numpy as jnp
import optax
import pretrained
import text_file
import tuning
from flax import nnx
from llama import Llama

import jaxopt_suite as js


def baseline(model: Llama, data: Any, args: argparse.Namespace) -> Llama:
    graph, adapters, rest = nnx.split(model, nnx.LoRAParam, ...)

    def loss(adapters: nnx.State, tokens: jax.Array, rest: nnx.State) -> jax.Array:
        return nnx.merge(graph, optax.tree.cast(adapters, jnp.bfloat16), rest).loss(tokens)

    return nnx.merge(graph, tuning.with_optax(loss, adapters, data, args, rest), rest)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = tuning.Parser(__doc__, "a Llama", "HuggingFaceTB/SmolLM2-135M-Instruct", 1e-3)
    parser.option("--rank", 8, "of the adapters")
    args = parser.checked(argv)
    if args.rank < 1:
        parser.error(f"--rank must be at least 1, got {args.rank}")
    return args


def run(args: argparse.Namespace) -> None:
    text, source = text_file.read(args.file, args.encoding), pretrained.folder_of(args.model)
    tokenizer = pretrained.tokenizer(source)
    model = Llama(source, jnp.bfloat16, args.rank, nnx.Rngs(args.seed))
    tokens = tuning.encode(text, tokenizer, args, len(model.embedding), model.positions)
    train, held_out = tuning.split(tokens, args.context, args.batch_size)
    folder = tuning.run_folder(args, tokens, model)
    adapters = optax.tree.size(nnx.state(model, nnx.LoRAParam))
    print(f"{adapters:,} of {optax.tree.size(model):,} weights to train, {len(tokens):,} tokens")

    def report(when: str) -> None:
        print(f"Held-out loss {when}: {tuning.mean_loss(Llama.loss, model, held_out):.4f}")
        sample = tuning.sample(Llama.__call__, model, held_out, model.positions, args.seed)
        tuning.say(f"Sample {when}: {tokenizer.decode(sample)}")

    if not args.compiler_memory:
        folder.mkdir(parents=True, exist_ok=True)
        report("before")
    data, start = js.batches(train, args.batch_size, seed=args.seed), time.perf_counter()
    if args.baseline:
        model, steps = baseline(model, data, args), args.steps
    else:
        opt = js.adamw(args.learning_rate, weight_decay=tuning.WEIGHT_DECAY)
        opt = js.freeze(js.clip(opt, global_norm=tuning.CLIP_NORM), nnx.Not(nnx.LoRAParam))
        trainer = js.Trainer(
            Llama.loss, opt, compute_dtype=jnp.bfloat16, microbatches=args.microbatches
        )
        state = trainer.init(model)
        del model  # The state holds a copy.
        model, steps = tuning.fit(trainer, state, data, args, folder)
    print(f"Training took {time.perf_counter() - start:.1f} s")
    report("after")
    tuning.report_peak()
    model.save_adapter(adapter := folder / f"adapter-{steps}", args.model)
    print(f"The adapter is in {adapter}")


def main(argv: list[str] | None = None) -> None:
    tuning.exiting_on_error(run, parse_arguments(argv))


if __name__ == "__main__":
    main()
