"""What the records of a `c10d::*` operator say, by whichever way it was called."""

from typing import Any

import torch

from stallwatch.ring import Lane

from .groups import Channel
from .recorder import Recorder

_NAMES = {
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce_coalesced",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather_into_tensor",
    "allgather_coalesced_": "all_gather_coalesced",
    "allgather_into_tensor_coalesced_": "all_gather_into_tensor_coalesced",
    "_reduce_scatter_base_": "reduce_scatter_tensor",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all_single",
    "recv_any_source_": "recv",
}
_LANES = {"send": Lane.SEND, "recv_": Lane.RECEIVE, "recv_any_source_": Lane.ANY_SOURCE}
_SET_UP_OPERATIONS = ("broadcast", "scatter")  # these repeat while a model is loaded, so they mark no steps


class Operator:
    def __init__(self, torch_name: str) -> None:
        self.torch_name = torch_name
        self.name = _NAMES.get(torch_name, torch_name.strip("_"))
        self.lane = _LANES.get(torch_name, Lane.COLLECTIVES)
        # The tensors whose size all members share: the input of a gather, otherwise the first argument.
        self.tensors_at = 1 if "gather" in torch_name else 0
        self.has_payload = "barrier" not in torch_name
        self.in_loop = self.name not in _SET_UP_OPERATIONS
        self._recorder: Recorder | None = None
        self._op_id = 0
        self._dtype_ids: dict[torch.dtype, int] = {}

    def ids(
        self, recorder: Recorder, process_group: Any, tensor: Any, peer: int | None
    ) -> tuple[Channel, int, int] | None:
        """The channel, op and dtype of a call's records. None for a call that does not count."""
        if recorder is not self._recorder:
            self._meet(recorder)
        group = recorder.groups.of(process_group)
        if group is None:
            return None
        if peer is None:
            channel = group.channels.get(self.lane) or group.channel(self.lane)
        elif to_peer := group.peer_channel(self.lane, peer):
            channel = to_peer
        else:
            return None
        if not self.has_payload:
            return channel, self._op_id, 0
        return channel, self._op_id, self._dtype_ids.get(tensor.dtype) or self._name_dtype(recorder, tensor.dtype)

    def _meet(self, recorder: Recorder) -> None:
        self._op_id, self._dtype_ids, self._recorder = recorder.ring.text(self.name), {}, recorder
        first, recorder.before_first_operation = recorder.before_first_operation, None
        if first:
            first()

    def _name_dtype(self, recorder: Recorder, dtype: torch.dtype) -> int:
        self._dtype_ids[dtype] = recorder.ring.text(str(dtype).removeprefix("torch."))
        return self._dtype_ids[dtype]
