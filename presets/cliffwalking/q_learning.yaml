# Off-policy: learns the shortest path, along the cliff edge, although exploratory actions often fall off.
env:
  id: CliffWalking-v1
algo:
  name: q_learning
  gamma: 1.0
  epsilon_end: 0.1
  epsilon_fraction: 0.1
train:
  total_steps: 100000
eval:
  every_steps: 5000
  episodes: 1
  max_episode_steps: 100
