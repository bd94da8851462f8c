"""Search robust-training methods on Waterbirds.

python tune_waterbirds.py --source DIR
ray submit clusters/gpu.yaml tune_waterbirds.py
"""

import argparse
import sys

import ray_ood


def main() -> None:
    parser = argparse.ArgumentParser(description="Search robust-training methods on Waterbirds.")
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="settings to override, such as search.trials=8",
    )
    parser.add_argument("--source", help="the Waterbirds archive or folder; default: download it")
    parser.add_argument(
        "--experiment",
        help="the experiment to run; default: waterbirds with a GPU, else waterbirds_frozen",
    )
    parser.add_argument(
        "--method", action="append", help="a method to run; may be repeated; default: all"
    )
    parser.add_argument(
        "--out", help="the run's folder, new or to resume; default: runs/EXPERIMENT"
    )
    parser.add_argument(
        "--restart", action="append", help="delete this study's trials and start it again"
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="check, download and estimate the time, without searching",
    )
    parser.add_argument("--verbose", action="store_true", help="print every table of results")
    arguments = parser.parse_intermixed_args()

    overrides = [f"source={arguments.source}"] if arguments.source else []
    if arguments.experiment:
        experiment, reason = arguments.experiment, "as asked"
    elif sys.platform != "darwin" and (gpus := ray_ood.count_gpus()):  # Too long for a Mac's GPU.
        overrides += ["resources.workers=1"] if gpus == 1 else []
        experiment, reason = "waterbirds", "fine-tuning a ResNet-50, since there are GPUs"
    else:
        experiment, reason = (
            "waterbirds_frozen",
            "heads on a frozen backbone, since there is no NVIDIA GPU",
        )
    print(f"Running {experiment}: {reason}.", flush=True)
    overrides += arguments.overrides
    ray_ood.tune(
        experiment,
        out=arguments.out,
        methods=arguments.method,
        overrides=overrides,
        restart=arguments.restart,
        dry_run=arguments.dry_run,
        verbose=arguments.verbose,
    )


if __name__ == "__main__":
    with ray_ood.as_command():
        main()
