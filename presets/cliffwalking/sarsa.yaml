# On-policy: learns the value of its exploring policy, so it avoids the cliff edge.
env:
  id: CliffWalking-v1
algo:
  name: sarsa
  gamma: 1.0
  epsilon_end: 0.1
  epsilon_fraction: 0.1
train:
  total_steps: 100000
eval:
  every_steps: 5000
  episodes: 1
  max_episode_steps: 100
