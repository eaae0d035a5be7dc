env:
  id: CartPole-v1
algo:
  name: rainbow
  lr: 0.002
  reward_scale: 0.1
  n_step: 3
  updates_per_step: 0.25
  target_tau: 0.1
  sigma0: 0.5
  noise_hold: episode
  noise_hold_steps: null
  noise_floor: 0.0
train:
  total_steps: 48000
eval:
  every_steps: 4000
  episodes: 20
