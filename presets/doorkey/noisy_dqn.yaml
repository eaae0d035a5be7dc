# Requires the extra `minigrid`. The agent observes only the 7x7 image.
# Rewards are sparse. Unless they are large, the loss decreases fastest by shrinking sigma to 0.
env:
  id: MiniGrid-DoorKey-5x5-v0
  wrappers:
    - name: minigrid.wrappers:ImgObsWrapper
algo:
  name: noisy_dqn
  lr: 0.002
  gamma: 0.9
  reward_scale: 100.0
  td_loss: squared
  n_step: 3
  batch_size: 64
  buffer_size: 200000
  learning_starts: 20000
  updates_per_step: 0.125
  target_tau: 0.05
  sigma0: 0.5
  noise_hold: step
  noise_hold_steps: null
  noise_floor: 0.0
train:
  total_steps: 200000
eval:
  every_steps: 10000
  episodes: 20
