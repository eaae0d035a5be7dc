"""A linear layer on a one-hot vector is a lookup of one column of its weights."""

from torch import Tensor, nn
from torch.nn import functional as F

MIN_LOOKUP_SIZE = 128  # below this, a matmul is as fast
_ATTRIBUTE = "_noisyrl_hot_index"


def mark_one_hot(vectors: Tensor, index: Tensor) -> Tensor:
    """Records that `vectors` [..., size] is 1 only at `index` [...]. A graph then drops it if nothing else reads it."""
    if vectors.shape[-1] >= MIN_LOOKUP_SIZE and not vectors.is_inference():
        setattr(vectors, _ATTRIBUTE, (index, vectors._version))
    return vectors


def get_hot_index(x: Tensor) -> Tensor | None:
    """Returns None unless `x` has been marked, and not written since."""
    index, version = getattr(x, _ATTRIBUTE, (None, None))
    return index if index is not None and version == x._version else None


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The result of `F.linear`."""
    if (index := get_hot_index(x)) is None:
        return F.linear(x, weight, bias)
    columns = weight.index_select(1, index.reshape(-1)).T.reshape(*index.shape, weight.shape[0])
    return columns.contiguous() if bias is None else columns.contiguous() + bias


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return apply_linear(input, self.weight, self.bias)
