"""The entry point of `ray-ood`. It sets up Ctrl-C before it imports anything slow."""

from ray_ood.io import process_state
from ray_ood.io.exiting import exit_at_once_on_signals


def main() -> None:
    exit_at_once_on_signals()
    process_state.own_process()
    with process_state.preserved_over_import():
        from ray_ood import cli

    cli.main()


if __name__ == "__main__":
    main()
