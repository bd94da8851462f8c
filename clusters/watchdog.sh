#!/usr/bin/env bash
# watchdog.sh HOST PORT: shuts this cloud worker down once its head has been gone for ten minutes.
# Only the head's autoscaler ends workers, so without it they would be billed until someone noticed.
set -u

missed=0
while ((missed < 10)); do
  sleep 60
  if timeout 10 bash -c ': < "/dev/tcp/$0/$1"' "$1" "$2"; then missed=0; else ((++missed)); fi
done
sudo shutdown -h now
