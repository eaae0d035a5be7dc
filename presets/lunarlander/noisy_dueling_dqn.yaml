# Requires the extra `box2d`.
env:
  id: LunarLander-v3
algo:
  name: noisy_dueling_dqn
  hidden: [128, 128]
  lr: 0.001
  gamma: 0.995
  reward_scale: 0.1
  td_loss: squared
  n_step: 5
  updates_per_step: 0.25
  target_tau: 0.02
  sigma0: 0.5
  noise_hold: episode
  noise_hold_steps: null
  noise_floor: 0.0
train:
  total_steps: 300000
eval:
  every_steps: 20000
  episodes: 20
