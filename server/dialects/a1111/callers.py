"""What A1111 keeps for the whole server, kept here for each caller."""

from collections import OrderedDict
from dataclasses import dataclass, field

from fastapi import Request

from server.api.answering import caller_of
from server.dialects.a1111.schemas import Overrides
from server.runs import Caller, Run

_MOST_CALLERS = 10_000


@dataclass
class CallerState:
    options: Overrides = field(default_factory=Overrides)
    runs: list[Run] = field(default_factory=list)  # those that its A1111 requests wait for

    def with_overrides(self, overrides: Overrides) -> Overrides:
        given = {name: getattr(overrides, name) for name in Overrides.model_fields}
        return self.options.model_copy(update={k: v for k, v in given.items() if v is not None})


def state_of(request: Request) -> CallerState:
    if not hasattr(request.app.state, "callers"):
        request.app.state.callers = OrderedDict()
    callers: OrderedDict[Caller, CallerState] = request.app.state.callers
    state = callers.setdefault(caller := caller_of(request), CallerState())
    callers.move_to_end(caller)
    if len(callers) > _MOST_CALLERS:
        callers.popitem(last=False)
    return state
