"""The logical shape of a stored weight, for readers that have no model to take it from."""

import torch

from quantgemm._formats import get_layout
from quantgemm._native import Error
from quantgemm.checkpoints.formats.storage import Storage
from quantgemm.checkpoints.tensors import StoredWeight

_SHAPE_DTYPES = (torch.int64, torch.int32)


def infer_shape(stored: StoredWeight, storage: Storage) -> torch.Size:
    """[N,K], or [E,N,K] if `storage.stacks_experts`. `storage.decode` validates the tensors."""

    def find_tensor(dimension_count: int, *names: str) -> torch.Tensor:
        key = f"{stored.module}.{next(filter(stored.has_tensor, names), names[0])}"
        if key not in stored.tensors:
            raise Error(f"{key} is not in the checkpoint, although {stored.marker_key} is")
        tensor = stored.tensors[key]
        if tensor.dim() != dimension_count or not tensor.numel():
            raise Error(
                f"{key} has shape {list(tensor.shape)}; "
                f"it must have {dimension_count} dimensions, none of size 0"
            )
        return tensor

    if storage.stacks_experts:
        codes = find_tensor(4, f"{stored.parameter}_blocks")
        rows = codes.shape[:2]
    elif stored.has_tensor("qweight") or stored.has_tensor("qzeros"):
        # GPTQ packs the codes along K and AWQ along N, but both have a scale per output.
        codes, rows = find_tensor(2, "qweight"), find_tensor(2, "scales").shape[1:]
    else:
        codes = find_tensor(2, *storage.values, "weight_packed")
        rows = codes.shape[:1]
        if codes.dtype == torch.int8:  # One code per byte, whatever its width.
            return codes.shape
        if stored.has_tensor("weight_shape"):  # The last word of a row may be partial.
            return torch.Size(stored.read_tensor(["weight_shape"], _SHAPE_DTYPES, (2,)).tolist())
    return torch.Size((*rows, codes.nbytes * 8 // get_layout(storage.format).bits // rows.numel()))
