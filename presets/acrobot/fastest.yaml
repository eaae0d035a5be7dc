# Tuned for wall-clock time to the reward threshold.
env:
  id: Acrobot-v1
algo:
  name: dueling_dqn
  lr: 0.003
  reward_scale: 0.1
  td_loss: huber
  n_step: 20
  updates_per_step: 0.0625
  target_tau: 0.05
  learning_starts: 500
  epsilon_fraction: 0.05
train:
  total_steps: 50000
eval:
  every_steps: 2500
  episodes: 20
