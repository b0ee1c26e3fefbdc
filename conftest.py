"""What every test and doctest runs with."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

jax.config.update("jax_num_cpu_devices", 4)

collect_ignore = ["tests/reference/record.py"]  # It needs TensorFlow, Keras and PyTorch.


@pytest.fixture(autouse=True, scope="session")
def _doctest_names(doctest_namespace: dict[str, object]) -> None:
    import jaxopt_suite as js

    doctest_namespace.update(js=js, jax=jax, jnp=jnp, np=np, optax=optax)
