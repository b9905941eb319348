"""Setting the interpreter up for a process that serves for months."""

import asyncio
import ctypes
import gc
import sys
import time

QUIET_SECONDS = 3.0
_QUIET_CPU = 0.05  # Less than this share of a core is a quiet spell.
_WORTH_TIDYING = 0.5  # Seconds of CPU since the last time.


def tune() -> None:
    # What was imported lives for ever; the collector need not walk it again and again.
    gc.freeze()
    # While a thread indexes or selects, the event loop waits this long for the interpreter at each event.
    sys.setswitchinterval(0.0005)


async def tidy_when_quiet() -> None:
    """Give back what a burst left: large messages in failed calls' cycles, and pages that glibc keeps."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    tidied = time.process_time()
    while True:
        before = time.process_time()
        await asyncio.sleep(QUIET_SECONDS)
        now = time.process_time()
        if now - before < _QUIET_CPU * QUIET_SECONDS and now - tidied > _WORTH_TIDYING:
            gc.collect()
            if trim:
                trim(0)
            tidied = time.process_time()
