"""Several optimizers as one."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from funclip.bridge._compat.torchrec import is_keyed
from funclip.bridge._grads.parameters import parameters_by_id
from funclip.bridge._optimizer.stand_in import check_wrappable


class Several:
    """Optimizers that step together. They save as one whose groups are theirs in order."""

    def __init__(self, optimizers: Sequence[Any]) -> None:
        self.optimizers = list(optimizers)
        for optimizer in self.optimizers:
            check_wrappable(optimizer)
            if is_keyed(optimizer):
                raise ValueError("Join torchrec's optimizers with its CombinedOptimizer.")
            if isinstance(optimizer, torch.optim.LBFGS):
                raise ValueError("LBFGS takes many steps in one, and can't share a verdict.")
        ids = [set(parameters_by_id(optimizer)) for optimizer in self.optimizers]
        if not ids or len(set().union(*ids)) < sum(map(len, ids)):
            raise ValueError("List at least one optimizer, and each parameter in only one of them.")
        # Schedulers read these to learn what every group has.
        first, *others = (getattr(optimizer, "defaults", {}) for optimizer in self.optimizers)
        self.defaults = {k: v for k, v in first.items() if all(k in other for other in others)}
        has_momentum = all(x.keys() & {"momentum", "betas"} for x in (first, *others))
        if has_momentum and "betas" not in self.defaults:
            self.defaults.setdefault("momentum", None)

    def __repr__(self) -> str:
        return repr(self.optimizers)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> MutableMapping[Any, Any]:
        return _JointState(self.optimizers)

    @state.setter
    def state(self, state: Mapping[Any, Any]) -> None:
        entries = dict(state)
        self.state.clear()
        self.state.update(entries)

    def pass_on_momentum(self) -> None:
        """A scheduler cycles the same key in all groups. For Adam's, that is the first beta."""
        if "momentum" not in self.defaults:
            return
        with_betas = (x for x in self.optimizers if "momentum" not in x.defaults)
        for optimizer in with_betas:
            for group in optimizer.param_groups:
                group["betas"] = group.pop("momentum", group["betas"][0]), *group["betas"][1:]

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ValueError("Add the group to one of the optimizers. The wrapper will find it there.")

    def state_dict(self) -> dict[str, Any]:
        joined: dict[str, Any] = {"state": {}, "param_groups": []}
        for n, optimizer in enumerate(self.optimizers):
            saved = dict(optimizer.state_dict())
            first = sum(len(group["params"]) for group in joined["param_groups"])
            joined["state"] |= {first + i: x for i, x in saved.pop("state").items()}
            for group in saved.pop("param_groups"):
                joined["param_groups"].append(
                    {**group, "params": [first + i for i in group["params"]]}
                )
            joined |= {f"optimizer_{n}": saved} if saved else {}
        return joined

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        groups = list(state_dict["param_groups"])
        saved, wanted = ([len(group["params"]) for group in x] for x in (groups, self.param_groups))
        if saved != wanted:
            raise ValueError(f"The state has groups of {saved} parameters, not {wanted}.")
        for n, optimizer in enumerate(self.optimizers):
            its_groups = [groups.pop(0) for _ in optimizer.param_groups]
            keys = {key for group in its_groups for key in group["params"]}
            state = {key: x for key, x in state_dict["state"].items() if key in keys}
            rest = state_dict.get(f"optimizer_{n}", {})
            optimizer.load_state_dict({**rest, "state": state, "param_groups": its_groups})


class _JointState(MutableMapping):
    """A view of the optimizers' states, which can be changed as one optimizer's can."""

    def __init__(self, optimizers: list[Any]) -> None:
        self.optimizers = optimizers

    def _state_of(self, parameter: Any) -> Any:
        for optimizer in self.optimizers:
            if parameter in optimizer.state or id(parameter) in parameters_by_id(optimizer):
                return optimizer.state
        raise KeyError("None of the optimizers has this parameter.")

    def __contains__(self, parameter: object) -> bool:
        return any(parameter in optimizer.state for optimizer in self.optimizers)

    def get(self, parameter: Any, default: Any = None) -> Any:
        return self[parameter] if parameter in self else default  # noqa: SIM401

    def __getitem__(self, parameter: Any) -> Any:
        return self._state_of(parameter)[parameter]

    def __setitem__(self, parameter: Any, value: Any) -> None:
        self._state_of(parameter)[parameter] = value

    def __delitem__(self, parameter: Any) -> None:
        del self._state_of(parameter)[parameter]

    def __iter__(self) -> Iterator[Any]:
        return (parameter for optimizer in self.optimizers for parameter in optimizer.state)

    def __len__(self) -> int:
        return sum(len(optimizer.state) for optimizer in self.optimizers)
