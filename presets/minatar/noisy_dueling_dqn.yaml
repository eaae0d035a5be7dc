# Requires the extra `minatar`. For another game: env.id=MinAtar/Freeway-v1
env:
  id: MinAtar/Breakout-v1
algo:
  name: noisy_dueling_dqn
  hidden: [128]
  lr: 0.0005
  reward_scale: 1.0
  td_loss: huber
  n_step: 3
  batch_size: 64
  learning_starts: 5000
  updates_per_step: 0.125
  target_tau: 0.02
  sigma0: 0.3
  noise_hold: step
  noise_hold_steps: null
  noise_floor: 0.0
train:
  total_steps: 1000000
eval:
  every_steps: 50000
  episodes: 32
