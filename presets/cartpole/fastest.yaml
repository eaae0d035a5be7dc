# Tuned for wall-clock time to the reward threshold.
env:
  id: CartPole-v1
algo:
  name: ppo
  hidden: [64]
  lr: 0.003
  reward_scale: 0.1
  rollout_steps: 32
  epochs: 4
  minibatches: 4
  entropy_coef: 0.0
train:
  total_steps: 30720
eval:
  every_steps: 2500
  episodes: 20
