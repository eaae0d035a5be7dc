# The settings of Clark et al. (2025), for 200M frames with sticky actions. Requires the extra `atari`, and 7 GB for the
# replay. For another game: env.id=ALE/Breakout-v5
env:
  id: ALE/Pong-v5
  num_envs: 64
algo:
  name: btr
  encoder: impala
  hidden: [512]
  shared_body: false
  layer_norm: false
  reward_scale: 1.0
  gamma: 0.997
  lr: 0.0001
  final_lr_factor: 1.0
  adam_epsilon: 1.953125e-5  # 0.005 / 256
  rollout_steps: 1
  batch_size: 256
  buffer_size: 1048576
  learning_starts: 200000
  updates_per_step: 0.015625  # one for each step of all environments
  target_sync_updates: 500
  target_tau: 1.0
  sigma0: 0.5
  noise_hold: step
  noise_hold_steps: null
  noise_floor: 0.0
  epsilon_end: 0.0
  epsilon_fraction: 0.08  # linear over 4M steps, which has the area of the paper's exponential decay
train:
  total_steps: 50000000
  log_every_steps: 16000
eval:
  every_steps: 250000
  episodes: 100
