env:
  id: Pendulum-v1
algo:
  name: crossq
  updates_per_step: 0.5
train:
  total_steps: 20000
eval:
  every_steps: 2000
  episodes: 50
