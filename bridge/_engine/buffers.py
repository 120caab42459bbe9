"""A bad batch goes through the forward pass, and so into BatchNorm's statistics, skipped or not.

So buffers are copied ahead of a step's first pass. If the step is skipped, torch's norm layers get
all of theirs back. What other buffers mean is unknown, so those get back only the values that have
stopped being finite. Whatever is written outside the model's calls is the user's, and stays.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from funclip.bridge._compat.torch_modules import (
    Call,
    Watcher,
    is_inside_ddp,
    is_torchs_norm,
    version,
    watch,
)
from funclip.bridge._compat.torch_tensors import (
    flatten_together,
    foreach_clone,
    foreach_copy_,
    is_traced,
    persistent_buffers,
)
from funclip.bridge._grads.devices import upload
from funclip.bridge._grads.views import stored_values

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_COUNTER = "num_batches_tracked"

Copies = dict[str, Tensor]  # of one module's buffers, by name


class Outcome(NamedTuple):
    """Of a step. The flags are tensors, since the host may not know them."""

    is_skipped: Tensor
    # For gradients that aren't finite, with nothing wrong in the loss. Under a loss scaler that is
    # no fault, and the statistics stay as they do in torch's own loop.
    may_be_overflow: Tensor
    is_known_taken: bool  # the host has read the verdict, and it is no skip


class _Keeper:
    """The copies of one module's own buffers."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.is_norm = is_torchs_norm(module)
        self.last = _copies([self])[0]  # as the last step left them
        self.start: Copies = {}  # ahead of the latest passes
        self.has_run = False  # since the last step, as far as was seen
        self.is_fresh = False  # the user has set its statistics, and nothing has trained since
        self.note_versions()

    def buffers(self) -> dict[str, Tensor]:
        """Those outside the `state_dict` are caches."""
        dtypes = (*_FLOATS, torch.int64) if self.is_norm else _FLOATS
        named = persistent_buffers(self.module).items()
        return {name: x for name, x in named if _is_plain(x) and x.dtype in dtypes}

    def note_versions(self) -> None:
        self._versions = {name: (x, version(x)) for name, x in self.buffers().items()}

    def count_writes(self) -> dict[str, float]:
        """For each buffer, since `note_versions`. One that was replaced has had infinitely many."""
        counts = {}
        for name, buffer in self.buffers().items():
            known, known_version = self._versions.get(name, (None, 0))
            counts[name] = version(buffer) - known_version if buffer is known else torch.inf
        return counts

    def keep_writes(self) -> None:
        self.keep([name for name, count in self.count_writes().items() if count])

    def keep(self, names: Iterable[str]) -> None:
        """No skip will undo their present values."""
        for name in names:
            now = _values(self.buffers()[name])
            kept = _without_nan(now, _like(now, self.last.get(name)))
            self.start[name] = self.last[name] = kept
            self.is_fresh = self.is_norm
        self.note_versions()

    def find_start(self, own_last_start: Copies | None) -> Copies:
        """What a skip goes back to. A buffer that it lacks has had no pass."""
        if self.has_run:
            self.keep_writes()
            return self.start
        # Passes within a compiled function go unseen, but write no buffer more than the counter.
        counts = self.count_writes()
        by_passes = counts.get(_COUNTER, 0)
        if 0 < by_passes < torch.inf:
            self.start = self.last
        elif self.start is own_last_start:  # if not, another optimizer stepped on the same passes
            self.start = {}
        self.keep(name for name, n in counts.items() if n > by_passes or n == torch.inf)
        return self.start


# All optimizers of a model share its copies, so that one that seldom steps has recent ones too.
_KEEPERS = weakref.WeakValueDictionary[int, _Keeper]()


class _Alike(NamedTuple):
    """Buffers of one device and dtype. All but the first field are joined into vectors."""

    buffers: list[Tensor]
    now: Tensor
    start: Tensor

    def is_spoiled(self) -> Tensor:
        return (self.start.isfinite() & ~self.now.isfinite()).any()

    def write(self, values: Tensor) -> None:
        pieces = zip(values.split([x.numel() for x in self.buffers]), self.buffers, strict=True)
        foreach_copy_(self.buffers, [piece.view_as(buffer) for piece, buffer in pieces])


class Buffers(Watcher):
    """Takes a skipped step's passes out of a model's buffers."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._modules: list[nn.Module] = []
        self._keepers: list[_Keeper] = []
        self._within: dict[nn.Module, list[_Keeper]] = {}
        self._unwatch = watch([], self)
        self._outermost: Call | None = None
        self._is_calibrating = False
        self._has_stepped = False
        self._starts: dict[_Keeper, Copies] = {}  # of the last step
        self._undone: tuple[list[_Alike], Tensor] | None = None
        self._find_keepers()

    def before(self, call: Call) -> None:
        if self._outermost is not None or is_traced() or torch.jit.is_tracing():
            return
        self._outermost = call
        within = self._within[call.module]
        for keeper in within:
            if not keeper.has_run:  # what comes now is not on the passes of the last step
                keeper.start = {}
        if not is_inside_ddp():  # which has just broadcast the buffers, a bad batch's trace too
            for keeper in within:
                keeper.keep_writes()
        training = [keeper for keeper in within if keeper.module.training]
        # As in swa_utils.update_bn: a reset, and then passes that no step will follow.
        self._is_calibrating = not torch.is_grad_enabled() and any(x.is_fresh for x in training)
        if self._is_calibrating:
            return
        for keeper in training:
            keeper.is_fresh = False
        if not all(keeper.has_run for keeper in training):
            self._begin_step()

    def after(self, call: Call, output: Any) -> None:
        if call is not self._outermost:
            return
        self._outermost = None
        for keeper in self._within[call.module]:
            if self._is_calibrating and keeper.is_fresh:
                keeper.keep(keeper.buffers())
            else:
                keeper.note_versions()

    def overwritten(self, module: nn.Module) -> None:
        if (keeper := _KEEPERS.get(id(module))) is not None:
            keeper.last = {}  # so that even a NaN is kept
            keeper.keep(keeper.buffers())

    def is_idle(self) -> bool:
        """Whether there is nothing to settle. Until the first step, trainers may add modules."""
        if self._keepers or not self._has_stepped:
            self._find_keepers()
        self._has_stepped = True
        return not self._keepers

    def settle(self, outcome: Outcome, has_scaler: bool, is_same_step: bool) -> None:
        """`is_same_step` if an optimizer has called its closure again."""
        starts = {x: x.find_start(self._starts.get(x)) for x in self._keepers}
        self._starts = starts | self._starts if is_same_step else starts
        is_skipped = outcome.is_skipped
        if not outcome.is_known_taken:
            _mend_if(is_skipped, self._alike(x for x in self._keepers if not x.is_norm))

        statistics = self._alike(x for x in self._keepers if x.is_norm)
        is_fault = is_skipped & ~outcome.may_be_overflow
        for x in statistics:  # an input of 1e21 makes the variance inf, even in a sound step
            is_fault = upload(is_fault, x.now.device) | x.is_spoiled()
        must_undo = is_fault if has_scaler else is_fault | upload(is_skipped, is_fault.device)
        may_look = outcome.is_known_taken and must_undo.is_cpu
        if not may_look or must_undo:
            _undo_if(must_undo, statistics)
        self._undone = None if outcome.is_known_taken or has_scaler else (statistics, is_fault)
        self._end_step()

    def note_scaler(self) -> None:
        """Gradients that are clipped ahead of the step are judged before a scaler shows itself."""
        if self._undone is not None:
            statistics, is_fault = self._undone
            self._undone = None
            _undo_if(is_fault, statistics)
            self._end_step()

    def _begin_step(self) -> None:
        waiting = [keeper for keeper in self._keepers if not keeper.has_run]
        for keeper, copies in zip(waiting, _copies(waiting), strict=True):
            keeper.start = copies
            keeper.has_run = True

    def _end_step(self) -> None:
        for keeper, copies in zip(self._keepers, _copies(self._keepers), strict=True):
            keeper.last = copies
            keeper.has_run = keeper.is_fresh = False
            keeper.note_versions()
        self._outermost = None

    def _alike(self, keepers: Iterable[_Keeper]) -> list[_Alike]:
        groups = defaultdict(list)
        for keeper in keepers:
            for name, buffer in keeper.buffers().items():
                now = _values(buffer)
                start = _like(now, self._starts[keeper].get(name))
                groups[now.device, now.dtype].append(
                    (now, start, _like(now, keeper.last.get(name)))
                )
        alike = []
        for group in groups.values():
            buffers, starts, lasts = map(list, zip(*group, strict=True))
            start = _without_nan(flatten_together(starts), flatten_together(lasts))
            alike.append(_Alike(buffers, flatten_together(buffers).clone(), start))
        return alike

    def _find_keepers(self) -> None:
        modules = list(self._model.modules())
        owners = list(filter(_may_have_floats, modules))
        if modules == self._modules and owners == [x.module for x in self._keepers]:
            return
        self._modules = modules
        keepers = {x: _KEEPERS.get(id(x)) or _KEEPERS.setdefault(id(x), _Keeper(x)) for x in owners}
        self._keepers = list(keepers.values())
        within = {x: [keepers[y] for y in x.modules() if y in keepers] for x in modules if keepers}
        self._within = {module: found for module, found in within.items() if found}
        self._unwatch()
        self._unwatch = watch(self._within, self)


def _undo_if(flag: Tensor, statistics: list[_Alike]) -> None:
    for x in statistics:
        x.write(x.start.where(upload(flag, x.now.device), x.now))


def _mend_if(flag: Tensor, others: list[_Alike]) -> None:
    for x in others:
        x.write(x.start.where(upload(flag, x.now.device) & ~x.now.isfinite(), x.now))


def _copies(keepers: list[_Keeper]) -> list[Copies]:
    """With one kernel for each device and dtype."""
    copies: list[Copies] = [{} for _ in keepers]
    groups = defaultdict(list)
    for keeper, own in zip(keepers, copies, strict=True):
        for name, buffer in keeper.buffers().items():
            groups[buffer.device, buffer.dtype].append((own, name, _values(buffer)))
    for group in groups.values():
        clones = foreach_clone([values for _, _, values in group])
        for (own, name, _), clone in zip(group, clones, strict=True):
            own[name] = clone
    return copies


def _values(buffer: Tensor) -> Tensor:
    """A write to these is unseen by autograd, which may have saved the buffer."""
    return stored_values(buffer.data)


def _like(now: Tensor, copy: Tensor | None) -> Tensor:
    """A buffer may be new, or have another shape, dtype or device than it had."""
    return now if copy is None or copy.shape != now.shape else copy.to(now)


def _without_nan(values: Tensor, earlier: Tensor) -> Tensor:
    """A NaN is never the user's wish. A method that was called directly has written it."""
    return earlier.where(values.isnan(), values)


def _may_have_floats(module: nn.Module) -> bool:
    return any(x is None or x.dtype in _FLOATS for x in persistent_buffers(module).values())


def _is_plain(x: Tensor | None) -> TypeGuard[Tensor]:
    if x is None or type(x) is not Tensor or x.layout != torch.strided:
        return False
    return x.numel() > 0 and not (x.is_meta or x.is_inference())


class _OnLoad:
    """Models that were pickled whole under funclip 0.3 have this hook, and must still load."""

    def __call__(self, *_: object) -> None:
        pass
