"""What happened since a trainer's last log line. Nothing here waits for a device."""

import torch
from torch import Tensor

from funclip.bridge._state.history import History


class Recent:
    def __init__(self, history: History) -> None:
        self._counts, self._peak = history.counts(), torch.tensor(torch.nan)

    def add(self, norm: Tensor) -> None:
        finite = norm.nan_to_num(torch.nan, torch.nan)  # the others show as skips
        self._peak = torch.fmax(finite, self._peak)

    def metrics(self, history: History, restart: bool) -> dict[str, Tensor]:
        counts, peak = history.counts(), self._peak
        steps, clips, skips = (counts - self._counts.to(counts.device)).float()
        if restart:
            self._counts, self._peak = counts, torch.tensor(torch.nan)
        rate = clips / steps.clamp(min=1)
        return {"grad_norm_max": peak, "recent_skips": skips, "recent_clip_rate": rate}
