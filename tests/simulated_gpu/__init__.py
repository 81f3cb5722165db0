"""A simulated GPU, for tests only. docs/simulated-gpu.md says what it can and cannot show."""

import os
from collections import Counter

IS_ON = "SIMULATED_GPUS" in os.environ

# What this process has run on the device: "flash", "compiled", "graph replay", "cuDNN attention" and "collective".
calls = Counter()
