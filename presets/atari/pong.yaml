# Tuned for wall-clock time to win Pong on one core, with sticky actions off. Requires the extra `atari`.
env:
  id: ALE/Pong-v5
  kwargs:
    repeat_action_probability: 0.0
    img_height: 42
    img_width: 42
algo:
  name: dueling_dqn
  convolutions: [[16, 4, 2], [32, 4, 2], [32, 3, 2]]
  hidden: [256]
  normalise_pixels: true
  lr: 0.0005
  final_lr_factor: 0.2
  reward_scale: 1.0
  n_step: 6
  batch_size: 32
  learning_starts: 10000
  updates_per_step: 0.125
  target_tau: 0.01
  epsilon_end: 0.01
  epsilon_fraction: 0.15
train:
  total_steps: 800000
  log_every_steps: 10000
eval:
  every_steps: 100000
  episodes: 10
