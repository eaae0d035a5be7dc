env:
  id: Pendulum-v1
algo:
  name: noisy_a3c
  noise: independent
  gamma: 0.95
  gae_lambda: 0.8
  lr: 0.0015
  first_std: 0.3
train:
  total_steps: 307200
eval:
  every_steps: 30720
  episodes: 50
