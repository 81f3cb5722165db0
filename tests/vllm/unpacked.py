"""A worker extension that `vllm serve` imports on a CPU, where a reload would otherwise miss some weights."""

from dsrlhf.sampling.vllm import keep_weights_unpacked
from tests.vllm import gloo

keep_weights_unpacked()
gloo.install_in_a_worker()


class Extension:
    pass
