"""Compares `HostStorage` with a list-based reference implementation."""

import copy
from collections import namedtuple

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from noisyrl.envs.actions import DiscreteActions
from noisyrl.envs.observations import Leaf, ObservationCodec
from noisyrl.framework.components.storage import HostStorage
from noisyrl.framework.data import Fragment

GAMMA = 0.5

# Observations are unique numbers. `history` holds the indices of the episode's earlier steps.
Step = namedtuple("Step", "obs action reward next_obs terminated history")


def create_codec(frame_stack):
    return ObservationCodec([Leaf((), "vector", (), "float32")], DiscreteActions((0,), (2,), (), "int64"), frame_stack)


def encode_observations(values):
    values = np.array(values, np.float32)
    return {"part0": values, "action_mask": np.stack([values % 2 == 0, values % 3 == 0], -1)}


class ReferenceReplay:
    """Generates random transitions, and never evicts any."""

    def __init__(self, seed, done_probability):
        self.rng, self.done_probability = np.random.default_rng(seed), done_probability
        self.steps, self.successors, self.streams, self.observation_count = [], {}, {}, 0

    def create_observation(self):
        self.observation_count += 1
        return self.observation_count

    def generate_fragment(self, length, streams):
        for stream in streams:
            self.streams.setdefault(stream, (self.create_observation(), ()))
        shape = (length, len(streams))
        actions, rewards = self.rng.integers(9, size=shape), self.rng.integers(-4, 5, shape).astype(np.float32)
        terminated, truncated = self.rng.random((2, *shape)) < self.done_probability
        observations, finals = [[self.streams[stream][0] for stream in streams]], []
        for time in range(length):
            for env_index, stream in enumerate(streams):
                (obs, history), next_obs, position = self.streams[stream], self.create_observation(), (time, env_index)
                if history:
                    self.successors[history[-1]] = len(self.steps)
                self.streams[stream] = next_obs, (*history, len(self.steps))
                self.steps.append(
                    Step(obs, actions[position], rewards[position], next_obs, terminated[position], history)
                )
                if terminated[position] or truncated[position]:
                    finals.append(next_obs)
                    self.streams[stream] = self.create_observation(), ()
            observations.append([self.streams[stream][0] for stream in streams])
        extras = {"extra": np.stack([actions, -actions], -1)}
        finals = encode_observations(finals) if finals else {}
        return Fragment(
            encode_observations(observations), actions, rewards, terminated, truncated, finals, streams, extras=extras
        )

    def get_frame_stack(self, history, newest, frame_stack):
        values = [self.steps[index].obs for index in history] + [newest]
        return ([values[0]] * frame_stack + values)[-frame_stack:] if frame_stack > 1 else newest

    def get_transition(self, index, n_step, frame_stack):
        indices = [index]
        while len(indices) < n_step and indices[-1] in self.successors:
            indices.append(self.successors[indices[-1]])
        first, last = self.steps[index], self.steps[indices[-1]]
        return {
            "action": first.action,
            "extra": [first.action, -first.action],
            "reward": sum(GAMMA**age * self.steps[step_index].reward for age, step_index in enumerate(indices)),
            "discount": 0 if last.terminated else GAMMA ** len(indices),
            "obs/part0": self.get_frame_stack(first.history, first.obs, frame_stack),
            "next_obs/part0": self.get_frame_stack((*last.history, indices[-1]), last.next_obs, frame_stack),
            "obs/action_mask": encode_observations(first.obs)["action_mask"].tolist(),
            "next_obs/action_mask": encode_observations(last.next_obs)["action_mask"].tolist(),
        }


def assert_ring_matches(ring, reference, oldest, n_step, frame_stack):
    """Asserts that `ring` yields exactly the steps from index `oldest` onwards whose frame stacks are complete."""
    assert len(ring) == len(reference.steps) - oldest
    expected = [
        reference.get_transition(index, n_step, frame_stack)
        for index in range(oldest, len(reference.steps))
        if all(frame_index >= oldest for frame_index in reference.steps[index].history[::-1][: frame_stack - 1])
    ]
    indices = np.arange(len(ring))
    indices = indices[~ring.find_incomplete_stacks(indices)]
    batch = ring.gather(indices, n_step)
    actual = [{name: array[row].tolist() for name, array in batch.items()} for row in range(len(indices))]
    assert sorted(actual, key=lambda get_transition: np.max(get_transition["obs/part0"])) == sorted(
        expected, key=lambda get_transition: np.max(get_transition["obs/part0"])
    )


ADD = st.tuples(st.just("add"), st.integers(1, 4), st.integers(0, 2))
RELOAD = st.tuples(st.just("reload"), st.none() | st.integers(12, 40), st.booleans())


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    capacity=st.integers(12, 30),
    env_count=st.integers(1, 3),
    n_step=st.integers(1, 5),
    frame_stack=st.integers(1, 4),
    done_probability=st.sampled_from([0.0, 0.1, 0.4, 1.0]),
    seed=st.integers(0, 100),
    operations=st.lists(st.one_of(ADD, ADD.map(tuple), ADD.map(list), RELOAD), min_size=12, max_size=30),
)
def test_every_transition_matches_the_reference_replay(
    capacity, env_count, n_step, frame_stack, done_probability, seed, operations
):
    codec, reference, oldest = create_codec(frame_stack), ReferenceReplay(seed, done_probability), 0
    ring = HostStorage(codec, capacity, GAMMA)
    for operation, first, second in operations:
        if operation == "add":
            ring.add(reference.generate_fragment(first, tuple(range(second * env_count, (second + 1) * env_count))))
        else:
            state, ring = copy.deepcopy(ring.state_dict()), HostStorage(codec, first or ring.capacity, GAMMA)
            ring.load_state_dict(state, continues=second)
            if not second:
                reference.streams.clear()
        oldest = max(oldest, len(reference.steps) - ring.capacity)
        assert_ring_matches(ring, reference, oldest, n_step, frame_stack)


def test_final_observation_buffer_grows_and_then_reuses_its_slots():
    reference, ring, allocated_counts = (
        ReferenceReplay(0, done_probability=1.0),
        HostStorage(create_codec(2), 300, GAMMA),
        [],
    )
    for _ in range(2):
        for _ in range(50):
            ring.add(reference.generate_fragment(4, (0, 1, 2)))
        assert_ring_matches(ring, reference, len(reference.steps) - 300, 3, 2)
        allocated_counts.append(len(ring.state_dict()["observations"]["part0"][1]))
    assert allocated_counts == [303, 303]
