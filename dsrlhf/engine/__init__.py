"""DeepSpeed: launch, collectives, training steps and export."""

import logging
import warnings

# DeepSpeed calls running on a CPU a warning, as soon as it is imported.
logging.getLogger("DeepSpeed").addFilter(lambda record: "Setting accelerator to CPU" not in record.getMessage())
# It also uses collectives under names that torch has deprecated, which a user can do nothing about.
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
