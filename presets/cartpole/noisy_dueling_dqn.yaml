# Terminations are rare once the pole balances, and the Huber loss would underweight their large TD errors.
env:
  id: CartPole-v1
algo:
  name: noisy_dueling_dqn
  lr: 0.002
  reward_scale: 0.1
  td_loss: squared
  n_step: 6
  updates_per_step: 0.25
  target_tau: 0.1
  sigma0: 1.0
  noise_hold: episode
  noise_hold_steps: null
  noise_floor: 0.0
train:
  total_steps: 48000
eval:
  every_steps: 4000
  episodes: 20
