# The settings of the NoisyNet paper's DQN (Mnih et al., 2015), for 200M frames.
# Requires the extra `atari`, and 7 GB for the replay. For another game: env.id=ALE/Breakout-v5
env:
  id: ALE/Pong-v5
  num_envs: 1
  kwargs:
    repeat_action_probability: 0.0
    episodic_life: true
algo:
  name: dqn
  hidden: [512]
  layer_norm: false
  reward_scale: 1.0
  td_loss: huber
  optimiser: centred_rmsprop
  rmsprop_decay: 0.95
  rmsprop_epsilon: 9.765625e-6  # 0.01 / 32**2, since the original sums a batch's losses and noisyrl averages them
  lr: 0.00025
  final_lr_factor: 1.0
  max_grad_norm: null
  batch_size: 32
  buffer_size: 1000000
  learning_starts: 50000
  draw_ahead: 0.0
  updates_per_step: 0.25
  target_sync_updates: 2500  # 10,000 steps
  target_tau: 1.0
  epsilon_end: 0.1
  epsilon_fraction: 0.02
train:
  total_steps: 50000000
  log_every_steps: 10000
eval:
  every_steps: 250000
  episodes: 30
