"""The base class of dispatch modes that intercept torch operators."""

from torch.utils._python_dispatch import TorchDispatchMode


class OperatorMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Torch's default imports Dynamo, which takes as long as a short run."""
        return False
