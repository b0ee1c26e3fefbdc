"""A tiny random Llama in Hugging Face's layout, whose tokens are bytes.

With torch, transformers and peft installed too, `python -m tests.tiny_llama` records the logits
that they give it, with and without an adapter, and SmolLM2.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from tests.tiny_gpt2 import SENTENCE, TOKENS, write_tokenizer

RECORDING = Path(__file__).parent / "reference" / "llama-logits.npz"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEPT = np.s_[..., ::768]  # Of SmolLM2's vocabulary.


def write(folder):
    parts = {"input_layernorm": (16,), "post_attention_layernorm": (16,)}
    parts |= {f"self_attn.{x}_proj": (16 if x in "qo" else 8, 16) for x in "qkvo"}
    parts |= {"mlp.gate_proj": (24, 16), "mlp.up_proj": (24, 16), "mlp.down_proj": (16, 24)}
    shapes = {f"model.layers.{i}.{name}": x for i in range(2) for name, x in parts.items()}
    shapes |= {"model.embed_tokens": (256, 16), "model.norm": (16,), "lm_head": (256, 16)}
    random = np.random.RandomState(0)
    weights = {f"{k}.weight": random.normal(0, 0.4, x).astype("f4") for k, x in shapes.items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = dict(model_type="llama", vocab_size=256, max_position_embeddings=32, hidden_size=16)
    config |= dict(intermediate_size=24, num_hidden_layers=2, rms_norm_eps=1e-2, rope_theta=10.0)
    config |= dict(num_attention_heads=4, num_key_value_heads=2)
    (folder / "config.json").write_text(json.dumps(config))
    return write_tokenizer(folder)


def with_random_adapters(model):
    random = np.random.RandomState(1)
    for _, layer in sorted(model.blocks.attention.items()):
        for part in (layer.lora_A, layer.lora_B):
            part[...] = random.normal(0, 0.4, part.shape).astype("f4")
    return model


if __name__ == "__main__":
    import peft
    import torch
    import transformers
    from flax import nnx

    sys.path.insert(0, "examples")
    from llama import Llama

    def logits(model, ids):
        return model(torch.tensor(ids)).logits.detach().numpy()

    load = transformers.LlamaForCausalLM.from_pretrained
    with tempfile.TemporaryDirectory() as scratch:
        tiny = load(folder := write(Path(scratch)))
        recorded = {"tiny": logits(tiny, TOKENS)[..., ::16]}
        ours = with_random_adapters(Llama(folder, "float32", 2, nnx.Rngs(0)))
        ours.save_adapter(folder / "adapter", scratch)
        adapted = peft.PeftModel.from_pretrained(tiny, folder / "adapter")
        recorded["adapted"] = logits(adapted, TOKENS)[..., ::16]
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM2)([SENTENCE]).input_ids
    real = logits(load(SMOLLM2, dtype=torch.float32), ids)[KEPT]
    np.savez_compressed(RECORDING, **recorded, ids=ids, smollm2=real)
