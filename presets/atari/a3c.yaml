# The settings of the NoisyNet paper's A3C (Mnih et al., 2016), for 320M frames.
# Requires the extra `atari`. For another game: env.id=ALE/Breakout-v5
env:
  id: ALE/Pong-v5
  num_envs: 1
  kwargs:
    repeat_action_probability: 0.0
    episodic_life: true
algo:
  name: a3c
  convolutions: [[16, 8, 4], [32, 4, 2]]
  hidden: [256]
  shared_body: true
  layer_norm: false
  reward_scale: 1.0
  rollout_steps: 5
  entropy_coef: 0.01
  optimiser: rmsprop
  rmsprop_decay: 0.99
  rmsprop_epsilon: 0.004  # 0.1 / 5**2, since the original sums a rollout's losses and noisyrl averages them
  max_grad_norm: 8.0  # 40 / 5
  lr: 0.0007
  final_lr_factor: 0.0
train:
  total_steps: 80000000
  log_every_steps: 10000
runtime:
  workers: 16
eval:
  every_steps: 250000
  episodes: 30
