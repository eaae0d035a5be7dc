"""Runs a recurrent encoder along the sequences of a batch, so that a loss can treat its rows as independent."""

from dataclasses import replace

import torch
from torch import Tensor

from noisyrl.errors import UsageError
from noisyrl.framework.data import BURN_IN, LAST_ROW, OBS, Batch
from noisyrl.framework.networks.recurrent import STATE, RecurrentEncoder


def unroll_batch(encoder: RecurrentEncoder, batch: Batch, length: int) -> Batch:
    """Adds its features to `batch.obs`, and the state before it to `batch.next_obs`. A sequence has `length` steps.

    A rollout [time, env] is cut along time. A replay's rows are [length, sequences], flattened.
    """
    if not {STATE, "ended"} <= batch.extras.keys():
        raise UsageError("algo.recurrent needs sequences with stored states, which this policy or replay omits.")
    shape = batch.reward.shape

    def to_sequences(rows: Tensor) -> Tensor:
        if len(shape) == 1:
            return rows.unflatten(0, (length, -1))
        return rows.unflatten(0, (-1, length)).transpose(0, 1).flatten(1, 2)

    def to_rows(sequences: Tensor) -> Tensor:
        if len(shape) == 1:
            return sequences.flatten(0, 1)
        return sequences.unflatten(1, (-1, shape[1])).transpose(0, 1).flatten(0, 1)

    encoded, stored = encoder.inner(batch.obs), to_sequences(batch.extras[STATE])
    gates, ended = to_sequences(encoder.input_gates(encoded)), to_sequences(batch.extras["ended"])
    states = to_rows(encoder.compute_states(gates, stored, ended, _burn_in(encoder, batch.extras, stored[0])))
    last_states = states[batch.extras[LAST_ROW]] if LAST_ROW in batch.extras else states
    return replace(
        batch,
        obs=batch.obs | {encoder.features_key: encoder.join_features(encoded, states)},
        next_obs=batch.next_obs | {encoder.state_key: last_states},
    )


@torch.no_grad()
def _burn_in(encoder: RecurrentEncoder, extras: dict[str, Tensor], stored_state: Tensor) -> Tensor:
    """Recomputes the first state from earlier steps, since older weights stored it (Kapturowski et al., 2019)."""
    if (stored := extras.get(BURN_IN + STATE)) is None:
        return stored_state
    prefix, ended = BURN_IN + OBS, extras[BURN_IN + "ended"]
    observation = {name.removeprefix(prefix): part for name, part in extras.items() if name.startswith(prefix)}
    states = encoder.compute_states(encoder.input_gates(encoder.inner(observation)), stored, ended, stored[0])
    return torch.where(ended[-1, :, None], stored_state, states[-1])
