# Tuned for wall-clock time to the reward threshold.
env:
  id: MountainCar-v0
algo:
  name: noisy_dueling_dqn
  lr: 0.002
  reward_scale: 0.1
  td_loss: huber
  n_step: 14
  updates_per_step: 0.125
  target_tau: 0.05
  sigma0: 0.1
  noise_hold_steps: null
  noise_floor: 0.0
train:
  total_steps: 80000
eval:
  every_steps: 2500
  episodes: 20
