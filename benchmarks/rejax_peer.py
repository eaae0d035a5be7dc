"""Runs a job with Rejax, on gymnax's version of the environment. Many rounds run in one compiled call."""

import math
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import gymnax
import jax
import rejax
from flax import linen as nn
from jax_common import GridQNetwork, count_parameters, record_compile_times
from jobs import JitClock, Job, LapTimer, SolveTimer, receive_job
from rejax.evaluate import evaluate
from rejax.networks import EpsilonGreedyPolicy
from workloads import EVAL_EPISODES, EVAL_EVERY_STEPS, MINATAR, Workload

_MIN_SECONDS_PER_CALL = 0.05  # makes the call overhead negligible


def build_algorithm(work: Workload) -> Any:
    """Rejax has no A2C. Its PPO with one epoch over one batch is A2C with standardised advantages."""
    env, env_params = gymnax.make("Breakout-MinAtar" if work.env == MINATAR else work.env)
    kwargs = {"env": env, "env_params": env_params, "num_envs": work.envs, "total_timesteps": work.total_steps}
    kwargs |= {"learning_rate": work.lr, "gamma": work.gamma}
    if work.is_on_policy:
        kwargs |= {"num_steps": work.rollout, "num_epochs": work.epochs, "num_minibatches": work.minibatches}
        kwargs |= {"gae_lambda": work.gae_lambda, "ent_coef": work.entropy, "max_grad_norm": 0.5}
        agent_kwargs = {"activation": work.activation, "hidden_layer_sizes": work.hidden}
        return rejax.PPO.create(**kwargs, agent_kwargs=agent_kwargs)
    kwargs |= {"buffer_size": work.buffer, "fill_buffer": work.starts, "batch_size": work.batch}
    kwargs |= {"num_epochs": work.updates}
    # `create` fixes the widths of DQN and TD3, so their networks are replaced afterwards.
    layers = {"hidden_layer_sizes": tuple(work.hidden), "activation": nn.relu}
    if work.algorithm == "sac":
        return rejax.SAC.create(**kwargs, polyak=1 - work.tau, hidden_layer_sizes=work.hidden)
    if work.algorithm == "td3":
        td3 = rejax.TD3.create(**kwargs, polyak=1 - work.tau, exploration_noise=0.2)
        return td3.replace(actor=td3.actor.clone(**layers), critic=td3.critic.clone(**layers))
    kwargs |= dict(zip(("eps_start", "eps_end", "exploration_fraction"), work.epsilon, strict=True))
    dqn = rejax.DQN.create(**kwargs, ddqn=False, polyak=0.0, target_update_freq=work.target_steps, max_grad_norm=10)
    if work.env == MINATAR:
        return dqn.replace(agent=EpsilonGreedyPolicy(GridQNetwork)(dqn.action_dim, *work.hidden))
    return dqn.replace(agent=dqn.agent.clone(**layers))


def compile_rounds(algorithm: Any, work: Workload) -> Callable[[Any, int], Any]:
    def run_round(_: int, state: Any) -> Any:
        if not work.is_on_policy and work.rollout > 1:  # Rejax has no option to learn less often than it steps
            collect = algorithm.replace(num_epochs=0).train_iteration
            state = jax.lax.fori_loop(1, work.rollout, lambda _, state: collect(state), state)
        return algorithm.train_iteration(state)

    return jax.jit(lambda state, round_count: jax.lax.fori_loop(0, round_count, run_round, state), donate_argnums=0)


def evaluate_greedy(algorithm: Any, state: Any) -> jax.Array:
    """Return the mean return of a batch of greedy episodes."""

    def act(observation: jax.Array, key: jax.Array) -> jax.Array:
        return algorithm.agent.apply(state.q_ts.params, observation[None])[0].argmax()

    return evaluate(act, state.rng, algorithm.env, algorithm.env_params, EVAL_EPISODES)[1].mean()


def main(job: Job) -> None:
    algorithm = build_algorithm(job.work)
    run = compile_rounds(algorithm, job.work)
    # Copies without weak types: no buffer is donated twice, and `run` compiles once, here.
    state = algorithm.init_state(jax.random.PRNGKey(job.seed))
    state = run(jax.tree.map(lambda leaf: jax.numpy.array(leaf, jax.numpy.result_type(leaf)), state), 0)
    if job.kind == "solve":
        score = jax.jit(partial(evaluate_greedy, algorithm))
        record_compile_times(jit := JitClock())
        solve_timer, steps = SolveTimer(job, lambda: float(score(state)), jit), 0
        while True:
            state = run(state, math.ceil((EVAL_EVERY_STEPS - steps % EVAL_EVERY_STEPS) / job.work.round_steps))
            solve_timer.on_round_end(steps := int(state.global_step))
    parameter_count = count_parameters([value for name, value in vars(state).items() if name.endswith("_ts")])
    critic = "q_ts" if job.work.algorithm == "dqn" else "critic_ts"
    lap_timer, round_count = (
        LapTimer(lambda: int(getattr(state, critic).step), lambda: {"parameters": parameter_count}),
        1,
    )
    while True:
        start_time = perf_counter()
        state = jax.block_until_ready(run(state, round_count))
        round_count = math.ceil(
            min(2 * round_count, round_count * _MIN_SECONDS_PER_CALL / (perf_counter() - start_time))
        )
        lap_timer.on_round_end(int(state.global_step))


if __name__ == "__main__":
    main(receive_job())
