# A cluster of your own machines. Each needs Linux, SSH, rsync, tmux, Python 3.11 as python3, and a
# folder that all of them mount at the same path. Fill in the five lines marked "yours". Then, from
# the root of this repository:
#
#   ray up clusters/machines.yaml
#   ray submit clusters/machines.yaml tune_waterbirds.py --tmux
#   ray down clusters/machines.yaml
#
# The nodes talk to each other on many ports, with Ray's token and without encryption. Keep them on
# a private network, and let nothing but SSH in from outside.
cluster_name: ray-ood-machines
auth_mode: token

provider:
  type: local
  head_ip: 192.0.2.10  # yours
  worker_ips: [192.0.2.11]  # yours

auth:
  ssh_user: ubuntu  # yours
  ssh_private_key: ~/.ssh/id_ed25519  # yours

# `ray submit` copies the script alone, so the package is delivered here, and nothing else of yours.
# Ray warns about mounts of single files, but that concerns clusters in Docker alone.
file_mounts:
  ~/ray-ood/ray_ood: ray_ood
  ~/ray-ood/search_spaces: search_spaces
  ~/ray-ood/clusters: clusters
  ~/ray-ood/pyproject.toml: pyproject.toml
  ~/ray-ood/README.md: README.md
  ~/ray-ood/LICENSE: LICENSE
  ~/ray-ood/tune_waterbirds.py: tune_waterbirds.py
rsync_exclude: ["**/__pycache__", "**/.*"]

setup_commands:
  - echo "shared=/mnt/shared/ray-ood" > ~/.ray-ood.sh  # yours; or s3://BUCKET
  - echo 'export PATH=~/ray-ood-env/bin:$PATH RAY_OOD_CACHE=$shared/cache RAY_OOD_RUNS=$shared/runs RAY_OOD_CLUSTER_FILE=clusters/machines.yaml' >> ~/.ray-ood.sh
  # `ray down` runs `ray stop` here, which would end every Ray process of this user. One that you
  # type yourself is left as it is.
  - echo 'ray() { if [[ $1 == stop && $BASH_EXECUTION_STRING ]]; then bash ~/ray-ood/clusters/stop.sh; else command ray "$@"; fi; }' >> ~/.ray-ood.sh
  - grep -qs ray-ood.sh ~/.bashrc || echo 'source ~/.ray-ood.sh' >> ~/.bashrc
  - test -d ~/ray-ood-env || python3 -m venv ~/ray-ood-env
  - ~/ray-ood-env/bin/pip install --quiet --constraint ~/ray-ood/clusters/versions.txt ~/ray-ood

head_start_ray_commands:
  - bash ~/ray-ood/clusters/stop.sh
  # Ray's newer autoscaler never starts the workers of a `local` provider.
  - RAY_OOD_NODE=~ RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - bash ~/ray-ood/clusters/stop.sh
  - RAY_OOD_NODE=~ ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
