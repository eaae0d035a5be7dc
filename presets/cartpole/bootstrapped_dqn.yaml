env:
  id: CartPole-v1
algo:
  name: bootstrapped_dqn
  lr: 0.002
  reward_scale: 0.1
  td_loss: huber
  n_step: 3
  updates_per_step: 0.125
  target_tau: 0.05
train:
  total_steps: 48000
eval:
  every_steps: 4000
  episodes: 20
