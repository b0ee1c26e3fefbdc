"""A tiny random GPT-2 in Hugging Face's layout, whose tokens are bytes.

With torch and transformers installed, `python tests/tiny_gpt2.py` prints the values that
`test_finetune.py` expects of it and of distilgpt2.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

WIDTH, POSITIONS = 16, 32
TOKENS = [[72, 101, 108, 108, 111], [0, 255, 7, 7, 200]]
SENTENCE = "The quick brown fox jumps over the lazy dog, naïvely."


def write(folder, layers=2):
    shapes = {"wte.weight": (256, WIDTH), "wpe.weight": (POSITIONS, WIDTH)}
    parts = {"ln_1": (1,), "attn.c_attn": (1, 3), "attn.c_proj": (1, 1)}
    parts |= {"ln_2": (1,), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    parts = {f"h.{i}.{name}": sizes for i in range(layers) for name, sizes in parts.items()}
    for name, sizes in (parts | {"ln_f": (1,)}).items():
        shapes[f"{name}.weight"] = tuple(WIDTH * size for size in sizes)
        shapes[f"{name}.bias"] = (WIDTH * sizes[-1],)
    random = np.random.RandomState(0)  # Its stream is the same in every version of NumPy.
    weights = {name: random.normal(0, 0.4, shape).astype("f4") for name, shape in shapes.items()}
    weights["h.0.attn.bias"] = np.tri(POSITIONS, dtype="f4")[None, None]
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})

    config = dict(model_type="gpt2", vocab_size=256, n_positions=POSITIONS, n_embd=WIDTH)
    config |= dict(n_layer=layers, n_head=2, layer_norm_epsilon=1e-2)
    (folder / "config.json").write_text(json.dumps(config))
    return write_tokenizer(folder)


def write_tokenizer(folder):
    """A byte-level vocabulary spells each byte as a visible character."""
    letters = [*range(33, 127), *range(161, 173), *range(174, 324)]
    level = dict(type="ByteLevel", add_prefix_space=False, trim_offsets=True)
    model = dict(type="BPE", vocab={chr(x): i for i, x in enumerate(letters)}, merges=[])
    tokenizer = dict(version="1.0", added_tokens=[], pre_tokenizer=level, decoder=level)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"model": model}))
    return folder


if __name__ == "__main__":
    import torch
    import transformers

    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as scratch:
        tiny = transformers.GPT2LMHeadModel.from_pretrained(write(Path(scratch)))
        result = tiny(torch.tensor(TOKENS), labels=torch.tensor(TOKENS))
    print(result.logits[..., 42].double().numpy().round(6).tolist(), result.loss.item())
    ids = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")([SENTENCE]).input_ids
    real = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    print(ids, real(torch.tensor(ids), labels=torch.tensor(ids)).loss.item())
