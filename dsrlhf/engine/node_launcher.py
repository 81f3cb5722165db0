"""DeepSpeed's launcher for one node, which here passes a scheduler's warning on to the ranks as it does SIGTERM."""

import signal

from deepspeed.launcher import launch

from dsrlhf.errors import WARNING_SIGNALS

if __name__ == "__main__":
    for number in WARNING_SIGNALS:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda *_: signal.raise_signal(signal.SIGTERM))
    launch.main()
