# Requires the extra `minatar`. For another game: env.id=MinAtar/Freeway-v1
extends: minatar/noisy_dueling_dqn
algo:
  name: dqn
  noise: none
  epsilon_end: 0.01
  epsilon_fraction: 0.1
