# A Deployment behind a load balancer's two kinds of Service, and a pod that keeps calling it.
# The kubelets' probes and the rollouts must work under default-deny.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: default-deny}
spec: {podSelector: {}, policyTypes: [Ingress, Egress]}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: web}
spec:
  podSelector: {matchLabels: {app: web}}
  ingress:
    - from:
        - podSelector: {matchLabels: {app: caller}}
        - ipBlock: {cidr: 198.18.0.0/16}
      ports: [{port: http}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: caller}
spec:
  podSelector: {matchLabels: {app: caller}}
  ingress: [{from: [{ipBlock: {cidr: 198.18.0.0/16}}]}]
  egress: [{to: [{podSelector: {matchLabels: {app: web}}}]}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 2
  strategy: {rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}}
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      # As the first process it ignores SIGTERM, so it serves until then.
      terminationGracePeriodSeconds: 8
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: DoNotSchedule
          labelSelector: {matchLabels: {app: web}}
          matchLabelKeys: [pod-template-hash]
      containers:
        - name: web
          image: localhost/busybox:1
          args: [sh, -c, 'busybox mkdir /www; busybox hostname >/www/index.html; exec busybox httpd -f -p 8080 -h /www']
          ports: [{name: http, containerPort: 8080}]
          readinessProbe: {httpGet: {port: http}, periodSeconds: 1, timeoutSeconds: 10}
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  type: NodePort
  clusterIP: 10.96.1.1
  selector: {app: web}
  ports: [{port: 80, targetPort: http, nodePort: 30001}]
---
apiVersion: v1
kind: Service
metadata: {name: near}
spec:
  clusterIP: 10.96.1.2
  trafficDistribution: PreferSameNode
  selector: {app: web}
  ports: [{port: 80, targetPort: http}]
---
apiVersion: v1
kind: Service
metadata: {name: local}
spec:
  type: LoadBalancer
  clusterIP: 10.96.1.3
  externalTrafficPolicy: Local
  healthCheckNodePort: 32000
  selector: {app: web}
  ports: [{port: 80, targetPort: http, nodePort: 30003}]
---
apiVersion: v1
kind: Pod
metadata: {name: caller, labels: {app: caller}}
spec:
  nodeName: node0
  terminationGracePeriodSeconds: 0
  containers:
    - name: caller
      image: localhost/busybox:1
      ports: [{containerPort: 80, hostPort: 8080}]
      readinessProbe: {httpGet: {port: 80}, periodSeconds: 1, timeoutSeconds: 10}
      args:
        - sh
        - -c
        - |
          busybox mkdir /www; echo caller >/www/index.html; busybox httpd -p 80 -h /www
          until busybox test -e /start; do busybox sleep 0.1; done
          for call in $(busybox seq 10000); do
            busybox wget -q -O - http://10.96.1.1 || echo "call $call failed"
            busybox sleep 0.1
          done
