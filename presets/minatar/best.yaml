# One set of settings for all five games. Requires the extra `minatar`. For another game: env.id=MinAtar/Freeway-v1
env:
  id: MinAtar/Breakout-v1
  num_envs: 128
algo:
  name: pqn
  hidden: [128]
  lr: 0.001
  final_lr_factor: 0.05
  reward_scale: 1.0
  rollout_steps: 32
  epochs: 2
  minibatches: 32
  epsilon_end: 0.02
  epsilon_fraction: 0.1
components:
  network: q  # tuned and measured without LayerNorm after the convolution
train:
  total_steps: 3000000
  log_every_steps: 50000
eval:
  every_steps: 250000
  episodes: 32
