"""Progress of a batch or a script, on one rising scale."""

import math

from gateway.protocol.caller import Caller
from gateway.protocol.codec import Json


class Progress:
    """Reports one rising scale from calls that each count in their own way. A script has no total."""

    def __init__(self, caller: Caller, calls: int | None) -> None:
        self._caller, self._calls = caller, calls
        self._finished = self._updates = 0
        self._last = -1.0

    def update(self, params: Json) -> None:
        if self._calls == 1:
            self._caller.report_progress(params)
            return
        self._updates += 1
        done, total = params.get("progress"), params.get("total")
        share = self._updates / (self._updates + 1)
        if isinstance(done, int | float) and isinstance(total, int | float) and total > 0:
            share = min(max(done, 0), total) / total * 0.99
        self._send(self._finished + share, params)

    def call_finished(self) -> None:
        self._finished, self._updates = self._finished + 1, 0
        if self._calls != 1 and self._caller.progress_token is not None:
            self._send(self._finished, {})

    def _send(self, progress: float, params: Json) -> None:
        # An update that does not rise is nudged rather than dropped, since its message may be new.
        self._last = max(progress, math.nextafter(self._last, math.inf))
        update = {**params, "progress": self._last, "total": self._calls}
        self._caller.report_progress({key: value for key, value in update.items() if value is not None})
