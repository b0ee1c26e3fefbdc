"""The packages of the `train` extra, imported only when they are needed."""

import importlib
from typing import Any


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{purpose} need {module}, which comes with jaxopt_suite's train extra: "
            "pip install tensorstore tensorboardX",
            name=error.name,
        ) from error
