# Needs the extra `atari`, and 7 GB for the replay. For another game: env.id=ALE/Breakout-v5
env:
  id: ALE/Pong-v5
algo:
  name: noisy_dueling_dqn
  hidden: [512]
  layer_norm: false
  lr: 0.0002
  final_lr_factor: 0.5
  reward_scale: 1.0
  td_loss: huber
  n_step: 3
  batch_size: 64
  buffer_size: 1000000
  learning_starts: 20000
  updates_per_step: 0.0625
  target_sync_updates: 500
  target_tau: 1.0
  sigma0: 0.5
  noise_hold: step
  noise_hold_steps: null
  noise_floor: 0.0
train:
  total_steps: 10000000
  log_every_steps: 10000
eval:
  every_steps: 250000
  episodes: 10
