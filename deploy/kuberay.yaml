# A fleet for KubeRay 1.6 or newer. It has not been run on a cluster: see "Kubernetes" in docs/fleet.md.
#
# First make the secret `fumehood-store`, with FUMEHOOD_FLEET_STORE and the bucket's AWS_* variables.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: fumehood
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  authOptions:
    mode: token
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      node-ip-address: $POD_IP
      disable-usage-stats: "true"
    template:
      spec:
        containers:
          - name: head
            image: &image registry.example/fumehood:0.1.0
            env: &env
              - name: POD_IP
                valueFrom: { fieldRef: { fieldPath: status.podIP } }
            resources:
              limits: { cpu: "4", memory: 8Gi }
  workerGroupSpecs:
    - groupName: sandboxes
      replicas: 2
      minReplicas: 0
      maxReplicas: 100
      rayStartParams:
        node-ip-address: $POD_IP
        memory: "60129542144" # 56 GiB to reserve; the rest is for Ray, the gateways and the warm sandboxes
        resources: '"{\"fumehood-process\": 250, \"fumehood-browser\": 250}"'
      template:
        spec:
          automountServiceAccountToken: false
          containers:
            - name: worker
              image: *image
              env: *env
              envFrom: &store
                - secretRef: { name: fumehood-store }
              securityContext:
                privileged: true # a sandbox needs namespaces, mounts and cgroups; give these pods their own machines
              resources:
                limits: { cpu: "16", memory: 64Gi }
              volumeMounts:
                - { name: state, mountPath: /var/lib/fumehood } # an overlay cannot lie on the image's own
          volumes:
            - { name: state, emptyDir: {} }
    # Where your own program, or `fumehood serve --fleet`, runs. It hosts no sandbox.
    - groupName: owners
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      rayStartParams:
        num-cpus: "0"
        node-ip-address: $POD_IP
      template:
        spec:
          automountServiceAccountToken: false
          containers:
            - name: owner
              image: *image
              env: *env
              envFrom: *store
              resources:
                limits: { cpu: "2", memory: 4Gi }
