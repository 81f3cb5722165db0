"""For a launcher: deepspeed --num_gpus 8 stages/ppo.py key=value ..."""

import sys

from dsrlhf.cli.main import main

if __name__ == "__main__":
    main(["ppo", *sys.argv[1:]], prog_name="dsrlhf")
