"""The classic control tasks, in float32, with the spaces, constants and time limits of Gymnasium's versions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.envs.classic_control import AcrobotEnv, CartPoleEnv, MountainCarEnv, PendulumEnv
from numpy.typing import NDArray
from torch import Tensor

from noisyrl.envs.tensor.env import State, TensorEnv


def _make_symmetric_box(*high: float) -> spaces.Box:
    bound = np.array(high, np.float32)
    return spaces.Box(-bound, bound)


def _sample_symmetric(names: tuple[str, ...], env_count: int, bound: float) -> State:
    """Each variable is uniform in [-bound, bound)."""
    return dict(zip(names, torch.rand(len(names), env_count) * (2 * bound) - bound, strict=True))


def _wrap_angle(angle: Tensor) -> Tensor:
    """To [-pi, pi]. Unlike a remainder, it does not round an angle that is already there."""
    return angle.add((angle / math.tau).round(), alpha=-math.tau)


def _add_scaled(values: Sequence[Tensor], rates: Sequence[Tensor], scale: float) -> list[Tensor]:
    return [value.add(rate, alpha=scale) for value, rate in zip(values, rates, strict=True)]


class _ClassicTask(TensorEnv):
    """`VARIABLES` are the keys of the state, in the order of the `state` attribute of `GYMNASIUM_CLASS`."""

    VARIABLES: tuple[str, ...]
    GYMNASIUM_CLASS: type[Any]

    def get_observation(self, state: State) -> Tensor:
        return torch.stack([state[name] for name in self.VARIABLES], 1)

    def render(self, state: State) -> NDArray[Any]:
        renderer = self.GYMNASIUM_CLASS(render_mode="rgb_array")
        renderer.reset(seed=0)
        renderer.state = np.array([state[name].item() for name in self.VARIABLES])
        return renderer.render()


class CartPole(_ClassicTask):
    """Barto, Sutton and Anderson (1983), without friction, integrated by Euler's method."""

    VARIABLES = ("position", "velocity", "angle", "angular_velocity")
    GYMNASIUM_CLASS = CartPoleEnv
    GRAVITY, FORCE, TIME_STEP = 9.8, 10.0, 0.02
    POLE_MASS, TOTAL_MASS, HALF_LENGTH = 0.1, 1.1, 0.5
    MAX_POSITION, MAX_ANGLE = 2.4, math.radians(12)
    max_episode_steps, render_fps = 500, 50

    def __init__(self, sutton_barto_reward: bool = False) -> None:
        self.sutton_barto_reward = sutton_barto_reward
        self.observation_space = _make_symmetric_box(2 * self.MAX_POSITION, math.inf, 2 * self.MAX_ANGLE, math.inf)
        self.action_space = spaces.Discrete(2)

    def reset(self, env_count: int) -> State:
        return _sample_symmetric(self.VARIABLES, env_count, 0.05)

    def step(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        position, velocity, angle, angular_velocity = values = [state[name] for name in self.VARIABLES]
        sin, cos = angle.sin(), angle.cos()
        coupling, push = self.POLE_MASS * self.HALF_LENGTH / self.TOTAL_MASS, self.FORCE / self.TOTAL_MASS
        drive = (action * (2 * push) - push).addcmul(angular_velocity * angular_velocity, sin, value=coupling)
        inertia = (cos * cos) * (-coupling) + 4 / 3 * self.HALF_LENGTH
        angular_acceleration = (sin * self.GRAVITY).addcmul(cos, drive, value=-1) / inertia
        acceleration = drive.addcmul(angular_acceleration, cos, value=-coupling)
        rates = velocity, acceleration, angular_velocity, angular_acceleration
        state = dict(zip(self.VARIABLES, _add_scaled(values, rates, self.TIME_STEP), strict=True))
        terminated = (state["position"].abs() > self.MAX_POSITION) | (state["angle"].abs() > self.MAX_ANGLE)
        return state, 0 - terminated.float() if self.sutton_barto_reward else torch.ones_like(position), terminated


class Acrobot(_ClassicTask):
    """Sutton (1996), integrated by the fourth-order Runge-Kutta method. Both angles are 0 when it hangs at rest.

    Each link has a length, mass and moment of inertia of 1, with its centre of mass at its midpoint.
    """

    VARIABLES = ("angle1", "angle2", "velocity1", "velocity2")
    GYMNASIUM_CLASS = AcrobotEnv
    GRAVITY, TIME_STEP = 9.8, 0.2
    MAX_VELOCITY1, MAX_VELOCITY2 = 4 * math.pi, 9 * math.pi
    max_episode_steps, render_fps = 500, 15

    def __init__(self) -> None:
        self.observation_space = _make_symmetric_box(1, 1, 1, 1, self.MAX_VELOCITY1, self.MAX_VELOCITY2)
        self.action_space = spaces.Discrete(3)

    def reset(self, env_count: int) -> State:
        return _sample_symmetric(self.VARIABLES, env_count, 0.1)

    def step(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        torque, start = action - 1.0, [state[name] for name in self.VARIABLES]
        rates = self._compute_rates(start, torque)
        end = _add_scaled(start, rates, self.TIME_STEP / 6)
        for fraction, weight in (1 / 2, 1 / 3), (1 / 2, 1 / 3), (1, 1 / 6):
            rates = self._compute_rates(_add_scaled(start, rates, fraction * self.TIME_STEP), torque)
            end = _add_scaled(end, rates, weight * self.TIME_STEP)
        angle1, angle2 = _wrap_angle(end[0]), _wrap_angle(end[1])
        velocity1 = end[2].clamp(-self.MAX_VELOCITY1, self.MAX_VELOCITY1)
        velocity2 = end[3].clamp(-self.MAX_VELOCITY2, self.MAX_VELOCITY2)
        terminated = angle1.cos() + (angle1 + angle2).cos() < -1  # the tip is over one link's length above the pivot
        state = dict(zip(self.VARIABLES, (angle1, angle2, velocity1, velocity2), strict=True))
        return state, terminated.float() - 1, terminated

    def get_observation(self, state: State) -> Tensor:
        angle1, angle2, velocity1, velocity2 = (state[name] for name in self.VARIABLES)
        return torch.stack([angle1.cos(), angle1.sin(), angle2.cos(), angle2.sin(), velocity1, velocity2], 1)

    def _compute_rates(self, values: Sequence[Tensor], torque: Tensor) -> list[Tensor]:
        """Solves `mass @ acceleration = force`, in which the 2 x 2 mass matrix is symmetric."""
        angle1, angle2, velocity1, velocity2 = values
        cos2, sin2 = angle2.cos(), angle2.sin()
        mass11, mass12, mass22 = cos2 + 3.5, cos2 * 0.5 + 1.25, 1.25
        gravity2 = (angle1 + angle2).sin() * (-0.5 * self.GRAVITY)
        gravity1 = gravity2.add(angle1.sin(), alpha=-1.5 * self.GRAVITY)
        force1 = gravity1.addcmul(sin2 * velocity2, velocity1.add(velocity2, alpha=0.5))
        force2 = (gravity2 + torque).addcmul(sin2 * velocity1, velocity1, value=-0.5)
        determinant = (mass11 * mass22).addcmul(mass12, mass12, value=-1)
        acceleration1 = (force1 * mass22).addcmul(mass12, force2, value=-1) / determinant
        acceleration2 = (force2 * mass11).addcmul(mass12, force1, value=-1) / determinant
        return [velocity1, velocity2, acceleration1, acceleration2]


class MountainCar(_ClassicTask):
    """Moore (1990). The left boundary stops the car."""

    VARIABLES = ("position", "velocity")
    GYMNASIUM_CLASS = MountainCarEnv
    GRAVITY, FORCE = 0.0025, 0.001
    MIN_POSITION, MAX_POSITION, GOAL_POSITION, MAX_VELOCITY = -1.2, 0.6, 0.5, 0.07
    max_episode_steps = 200

    def __init__(self, goal_velocity: float = 0) -> None:
        self.goal_velocity = goal_velocity
        bounds = [[self.MIN_POSITION, -self.MAX_VELOCITY], [self.MAX_POSITION, self.MAX_VELOCITY]]
        self.observation_space = spaces.Box(*np.array(bounds, np.float32))
        self.action_space = spaces.Discrete(3)

    def reset(self, env_count: int) -> State:
        return {"position": torch.rand(env_count) * 0.2 - 0.6, "velocity": torch.zeros(env_count)}

    def step(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        acceleration = ((action - 1) * self.FORCE).add((state["position"] * 3).cos(), alpha=-self.GRAVITY)
        velocity = (state["velocity"] + acceleration).clamp(-self.MAX_VELOCITY, self.MAX_VELOCITY)
        position = (state["position"] + velocity).clamp(self.MIN_POSITION, self.MAX_POSITION)
        velocity = velocity.masked_fill((position <= self.MIN_POSITION) & (velocity < 0), 0)
        terminated = (position >= self.GOAL_POSITION) & (velocity >= self.goal_velocity)
        return {"position": position, "velocity": velocity}, torch.full_like(position, -1), terminated


class Pendulum(_ClassicTask):
    """A uniform rod of length and mass 1 under gravity `g`. Its angle is 0 when it is upright."""

    VARIABLES = ("angle", "velocity")
    GYMNASIUM_CLASS = PendulumEnv
    TIME_STEP, MAX_VELOCITY, MAX_TORQUE = 0.05, 8.0, 2.0
    max_episode_steps = 200

    def __init__(self, g: float = 10.0) -> None:
        self.gravity = g
        self.observation_space = _make_symmetric_box(1, 1, self.MAX_VELOCITY)
        self.action_space = _make_symmetric_box(self.MAX_TORQUE)

    def reset(self, env_count: int) -> State:
        angle, velocity = torch.rand(2, env_count) * 2 - 1
        return {"angle": angle * math.pi, "velocity": velocity}

    def step(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        angle, velocity = state["angle"], state["velocity"]
        torque = action[:, 0].clamp(-self.MAX_TORQUE, self.MAX_TORQUE)
        reward = (torque * torque * -0.001).addcmul(angle, angle, value=-1).addcmul(velocity, velocity, value=-0.1)
        acceleration = (torque * 3).add(angle.sin(), alpha=1.5 * self.gravity)
        velocity = velocity.add(acceleration, alpha=self.TIME_STEP).clamp(-self.MAX_VELOCITY, self.MAX_VELOCITY)
        angle = _wrap_angle(angle.add(velocity, alpha=self.TIME_STEP))
        return {"angle": angle, "velocity": velocity}, reward, torch.zeros_like(angle, dtype=torch.bool)

    def get_observation(self, state: State) -> Tensor:
        return torch.stack([state["angle"].cos(), state["angle"].sin(), state["velocity"]], 1)


class CartPoleNoVelocity(CartPole):
    """An agent needs memory to infer the velocities."""

    def __init__(self) -> None:
        super().__init__()
        self.observation_space = _make_symmetric_box(2 * self.MAX_POSITION, 2 * self.MAX_ANGLE)

    def get_observation(self, state: State) -> Tensor:
        return torch.stack([state["position"], state["angle"]], 1)


class PendulumNoVelocity(Pendulum):
    def __init__(self, g: float = 10.0) -> None:
        super().__init__(g)
        self.observation_space = _make_symmetric_box(1, 1)

    def get_observation(self, state: State) -> Tensor:
        return torch.stack([state["angle"].cos(), state["angle"].sin()], 1)
