env:
  id: CartPole-v1
algo:
  name: pqn
  lr: 0.002
  reward_scale: 0.1
  rollout_steps: 16
  epochs: 2
  minibatches: 2
  q_lambda: 0.9
train:
  total_steps: 153600
eval:
  every_steps: 10240
  episodes: 20
