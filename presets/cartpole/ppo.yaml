env:
  id: CartPole-v1
algo:
  name: ppo
  reward_scale: 0.1
  rollout_steps: 32
train:
  total_steps: 51200
eval:
  every_steps: 5120
  episodes: 20
