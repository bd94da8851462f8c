#!/usr/bin/env bash
# Starts Prometheus and Grafana in Docker beside a running Ray head. Both listen on loopback only.
# Grafana's user is `admin`, and its password is in ~/.ray/grafana_password.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
# Ray writes Grafana's configuration, and its own dashboards, as it starts.
metrics=/tmp/ray/session_latest/metrics
for _ in $(seq 60); do [[ -d $metrics/grafana/dashboards ]] && break || sleep 1; done
cp "$here/grafana.json" "$metrics/grafana/dashboards/ray-ood.json"

password=~/.ray/grafana_password
[[ -s $password ]] || (umask 077 && openssl rand -hex 16 >"$password")
# Passed by name, so that no command line shows it.
GF_SECURITY_ADMIN_PASSWORD=$(<"$password")
export GF_SECURITY_ADMIN_PASSWORD

docker rm --force ray-ood-prometheus ray-ood-grafana >/dev/null 2>&1 || true
common=(--detach --network host --user "$(id -u)" --volume /tmp/ray:/tmp/ray:ro)
mkdir -p ~/prometheus
docker run "${common[@]}" --name ray-ood-prometheus \
  --volume "$here/prometheus.yml:/etc/prometheus/prometheus.yml:ro" \
  --volume "$HOME/.ray/auth_token:/etc/ray/auth_token:ro" --volume "$HOME/prometheus:/data" \
  prom/prometheus:v2.53.0 \
  --config.file=/etc/prometheus/prometheus.yml --storage.tsdb.path=/data \
  --web.listen-address=127.0.0.1:9090
docker run "${common[@]}" --name ray-ood-grafana \
  --env GF_SERVER_HTTP_ADDR=127.0.0.1 \
  --env GF_SECURITY_ADMIN_PASSWORD --env GF_AUTH_ANONYMOUS_ENABLED=false \
  --env GF_PATHS_CONFIG="$metrics/grafana/grafana.ini" \
  --env GF_PATHS_PROVISIONING="$metrics/grafana/provisioning" \
  --env GF_ANALYTICS_REPORTING_ENABLED=false --env GF_ANALYTICS_CHECK_FOR_UPDATES=false \
  grafana/grafana:11.1.0
