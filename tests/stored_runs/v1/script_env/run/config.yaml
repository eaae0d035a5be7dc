plugins: []
env:
  id: <Shop>
  kwargs: {}
  wrappers: []
  info_keys: []
  num_envs: 2
  frame_stack: null
  index_kwarg: null
  max_instances: null
algo:
  name: q_learning
  gamma: 0.99
  rollout_steps: 4
  epsilon_start: 1.0
  epsilon_end: 0.05
  epsilon_spread: 0.0
  epsilon_fraction: 0.5
  lr: 0.5
  final_lr_factor: 0.02
  first_value: 0.0
explorer:
  name: null
train:
  total_steps: 160
  schedule_steps: null
  seed: 0
  device: cpu
  engine: auto
  threads: 1
  precision: float32
  stop_at_return: null
  log_every_steps: 1000
  init_from: null
eval:
  every_steps: 80
  episodes: 4
  metric: mean_return
  goal: max
  noise: false
  max_episode_steps: null
checkpoint:
  every_seconds: 60.0
  keep_replay: false
runtime:
  workers: 0
  mode: sync
components:
  network: table
  policy: greedy_random_ties
  collector: batched
  replay: rollout
  learner: q_learning
  tester: episodic
recorders: []
