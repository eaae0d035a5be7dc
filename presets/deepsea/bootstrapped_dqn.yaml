# 10,000 episodes, in each of which a random policy reaches the goal with probability 2^-20.
env:
  id: noisyrl/DeepSea-v0
  kwargs:
    size: 20
algo:
  name: bootstrapped_dqn
  lr: 0.001
  final_lr_factor: 1.0
  reward_scale: 1.0
train:
  total_steps: 200000
eval:
  every_steps: 10000
  episodes: 1
