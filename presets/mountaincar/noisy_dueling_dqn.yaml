# Per-episode noise explores far enough to reach the goal, and long n-step returns propagate its value.
env:
  id: MountainCar-v0
algo:
  name: noisy_dueling_dqn
  lr: 0.002
  gamma: 0.98
  reward_scale: 0.1
  td_loss: huber
  n_step: 8
  buffer_size: 120000
  updates_per_step: 0.125
  target_tau: 0.05
  sigma0: 0.1
  noise_hold: episode
  noise_hold_steps: null
  noise_floor: 0.0
train:
  total_steps: 120000
eval:
  every_steps: 5000
  episodes: 32
