"""Environment creation and space codecs. Importing this registers the `noisyrl/` ids with Gymnasium."""

from typing import Any

import gymnasium

# Entry points are strings, so that only making one of these environments imports torch.
TENSOR_ENTRY_POINT = "noisyrl.envs.tensor.adapter:make_registered_env"


def _register_tensor_env(name: str, module: str, **options: Any) -> None:
    kwargs = {"tensor_entry_point": f"noisyrl.envs.tensor.{module}:{name.partition('-')[0]}"}
    gymnasium.register(f"noisyrl/{name}", TENSOR_ENTRY_POINT, kwargs=kwargs, **options)


_register_tensor_env("DeepSea-v0", "exploration")
_register_tensor_env("Chain-v0", "exploration")
_register_tensor_env("CartPole-v1", "classic_control", max_episode_steps=500, reward_threshold=475.0)
_register_tensor_env("CartPoleNoVelocity-v1", "classic_control", max_episode_steps=500, reward_threshold=475.0)
_register_tensor_env("PendulumNoVelocity-v1", "classic_control", max_episode_steps=200)
_register_tensor_env("Acrobot-v1", "classic_control", max_episode_steps=500, reward_threshold=-100.0)
_register_tensor_env("MountainCar-v0", "classic_control", max_episode_steps=200, reward_threshold=-110.0)
_register_tensor_env("Pendulum-v1", "classic_control", max_episode_steps=200)
