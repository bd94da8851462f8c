# An autoscaling GPU cluster on AWS. Deploy aws.yaml once, as docs/clusters.md shows. Then, from the
# root of this repository:
#
#   ray up clusters/gpu.yaml
#   ray submit clusters/gpu.yaml tune_waterbirds.py --tmux --stop
#
# Ray's validator accepts this file. It has never been run on AWS.
cluster_name: ray-ood  # The head's role may touch only instances of this name.
auth_mode: token
max_workers: 2
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  # Traffic between zones is slower, and is billed.
  availability_zone: us-west-2a
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

# The launch templates of aws.yaml give each node its image, its role and its security group.
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 8}
    node_config:
      LaunchTemplate: {LaunchTemplateName: ray-ood-head, Version: $Latest}
      InstanceType: m6i.2xlarge
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}}
      MetadataOptions: &metadata {HttpTokens: required}
      InstanceInitiatedShutdownBehavior: terminate
  # Four GPUs on a node, so that the workers of a trial do not talk over the network.
  gpu:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 48, GPU: 4}
    # Work that needs no GPU stays off the nodes with this label.
    labels: {ray-ood/node-type: gpu}
    node_config:
      LaunchTemplate: {LaunchTemplateName: ray-ood-worker, Version: $Latest}
      InstanceType: g5.12xlarge
      # A trial whose node is taken back goes on elsewhere. Delete this line for on-demand nodes.
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
      MetadataOptions: *metadata
      InstanceInitiatedShutdownBehavior: terminate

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

# Data and runs live in the bucket, which all nodes share and which outlives them.
setup_commands:
  - test -d ~/ray-ood-env || { sudo apt-get -o DPkg::Lock::Timeout=600 update -qq && sudo apt-get -o DPkg::Lock::Timeout=600 install -y -qq python3-venv tmux && python3 -m venv ~/ray-ood-env; }
  - ~/ray-ood-env/bin/pip install --quiet --constraint ~/ray-ood/clusters/versions.txt ~/ray-ood boto3
  - >-
    grep -q RAY_OOD_RUNS ~/.bashrc || {
    bucket=s3://$(aws ssm get-parameter --name /ray-ood/bucket --query Parameter.Value --output text) &&
    echo "export PATH=~/ray-ood-env/bin:\$PATH RAY_OOD_CACHE=$bucket/cache RAY_OOD_RUNS=$bucket/runs RAY_OOD_CLUSTER_FILE=clusters/gpu.yaml" >> ~/.bashrc; }
head_setup_commands: []
worker_setup_commands: []
# Before anything that can fail, so that a worker never runs up a bill without its head.
initialization_commands:
  - test -z "$RAY_HEAD_IP" || setsid -f bash ~/ray-ood/clusters/watchdog.sh "$RAY_HEAD_IP" 6379 > /dev/null 2>&1

# Ray's defaults for AWS would open the dashboard on every interface.
head_start_ray_commands:
  - bash ~/ray-ood/clusters/stop.sh
  - ulimit -n 65536; RAY_OOD_NODE=~ ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
  - bash ~/ray-ood/clusters/monitoring.sh || echo "Prometheus and Grafana did not start. The cluster works without them."
worker_start_ray_commands:
  - bash ~/ray-ood/clusters/stop.sh
  - ulimit -n 65536; RAY_OOD_NODE=~ ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
