env:
  id: CartPole-v1
algo:
  name: noisy_a3c
  noise: independent
  lr: 0.002
  reward_scale: 0.1
  rollout_steps: 8
train:
  total_steps: 160000
eval:
  every_steps: 10000
  episodes: 20
