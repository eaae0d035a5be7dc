# The network and noise of the JoyRL book's Noisy DQN chapter: a plain layer, then two noisy ones, with separate
# bias noise, resampled after each update. The rates and the 16 environments are not from the book.
env:
  id: CartPole-v1
algo:
  name: noisy_dqn
  hidden: [128, 128]
  plain_layers: 1
  sigma0: 0.4
  separate_bias: true
  noise_hold: update
  noise_hold_steps: null
  noise_floor: 0.0
  layer_norm: false
  normalise_observations: false
  lr: 0.004
  reward_scale: 1.0
  td_loss: squared
  n_step: 1
  batch_size: 64
  buffer_size: 10000
  rollout_steps: 1
  updates_per_step: 0.25
  target_tau: 0.1
train:
  total_steps: 48000
eval:
  every_steps: 4000
  episodes: 20
