#!/bin/sh
# Draws the docs' Pong curves from baselines/, and films a run of atari/laptop.gin. It needs the extra `video`.
#
#   sh benchmarks/pong_figures.sh RUNS_FOLDER/pong/atari_laptop_3
set -eu
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

for axis in minutes frames; do
  dopamine-lm plot baselines/pong --x_axis $axis --nocaption --size 4.4x3.6 --output "$scratch/pong_$axis.png" \
    --method 'atari_laptop (baseline) -> atari/laptop.gin, 3 seeds' \
    --method 'dqn (baseline) -> atari/dqn.gin' \
    --method 'sb3_as_laptop (baseline) -> Stable-Baselines3, our settings' \
    --method "sb3_zoo (baseline) -> Stable-Baselines3, its Zoo's recipe"
  cp "$scratch/pong_$axis.png" docs/reference/
done

dopamine-lm evaluate --base_dir "$1" --episodes 1 --video "$scratch/pong.mp4"
ffmpeg=$(python -c 'import imageio_ffmpeg; print(imageio_ffmpeg.get_ffmpeg_exe())')
"$ffmpeg" -loglevel error -y -ss 10 -t 7 -i "$scratch/pong.mp4" \
  -vf 'fps=15,scale=-1:360,split[a][b];[a]palettegen=max_colors=24[p];[b][p]paletteuse=dither=none' docs/reference/pong.gif
