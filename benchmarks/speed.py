"""Times dopamine_lm and its peers in turn on the same work, and prints the median ratios.

python benchmarks/speed.py [--only pong_valid maze] [--rounds 3] [--against COMMIT]

The peers are installed from PyPI into environments of their own. With --against, the only peer is this project at that
commit, in this environment. Run nothing else meanwhile.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
WORKERS = Path(__file__).parent / "workers"
PEER_PACKAGES = {
    "sb3": ["torch==2.13.0", "stable-baselines3==2.9.2", "ale-py", "opencv-python-headless", "transformers", "minatar"],
    "rejax_agents": ["rejax==0.1.3"],
    "dopamine_agents": ["dopamine-rl==4.1.2", "setuptools<76"],
}
DOPAMINE = [("dopamine_agents", "tf"), ("dopamine_agents", "jax")]
# For each work: our workers, and the peers, of which the fastest counts. Dopamine steps one environment only.
CONTESTS = {
    "cartpole_32": ([("ours",)], [("sb3",)]),
    "cartpole_1": ([("ours",)], [("sb3",)]),
    "pong_valid": ([("ours",)], [("sb3",)]),
    "pong_dqn": ([("ours", "1"), ("ours", "8")], DOPAMINE),
    "pong_rainbow": ([("ours", "1"), ("ours", "8")], DOPAMINE),
    "maze": ([("ours",)], [("sb3",)]),
    "novel_text": ([("ours",)], [("sb3",)]),
    "minatar": ([("ours",)], [("sb3",)]),
    "cartpole_32/rejax": ([("ours",)], [("rejax_agents",)]),
    "minatar_pqn": ([("ours",)], [("rejax_agents",)]),
    "pong_valid/bfloat16": ([("ours", "8", "mixed_bfloat16")], [("ours", "8")]),
    "waiting": ([("ours", "8")], [("ours", "1")]),  # workers, on an environment that waits 5 ms a step
    "launch": ([("ours",)], [("sb3",)]),  # the seconds to the first step, where a ratio below 1 is better
    "generation": ([("ours",)], [("sb3",)]),  # a step is a token, and the peer is transformers on PyTorch
}
SINCE_RELEASE = ("cartpole_32", "cartpole_1", "pong_valid", "pong_dqn", "pong_rainbow", "maze", "generation")
SOLVE_SEEDS = range(5)
CPU_ONLY = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}


def interpreter(worker: str, peers_dir: Path) -> str:
    if worker == "ours":
        return sys.executable
    python = peers_dir / worker / "bin/python"
    installed = peers_dir / worker / "installed"
    if not installed.exists():
        venv.create((peers_dir / worker).resolve(), symlinks=True, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEER_PACKAGES[worker]], check=True)
        if worker == "rejax_agents":  # rejax needs this gymnax, whose own bounds on JAX are too tight
            subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-deps", "gymnax==0.0.9"], check=True)
        installed.touch()
    return str(python)


def run(peers_dir: Path, work: str, worker: str, *arguments: str) -> float:
    command = [interpreter(worker, peers_dir), str(WORKERS / f"{worker}.py"), work.partition("/")[0], *arguments]
    launched = time.time()
    result = subprocess.run(command, capture_output=True, text=True, env=CPU_ONLY)
    if result.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr}")
    figure = float(result.stdout.split()[-1]) - (launched if work in ("solve", "launch") else 0)
    print(f"  {work} {' '.join((worker, *arguments))}: {figure:.1f}", flush=True)
    return figure


def compare_speed(peers_dir: Path, work: str, rounds: int) -> None:
    ours, peers = CONTESTS[work]
    results = [{worker: run(peers_dir, work, *worker) for worker in (*ours, *peers)} for _ in range(rounds)]
    best_peer = [max(result[peer] for peer in peers) for result in results]
    for worker in ours:
        rates = [result[worker] for result in results]
        ratios = [rate / peer for rate, peer in zip(rates, best_peer, strict=True)]
        print(
            f"{work} {' '.join(worker)}: {statistics.median(ratios):.2f}x "
            f"({', '.join(f'{ratio:.2f}' for ratio in ratios)}); "
            f"{statistics.median(rates):.5g} against {statistics.median(best_peer):.5g}",
            flush=True,
        )


def run_in_turns(sources: list[Path], *arguments: str) -> list[float]:
    """Returns our speed from each source. After their untimed warm-up, the processes take turns by iteration."""
    command = [sys.executable, str(WORKERS / "ours.py"), *arguments]
    pipe = subprocess.PIPE
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile("w+"))
        processes = []
        for source in sources:
            variables = CPU_ONLY | {"PYTHONPATH": str(source), "TAKE_TURNS": "1"}
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True, env=variables)
            processes.append(stack.enter_context(process))
        lines = [process.stdout.readline() for process in processes]
        while set(lines) == {"waiting\n"}:
            for index, process in enumerate(processes):
                print(file=process.stdin, flush=True)
                lines[index] = process.stdout.readline()
        if not all(lines):
            log.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{log.read()}")
    return list(map(float, lines))


def compare_with_commit(commit: str, works: list[str], rounds: int) -> None:
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.run(["git", "archive", commit], cwd=CHECKOUT, capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        for work in works:
            for worker in CONTESTS[work][0]:
                pairs = [run_in_turns([CHECKOUT, Path(earlier)], work, *worker[1:]) for _ in range(rounds)]
                ratios = [now / then for now, then in pairs]
                listed = ", ".join(f"{ratio:.2f}" for ratio in ratios)
                print(f"{work} {' '.join(worker)}: {statistics.median(ratios):.2f}x {commit} ({listed})", flush=True)


def compare_time_to_solve(peers_dir: Path) -> None:
    seconds = [[run(peers_dir, "solve", worker, str(seed)) for worker in ("ours", "sb3")] for seed in SOLVE_SEEDS]
    ours, peer = map(statistics.median, zip(*seconds, strict=True))
    print(f"solve: {peer / ours:.2f}x; {ours:.1f} against {peer:.1f} s from launch")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=[*CONTESTS, "solve"], default=[*CONTESTS, "solve"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers_dir", type=Path, default=WORKERS.parent / ".peers")
    parser.add_argument("--against", metavar="COMMIT")
    options = parser.parse_args()
    if options.against:
        sys.exit(
            compare_with_commit(
                options.against, [name for name in options.only if name in SINCE_RELEASE], options.rounds
            )
        )
    for name in options.only:
        if name == "solve":
            compare_time_to_solve(options.peers_dir)
        else:
            compare_speed(options.peers_dir, name, options.rounds)
