"""The examples' real models give what transformers gives. A run downloads one, of about 300 MB."""

import jax
import numpy as np
import pretrained
import pytest
from flax import nnx
from gpt2 import GPT2
from llama import Llama

from tests import tiny_gpt2, tiny_llama
from tests.sampling import rotating

pytestmark = pytest.mark.slow


def check_distilgpt2(folder):
    model = GPT2.open(str(folder))
    ids = model.tokenizer().encode(tiny_gpt2.SENTENCE).ids
    assert ids == [464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290, 11, 41492, 306, 13]
    loss = jax.jit(model.loss)(model.load("float32"), np.array([ids]))
    assert float(loss) == pytest.approx(6.498102, abs=1e-4)


def check_smollm2(folder):
    recorded = dict(np.load(tiny_llama.RECORDING))
    ids = pretrained.tokenizer(folder).encode(tiny_llama.SENTENCE).ids
    assert [ids] == recorded["ids"].tolist()
    logits = jax.jit(Llama.__call__)(Llama(folder, "float32", 8, nnx.Rngs(0)), recorded["ids"])
    np.testing.assert_allclose(logits[tiny_llama.KEPT], recorded["smollm2"], atol=2e-4)


CHECKS = {"distilbert/distilgpt2": check_distilgpt2, tiny_llama.SMOLLM2: check_smollm2}


@pytest.mark.parametrize("name", rotating(CHECKS, 1))
def test_its_tokens_and_outputs_are_those_of_transformers(name):
    try:
        folder = pretrained.folder_of(name)
    except OSError as error:
        pytest.skip(str(error))
    CHECKS[name](folder)
