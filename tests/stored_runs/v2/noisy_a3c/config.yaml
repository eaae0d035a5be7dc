plugins: []
env:
  id: CartPole-v1
  kwargs: {}
  wrappers: []
  info_keys: []
  num_envs: 2
  frame_stack: 2
  index_kwarg: null
  max_instances: null
algo:
  name: noisy_a3c
  gamma: 0.99
  rollout_steps: 4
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
  max_grad_norm: 1.0
  noise: independent
  sigma0: null
  plain_layers: 0
  shared_body: false
  gae_lambda: 1.0
  value_coef: 0.5
  first_std: null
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
  mode: async
components:
  network: actor_critic
  policy: sampling
  collector: batched
  replay: rollout
  learner: gradient
  tester: episodic
recorders: []
