"""Four simulated CPU devices, and quick unoptimised compilation, for every test."""

import jax

jax.config.update("jax_num_cpu_devices", 4)
