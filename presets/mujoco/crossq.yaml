# Bhatt et al. (2024), with narrower critics. Requires the extra `mujoco`. For another task: env.id=Walker2d-v5
env:
  id: Hopper-v5
  num_envs: 1
algo:
  name: crossq
  hidden: [256, 256]
  normalise_observations: false
  reward_scale: 1.0
  lr: 0.001
  final_lr_factor: 1.0
  max_grad_norm: null
  batch_size: 256
  buffer_size: 1000000
  learning_starts: 5000
  updates_per_step: 1.0
  temperature: 1.0
train:
  total_steps: 100000
eval:
  every_steps: 10000
  episodes: 10
