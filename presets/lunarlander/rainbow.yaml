# Requires the extra `box2d`.
env:
  id: LunarLander-v3
algo:
  name: rainbow
  hidden: [128, 128]
  lr: 0.001
  gamma: 0.995
  reward_scale: 0.05
  n_step: 5
  updates_per_step: 0.125
  target_tau: 0.03
  sigma0: 0.5
  noise_hold_steps: null
  noise_floor: 0.0
train:
  total_steps: 300000
eval:
  every_steps: 20000
  episodes: 20
