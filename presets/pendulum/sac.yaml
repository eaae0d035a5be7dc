env:
  id: Pendulum-v1
algo:
  name: sac
  updates_per_step: 0.5
  target_tau: 0.02
train:
  total_steps: 20000
eval:
  every_steps: 2000
  episodes: 50
