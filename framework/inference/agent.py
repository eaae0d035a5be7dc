"""A trained agent, loaded from a run directory."""

import logging
import os
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from noisyrl.envs.batch import Mask
from noisyrl.envs.frames import push_frames
from noisyrl.envs.spaces import Spaces
from noisyrl.errors import UsageError
from noisyrl.framework.blueprint import Blueprint
from noisyrl.framework.components.policy import Policy
from noisyrl.framework.config.layers import Layer, Overrides
from noisyrl.framework.engine.choice import choose_device, use_float32_default
from noisyrl.framework.engine.routine import Engine
from noisyrl.framework.inference.prediction import Predictor, State, write_observation
from noisyrl.framework.networks.encoder import Observation
from noisyrl.framework.networks.network import MASKED_SCORE, Model
from noisyrl.framework.networks.recurrent import STATE
from noisyrl.framework.networks.weights import export_weights, import_weights
from noisyrl.framework.runs.reopen import load_weights, make_stored_layer, resolve_inference_config
from noisyrl.framework.runs.run import Run
from noisyrl.framework.seeding import SeedName
from noisyrl.framework.user_code import plugins

log = logging.getLogger(__name__)


class Agent:
    """Acts as in evaluation: greedily, and with the mean weights unless `eval.noise` is set."""

    def __init__(self, blueprint: Blueprint, network: Model) -> None:
        self.config = blueprint.config
        self._blueprint, self._source_network, self._spaces = blueprint, network, blueprint.spaces
        self.policy: Policy = blueprint.build("policy", network, 1, blueprint.seed(SeedName.AGENT), exploring=False)
        self.network = self.policy.network
        self._observation_buffer = self._spaces.observations.allocate(1)
        self._predictor = Predictor(blueprint, network)
        self.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        """Traced graphs cannot be pickled, so a copy is rebuilt from the weights and starts a new episode."""
        return _rebuild_agent, (self._blueprint, export_weights(self._source_network))

    def reset(self) -> None:
        """Marks the start of an episode. Only needed if the agent is recurrent, stacks frames or samples noise."""
        self._is_first: Mask | None = np.ones(1, bool)

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """Returns an action in the environment's action space, for one raw `observation`.

        An agent that was trained with masks needs `action_mask`: the mask, the step's `info`, or True to allow all.
        """
        write_observation(self._spaces.observations, self._observation_buffer, observation, action_mask)
        actions, _ = self.policy.act(self._observation_buffer, self._is_first)
        self._is_first = None
        return self._spaces.actions.decode(actions[0].tolist())

    @use_float32_default()  # it builds a policy for each new batch size
    def predict(
        self,
        observation: Any,
        state: State = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, State]:
        """As in Stable-Baselines3: the action for one observation, or the actions for a batch, and the next `state`.

        Args:
            state: the previous call's state: each environment's frame stack and recurrent state, if it has any.
            episode_start: a flag for each environment whose episode has just started.
            deterministic: choose as `act` does. Otherwise, explore as at the end of training.
            action_masks: a mask for each observation, the step's `info`, or True to allow every action.
        """
        return self._predictor.predict(observation, state, episode_start, deterministic, action_masks)

    def q_values(self, observation: Any, action_mask: Any = None) -> NDArray[np.float32]:
        """One value per action, in reward units, and -inf for a masked action.

        With several branches it has the values of each in turn, given that the other branches take their best.
        """
        if not self._blueprint.algorithm.is_value_based:
            raise UsageError(f"{self.config.algo.name} is not value-based, so it has no Q-values.")
        write_observation(self._spaces.observations, self._observation_buffer, observation, action_mask)
        device = self._blueprint.device
        tensors = {name: torch.as_tensor(array, device=device) for name, array in self._observation_buffer.items()}
        is_first = torch.tensor([self._is_first is not None], device=device)
        with torch.no_grad():
            for name, stacks in self.policy.frame_stacks.items():
                tensors[name] = push_frames(stacks, tensors[name], is_first, torch)
            if STATE in self.policy.memory and self._is_first is None:
                tensors[STATE] = self.policy.memory[STATE]
            return compute_action_values(self.network, tensors)[0].numpy(force=True)


def compute_action_values(network: Model, observation: Observation) -> torch.Tensor:
    q = network.scores(observation)
    return torch.where(q > MASKED_SCORE, network.action_branches.compute_joint_q(q) / network.reward_scale, -torch.inf)


@use_float32_default()
def load(
    run: str | os.PathLike[str], checkpoint: str | int = "best", *, overrides: Overrides = (), trust: bool = False
) -> Agent:
    """Loads the "best" or "last" weights of a run, or those of a step. Creates no environment, and imports no Ray.

    Args:
        overrides: such as `{"train.device": "cuda"}`. The default device is the CPU.
        trust: import the plugins of another user's run.
    """
    stored_run = Run(run)
    weights = load_weights(stored_run, checkpoint)
    layer = make_stored_layer(stored_run, overrides, trust or "plugins" not in stored_run.stored_config().values)
    config = resolve_inference_config(_drop_missing_plugins(layer), overrides)
    engine, device = Engine("traced", may_fall_back=True), choose_device(config.train.device)
    blueprint = Blueprint.from_config(config, Spaces.from_json(weights["spaces"]), engine, device)
    return _rebuild_agent(blueprint, weights["network"])


def _rebuild_agent(blueprint: Blueprint, weights: dict[str, Any]) -> Agent:
    network = blueprint.build_network()
    import_weights(network, weights)
    return Agent(blueprint, network)


def _drop_missing_plugins(layer: Layer) -> Layer:
    """Most plugins only define an environment, which inference does not need."""
    plugin_names = layer.values.get("plugins", [])
    missing = list(filter(plugins.is_missing_file, plugin_names))
    for plugin in missing:
        log.warning("The plugin file %s does not exist. Loading without it.", plugin)
    return Layer(layer.origin, layer.values | {"plugins": [plugin for plugin in plugin_names if plugin not in missing]})
