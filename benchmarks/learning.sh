#!/usr/bin/env bash
# Trains the shipped configs that docs/results.md reports, and evaluates each on new episodes.
# benchmarks/learning.sh OUTPUT_FOLDER [maze] [cartpole] [pong]
set -euo pipefail
output=$1
shift

run() { # name, evaluation episodes, train's flags
  local folder=$output/$1 episodes=$2 started=$SECONDS
  shift 2
  dopamine-lm train --base_dir "$folder" "$@"
  echo "$folder $((SECONDS - started))s $(dopamine-lm evaluate --base_dir "$folder" --episodes "$episodes" | cut -d, -f1)}"
}

for task in "$@"; do
  case $task in
    maze) for seed in 0 1 2; do run "maze_$seed" 25 --gin_files text/maze.gin --seed $seed; done ;;
    cartpole) for agent in dqn rainbow; do
      for seed in 0 1 2; do run "cartpole_${agent}_$seed" 100 --gin_files classic/$agent.gin --seed $seed; done
    done ;;
    pong) for agent in dqn rainbow; do
      short=(--gin_files "atari/$agent.gin" --gin_bindings 'DQNAgent.min_replay_history = 2000'
        --gin_bindings 'Runner.num_iterations = 4' --gin_bindings 'Runner.training_steps = 2500')
      # SIGTERM stops the first attempt partway, and the second continues it.
      timeout 100 dopamine-lm train --base_dir "$output/pong_$agent" "${short[@]}" || [ $? = 124 ]
      run "pong_$agent" 8 "${short[@]}"
    done ;;
    *) echo "There is no task $task." >&2 && exit 1 ;;
  esac
done
