#!/usr/bin/env bash
# A real one-node Kubernetes cluster that needs no Docker and no image registry.
#
#   node.sh run DIR                  run it until standard input closes; DIR/ready appears when it can run pods
#   node.sh in DIR CMD...            run a command on the node
#   node.sh expose DIR PORT          let pods reach this machine's 127.0.0.1:PORT as broker.messaging:PORT
#   node.sh reach DIR PORT ADDRESS   let this machine reach ADDRESS in the cluster as 127.0.0.1:PORT
#
# The node has its own network, mount and PID namespaces. It has no route out, changes none of the
# host's kernel settings, and kills all pods and relays when it exits. DIR/pause.tar must contain the
# sandbox image.
set -euo pipefail

NODE_IP=10.244.0.1
self=$(realpath "$0")
subcommand=${1:?run, in, expose or reach}
state_directory=$(realpath "${2:?the state directory of the cluster}")
shift 2
unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY

wait_for() {
  local deadline=$((SECONDS + 300))
  until "$@" >/dev/null 2>&1; do
    if ((SECONDS > deadline)); then
      echo "timed out waiting for: $* (see $state_directory/log)" >&2
      return 1
    fi
    sleep 0.3
  done
}

write_credentials() {
  local token
  token=$(openssl rand -hex 16)
  echo "$token,admin,admin,system:masters" >tokens.csv
  openssl genrsa -out service-accounts.key 2048 2>/dev/null
  openssl req -x509 -newkey rsa:2048 -nodes -days 30 -keyout api.key -out api.crt -subj /CN=kubernetes \
    -addext basicConstraints=critical,CA:FALSE \
    -addext "subjectAltName=IP:127.0.0.1,IP:$NODE_IP,IP:10.96.0.1,DNS:kubernetes.default.svc" 2>/dev/null
  cat >node.kubeconfig <<YAML
apiVersion: v1
kind: Config
current-context: node
clusters: [{name: node, cluster: {server: "https://127.0.0.1:6443", certificate-authority: "$state_directory/api.crt"}}]
users: [{name: admin, user: {token: "$token"}}]
contexts: [{name: node, context: {cluster: node, user: admin}}]
YAML
}

write_node_config() {
  cat >containerd.toml <<TOML
version = 2
root = "$state_directory/containerd"
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:1"
  disable_apparmor = true
  # Without CAP_SYS_RESOURCE an OOM score cannot be lowered.
  restrict_oom_score_adj = true
  cni = { bin_dir = "/usr/lib/cni", conf_dir = "$state_directory/cni" }
TOML
  mkdir -p cni
  cat >cni/pods.conflist <<JSON
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0", "isGateway": true,
 "hairpinMode": true, "ipam": {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}
JSON
  cat >kubelet.yaml <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
oomScoreAdj: 0
clusterDNS: [$NODE_IP]
clusterDomain: cluster.local
resolvConf: ""
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 1Mi}
# A changed Secret reaches a pod within 1.5 times this interval. The default is a minute.
syncFrequency: 10s
YAML
}

isolate_node() {
  hostname node
  for path in /run /var/lib /var/log; do mount -t tmpfs tmpfs "$path"; done
  local controllers
  controllers=$(cut -d: -f2 /proc/self/cgroup)
  mount -t sysfs sysfs /sys
  if [[ -z $controllers ]]; then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
  else
    mount -t tmpfs tmpfs /sys/fs/cgroup
    for controller in $controllers; do
      mkdir "/sys/fs/cgroup/${controller#name=}"
      mount -t cgroup -o "${controller/#name=/none,name=}" cgroup "/sys/fs/cgroup/${controller#name=}"
    done
  fi
  # The kubelet rewrites these host-wide settings when it starts; it gets private files instead.
  for setting in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
    kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
    [[ -e /proc/sys/$setting ]] || continue
    cat "/proc/sys/$setting" >"/run/${setting//\//.}"
    mount --bind "/run/${setting//\//.}" "/proc/sys/$setting"
  done
  mount --make-rshared /
  ip link set lo up
  # Without a fixed MAC address, the bridge uses that of a pod and becomes unreachable when that pod is deleted.
  ip link add cni0 address 02:00:0a:f4:00:01 type bridge
  ip address add "$NODE_IP/24" dev cni0
  ip link set cni0 up
  ip route add default dev cni0
}

start_daemon() {
  "$@" </dev/null >"log/$1.log" 2>&1 &
}

boot_node() {
  export KUBECONFIG=$state_directory/node.kubeconfig
  start_daemon containerd --config containerd.toml
  start_daemon dnsmasq --no-daemon --conf-file=/dev/null --no-resolv --no-hosts --local=/#/ \
    --host-record="broker.messaging.svc.cluster.local,$NODE_IP"
  start_daemon etcd --data-dir /var/lib/etcd
  start_daemon kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$NODE_IP" \
    --tls-cert-file api.crt --tls-private-key-file api.key --token-auth-file tokens.csv \
    --authorization-mode RBAC --service-cluster-ip-range 10.96.0.0/16 \
    --enable-admission-plugins OwnerReferencesPermissionEnforcement \
    --service-account-issuer https://kubernetes.default.svc --service-account-key-file service-accounts.key \
    --service-account-signing-key-file service-accounts.key --kubelet-preferred-address-types InternalIP
  wait_for ctr --namespace k8s.io images import pause.tar
  wait_for kubectl get --raw /readyz
  start_daemon kube-controller-manager --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0 \
    --service-account-private-key-file service-accounts.key --root-ca-file api.crt --flex-volume-plugin-dir /run/flex \
    --controllers '*,-node-lifecycle-controller,-taint-eviction-controller'
  start_daemon kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0
  start_daemon kube-proxy --kubeconfig "$KUBECONFIG" --cluster-cidr 10.244.0.0/24 \
    --conntrack-max-per-core 0 --oom-score-adj 0
  start_daemon kubelet --kubeconfig "$KUBECONFIG" --config kubelet.yaml --node-ip "$NODE_IP" \
    --volume-plugin-dir /run/flex
  wait_for kubectl wait --for=condition=Ready node/node --timeout=1s
  # The controller that would remove this taint is disabled, so that an overloaded machine evicts no pod.
  wait_for kubectl patch node node --patch '{"spec": {"taints": null}}'
  wait_for kubectl get serviceaccount default
  touch ready
}

stop_node() {
  kill -KILL -1 || true
  sleep 1
  find /sys/fs/cgroup -depth -type d -path "*/k8s.io*" -delete
}

# Runs as PID 1 of the namespaces, so the kernel kills all their processes when it exits.
init() {
  if [[ $$ != 1 ]]; then
    echo "init runs only in the namespaces that 'run' creates" >&2
    exit 2
  fi
  isolate_node
  trap stop_node EXIT
  trap exit TERM INT
  boot_node
  read -r || true
}

# Enters the named namespaces of the node. A process in its PID namespace is killed with the node.
enter_namespaces() {
  nsenter --target "$(pgrep --parent "$(<"$state_directory/launcher.pid")")" --pid "$@"
}

run_on_node() {
  KUBECONFIG=$state_directory/node.kubeconfig enter_namespaces --net --mount --cgroup --uts --wdns="$PWD" -- "$@"
}

# Connects the two networks through a Unix socket. Each of LISTENER and CONNECTOR is --net for the node's
# network, or --pid for this machine's.
start_relay() {
  local listener=$1 address=$2 port=$3 connector=$4 target=$5
  local socket=relay-$address-$port.sock
  cd "$state_directory"
  start_socat() {
    enter_namespaces "$1" setsid --fork socat "$2,fork,backlog=128" "$3" </dev/null >>log/relay.log 2>&1
  }
  start_socat "$connector" "UNIX-LISTEN:$socket" "TCP:$target,nodelay"
  wait_for test -S "$socket"
  start_socat "$listener" "TCP-LISTEN:$port,bind=$address,reuseaddr,nodelay" "UNIX-CONNECT:$socket"
  wait_for enter_namespaces "$listener" socat -u /dev/null "TCP:$address:$port"
}

case $subcommand in
  run)
    cd "$state_directory"
    mkdir -p log
    write_credentials
    write_node_config
    echo $$ >launcher.pid
    # Cgroup v2 delegates no controllers from a cgroup that contains processes, as this one does. On v2,
    # the pods' cgroups are children of the machine's root cgroup instead.
    namespaces=(--net --mount --pid --uts --ipc)
    if grep -qv '^0::' /proc/self/cgroup; then namespaces+=(--cgroup); fi
    # A new session lets the node remove its cgroups after this script's process group has been killed.
    exec unshare "${namespaces[@]}" --fork --kill-child=TERM --mount-proc \
      setsid "$self" init "$state_directory"
    ;;
  init) init ;;
  in) run_on_node "$@" ;;
  expose) start_relay --net "$NODE_IP" "$1" --pid "127.0.0.1:$1" ;;
  reach) start_relay --pid 127.0.0.1 "$1" --net "$2" ;;
  *)
    echo "unknown subcommand: $subcommand" >&2
    exit 2
    ;;
esac
