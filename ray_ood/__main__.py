from ray_ood.cli import main

main()
