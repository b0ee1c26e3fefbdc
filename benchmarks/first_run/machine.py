"""The card's name, and the versions."""

import functools
import platform

import jax

from benchmarks import report
from benchmarks.first_run import Result, Section


def section(small: bool) -> Section:
    device = jax.devices()[0]
    memory = (device.memory_stats() or {}).get("bytes_limit")
    facts = {
        "Device": report.hardware(),
        "Devices": str(jax.device_count()),
        "Memory that JAX may use": f"{memory / 2**30:.1f} GiB" if memory else "the host's",
        "Platform": " ".join(device.client.platform_version.split()),
        "Python": platform.python_version(),
        **report.versions(),
    }
    note = "JAX found no GPU or TPU, so this is the CPU's report." * (device.platform == "cpu")
    note += " With `--small`, the times mean nothing." * small
    jobs = {name: functools.partial(Result, [[value]]) for name, value in facts.items()}
    return Section(note.strip(), ("", ""), jobs)
