# 1,000 episodes, in each of which a random policy reaches the goal with probability 2^-30.
env:
  id: noisyrl/DeepSea-v0
  num_envs: 4
  kwargs:
    size: 30
algo:
  name: hyper_dqn
  epsilon_with_noise: false
  noise_hold_steps: 100
  index_prior_scale: 1.0
  adam_epsilon: 0.00015
  index_threshold: 0.1
  final_lr_factor: 1.0
  reward_scale: 1.0
  rollout_steps: 1
  batch_size: 256
  buffer_size: 400000
  learning_starts: 128
  updates_per_step: 0.5
  target_tau: 0.5
  priority_alpha: 0.8
  priority_beta: 0.0  # the task is deterministic, so sampling by priority adds no bias
  priority_beta_end: 0.0
components:
  replay: prioritised
train:
  total_steps: 30000
eval:
  every_steps: 1800
  episodes: 1
