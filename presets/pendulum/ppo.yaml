env:
  id: Pendulum-v1
algo:
  name: ppo
  gamma: 0.95
  rollout_steps: 64
  minibatches: 8
  entropy_coef: 0.0
train:
  total_steps: 102400
eval:
  every_steps: 10240
  episodes: 50
