"""NeMo Gym watches this process, while a forkgym service answers at its address."""

import signal

signal.pause()
