plugins: []
env:
  id: CartPole-v1
  kwargs: {}
  wrappers: []
  info_keys: []
  num_envs: 8
  frame_stack: 2
  index_kwarg: null
  max_instances: null
algo:
  name: per_dqn
  gamma: 0.99
  rollout_steps: 1
  epsilon_start: 1.0
  epsilon_end: 0.05
  epsilon_spread: 0.0
  epsilon_fraction: 0.2
  hidden:
  - 4
  convolutions: []
  activation: relu
  layer_norm: true
  normalise_observations: true
  normalise_pixels: false
  reward_scale: null
  optimiser: adam
  lr: 0.002
  final_lr_factor: 0.1
  max_grad_norm: 10.0
  noise: none
  batch_size: 8
  buffer_size: 100
  learning_starts: 80
  updates_per_step: 0.125
  n_step: 1
  priority_alpha: 0.6
  priority_beta: 0.4
  target_sync_updates: 1
  target_tau: 0.1
  dueling: false
  double_q: true
  td_loss: squared
  distribution: none
explorer:
  name: null
train:
  total_steps: 160
  schedule_steps: null
  seed: 0
  device: cpu
  engine: eager
  threads: 1
  precision: float32
  stop_at_return: null
  log_every_steps: 80
  init_from: null
eval:
  every_steps: 80
  episodes: 2
  metric: mean_return
  goal: max
  noise: false
  max_episode_steps: null
checkpoint:
  every_seconds: 60.0
  keep_replay: null
runtime:
  workers: 0
  mode: sync
components:
  network: q
  policy: greedy
  collector: batched
  replay: prioritised
  learner: gradient
  tester: episodic
recorders: []
