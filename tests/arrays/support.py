"""What the tests of this folder share."""

from tests.sampling import covering


def on_each_platform(**axes):
    """Like `covering`, with one more axis: whose code is traced."""
    return covering(platform=["cpu", "cuda", "tpu"], **axes)
