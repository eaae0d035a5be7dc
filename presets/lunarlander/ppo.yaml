# Requires the extra `box2d`.
env:
  id: LunarLander-v3
algo:
  name: ppo
  gamma: 0.999
  gae_lambda: 0.98
  rollout_steps: 256
  epochs: 4
  minibatches: 16
train:
  total_steps: 491520
eval:
  every_steps: 40960
  episodes: 20
