env:
  id: CartPole-v1
algo:
  name: hyper_dqn
  epsilon_with_noise: false
  noise_hold_steps: 100
  index_prior_scale: 1.0
  adam_epsilon: 0.00015
  index_threshold: 0.05
  lr: 0.002
  reward_scale: 0.1
  n_step: 3
  updates_per_step: 0.25
  target_tau: 0.1
train:
  total_steps: 48000
eval:
  every_steps: 4000
  episodes: 20
