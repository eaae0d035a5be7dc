env:
  id: FrozenLake-v1
algo:
  name: sarsa
  lr: 0.2
  epsilon_end: 0.1
train:
  total_steps: 400000
eval:
  every_steps: 40000
  episodes: 200
