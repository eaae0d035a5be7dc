"""Operations on a value for each discrete action [..., actions], whether an action is one index or several.

With several branches, the last axis has each branch's values in turn, and an action is [..., branches]. An action's
Q-value is the mean of its branches' values (Seyde et al., 2023), so the best action takes the best value of each.
"""

import itertools

import torch
from torch import Tensor

from noisyrl.envs.composite_actions import ActionCodec, CompositeActions


def at_action(per_action: Tensor, action: Tensor) -> Tensor:
    """[..., actions] and [...] to [...]. `action` may lack leading axes."""
    return per_action.gather(-1, action.expand(per_action.shape[:-1]).unsqueeze(-1)).squeeze(-1)


class Branches:
    """For an action that is one index. A method whose name starts with `sum` adds up the results of all branches."""

    def argmax(self, values: Tensor) -> Tensor:
        return values.argmax(-1)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def sum_selected(self, values: Tensor, action: Tensor) -> Tensor:
        return at_action(values, action)

    def sum_maxima(self, values: Tensor) -> Tensor:
        return values.amax(-1)

    def sum_logsumexp(self, values: Tensor) -> Tensor:
        return values.logsumexp(-1)

    def divide_by_count(self, total: Tensor) -> Tensor:
        return total

    def select_atoms(self, atoms: Tensor, action: Tensor) -> Tensor:
        """[..., actions, atoms] to [..., atoms], after a leading axis of branches if there are several."""
        return atoms.gather(-2, action[..., None, None].expand(*atoms.shape[:-2], 1, atoms.shape[-1])).squeeze(-2)

    def average_branches(self, per_branch: Tensor) -> Tensor:
        """Removes the leading axis that `select_atoms` adds."""
        return per_branch

    def encode_one_hot(self, action: Tensor, size: int) -> Tensor:
        return (action[..., None] == torch.arange(size, device=action.device)).float()

    def fill_empty_masks(self, mask: Tensor) -> Tensor:
        """Allows every value of a branch that has no allowed one."""
        return mask | ~mask.any(-1, keepdim=True)

    def compute_joint_q(self, q: Tensor) -> Tensor:
        """Returns the Q-value of each value of each branch, if the other branches take their best."""
        return q

    def select_q(self, q: Tensor, action: Tensor) -> Tensor:
        return self.divide_by_count(self.sum_selected(q, action))

    def compute_max_q(self, q: Tensor) -> Tensor:
        return self.divide_by_count(self.sum_maxima(q))


class MultipleBranches(Branches):
    """Adjacent branches of one size are processed together, so that a graph has few operators."""

    def __init__(self, counts: tuple[int, ...]) -> None:
        self.counts = counts
        self._offsets = [0, *itertools.accumulate(counts[:-1])]
        self._group_shapes = [(len(list(group)), count) for count, group in itertools.groupby(counts)]

    def argmax(self, values: Tensor) -> Tensor:
        return torch.cat([group.argmax(-1) for group in self._split_groups(values)], -1)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return torch.cat([group.log_softmax(-1).flatten(-2) for group in self._split_groups(logits)], -1)

    def sum_selected(self, values: Tensor, action: Tensor) -> Tensor:
        return values.gather(-1, self._compute_indices(action).expand(*values.shape[:-1], -1)).sum(-1)

    def sum_maxima(self, values: Tensor) -> Tensor:
        return torch.cat([group.amax(-1) for group in self._split_groups(values)], -1).sum(-1)

    def sum_logsumexp(self, values: Tensor) -> Tensor:
        return torch.cat([group.logsumexp(-1) for group in self._split_groups(values)], -1).sum(-1)

    def divide_by_count(self, total: Tensor) -> Tensor:
        return total / len(self.counts)

    def select_atoms(self, atoms: Tensor, action: Tensor) -> Tensor:
        indices = self._compute_indices(action)[..., None].expand(*atoms.shape[:-2], -1, atoms.shape[-1])
        return atoms.gather(-2, indices).movedim(-2, 0)

    def average_branches(self, per_branch: Tensor) -> Tensor:
        return per_branch.mean(0)

    def encode_one_hot(self, action: Tensor, size: int) -> Tensor:
        zeros = torch.zeros(*action.shape[:-1], size, device=action.device)
        return zeros.scatter(-1, self._compute_indices(action), 1.0)

    def fill_empty_masks(self, mask: Tensor) -> Tensor:
        return torch.cat([(part | ~part.any(-1, keepdim=True)).flatten(-2) for part in self._split_groups(mask)], -1)

    def compute_joint_q(self, q: Tensor) -> Tensor:
        gaps = torch.cat([(group - group.amax(-1, keepdim=True)).flatten(-2) for group in self._split_groups(q)], -1)
        return self.compute_max_q(q)[..., None] + self.divide_by_count(gaps)

    def _compute_indices(self, action: Tensor) -> Tensor:
        return action + torch.tensor(self._offsets, device=action.device)

    def _split_groups(self, values: Tensor) -> list[Tensor]:
        """Returns tensors [..., branches, values]."""
        parts = values.split([branch_count * count for branch_count, count in self._group_shapes], -1)
        return [part.unflatten(-1, shape) for part, shape in zip(parts, self._group_shapes, strict=True)]


ONE_BRANCH = Branches()


def make_branches(actions: ActionCodec) -> Branches:
    has_several = isinstance(actions, CompositeActions) and actions.branch_counts
    return MultipleBranches(actions.branch_counts) if has_several else ONE_BRANCH
