"""A user's function that returns a Gymnasium VectorEnv, for wide.py."""

import gymnasium as gym


def make_envs(num_envs: int, env_id: str) -> gym.vector.VectorEnv:
    """Gymnasium uses the vector entry point of `env_id` if it has one, and otherwise a SyncVectorEnv."""
    return gym.make_vec(env_id, num_envs)
