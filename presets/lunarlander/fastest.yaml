# Tuned for wall-clock time to the reward threshold. Requires the extra `box2d`.
env:
  id: LunarLander-v3
algo:
  name: dueling_dqn
  lr: 0.003
  final_lr_factor: 0.3
  gamma: 0.995
  reward_scale: 0.1
  n_step: 5
  batch_size: 256
  buffer_size: 30000
  updates_per_step: 0.0625
  target_tau: 0.2
  epsilon_fraction: 0.05
train:
  total_steps: 120000
eval:
  every_steps: 10000
  episodes: 20
