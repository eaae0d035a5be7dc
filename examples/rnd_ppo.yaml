# The treasure is behind one of 2^14 paths. Compare with explorer.name=null.
extends: ppo
plugins: [rnd.py]
env:
  id: noisyrl/DeepSea-v0
  kwargs: {size: 14}
explorer:
  name: rnd
  weight: 0.01
algo:
  rollout_steps: 28
  epochs: 4
  minibatches: 2
train:
  total_steps: 60000
eval:
  every_steps: 5000
  episodes: 1  # DeepSea and the greedy policy are both deterministic
