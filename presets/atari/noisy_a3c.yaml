# The NoisyNet paper's noise: independent, and held for a rollout.
extends: atari/a3c
algo:
  name: noisy_a3c
  noise: independent
  sigma0: 0.017
eval:
  noise: true
