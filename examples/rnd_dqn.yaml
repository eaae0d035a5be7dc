# The treasure is behind one of 2^12 paths. Compare with explorer.name=null.
extends: dqn
plugins: [rnd.py]
env:
  id: noisyrl/DeepSea-v0
  kwargs: {size: 12}
explorer:
  name: rnd
  weight: 0.01
algo:
  buffer_size: 1000  # a stored reward includes its bonus from collection time, so old steps must be evicted
  n_step: 4
  updates_per_step: 0.0625
  epsilon_fraction: 0.05
  reward_scale: 10
train:
  total_steps: 30000
eval:
  every_steps: 5000
  episodes: 1  # DeepSea and the greedy policy are both deterministic
