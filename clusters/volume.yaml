# The volume of rayjob.yaml, which holds the cache and the runs. Deleting this claim deletes them.
#
#   kubectl apply -f clusters/volume.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ray-ood
spec:
  # A class that many nodes can write at once, such as one of EFS, Filestore, Azure Files, NFS or
  # CephFS. A cluster's default class is usually a disk for one node. See `kubectl get storageclass`.
  storageClassName: YOUR_SHARED_STORAGE_CLASS
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 200Gi}}
