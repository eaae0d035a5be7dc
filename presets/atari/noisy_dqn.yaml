# The NoisyNet paper's noise: resampled at each step, with no floor on sigma.
extends: atari/dqn
algo:
  name: noisy_dqn
  sigma0: 0.5
  noise_hold: step
  noise_hold_steps: null
  noise_floor: 0.0
eval:
  noise: true
