#!/usr/bin/env bash
# Throwaway etcd + kube-apiserver (conda-forge) on loopback; no kubelet.
#   kube.sh install|found                    also helm and kubectl, in KUBE_PREFIX/bin
#   kube.sh start|stop STATE_DIR
#   kube.sh start-scheduler STATE_DIR        the real kube-scheduler, client QPS raised (KUBE_QPS, 5000)
#   kube.sh stop-scheduler STATE_DIR
#   kube.sh start-controllers STATE_DIR      the real kube-controller-manager, client QPS raised too
# Writes STATE_DIR/{kubeconfig,token,env}. start after stop is a fresh cluster.
# Knobs: KUBE_PREFIX (install folder, reused), KUBE_BASE_PORT (26440, and the next four),
# KUBE_FEATURE_GATES (such as DRAConsumableCapacity=true; give it to every start), KUBE_VOLUME_SYNC (2s),
# and for the scheduler KUBE_SCORE_PERCENT and KUBE_SCORING (such as MostAllocated).
set -euo pipefail
CMD=${1:?install|found|start|stop|start-scheduler|stop-scheduler|start-controllers}
S=$(realpath -m "${2:-.}")
PREFIX=${KUBE_PREFIX:-/var/tmp/kube-1.34} P=${KUBE_BASE_PORT:-26440}
GATES=(${KUBE_FEATURE_GATES:+"--feature-gates=$KUBE_FEATURE_GATES"})
started_at() { awk '$3!="Z"{print $22}' "/proc/$1/stat" 2>/dev/null; }  # guards against pid reuse
alive() { [ -s "$S/$1.pid" ] && read -r pid t <"$S/$1.pid" && [ "$(started_at "$pid")" = "$t" ]; }
spawn() { local n=$1; shift; setsid "$@" </dev/null >"$S/$n.log" 2>&1 & echo "$! $(started_at $!)" >"$S/$n.pid"; disown; }
get() { curl --noproxy '*' -fsS -m 5 --cacert "$S/tls.crt" -H "Authorization: Bearer $(cat "$S/token")" "$1"; }
wait_for() { for _ in $(seq 600); do alive "$1" || break; get "$2" >/dev/null 2>&1 && return; sleep 0.1; done
  echo "$1 did not come up:" >&2; tail -5 "$S/$1.log" >&2; return 1; }
end() { for n in "$@"; do  # the data is disposable, so no graceful shutdown
    if alive $n; then kill -KILL "$pid"; for _ in $(seq 100); do alive $n || break; sleep 0.05; done; fi
    rm -f "$S/$n.pid"; done; }
stop() { end scheduler controllers apiserver etcd; }
found() { for n in kube-apiserver helm kubectl; do [ -x "$PREFIX/bin/$n" ] || return 1; done; }

start() {
  if alive etcd && alive apiserver; then echo "already running: . $S/env"; return; fi
  if [ -n "$(ls -A "$S" 2>/dev/null)" ] && [ ! -e "$S/.kube-state" ]; then
    echo "$S is not empty and was not made by this script" >&2; exit 2; fi
  umask 077; mkdir -p "$S"; touch "$S/.kube-state"; stop; rm -rf "$S/etcd"; trap stop EXIT
  openssl ecparam -name prime256v1 -genkey -noout -out "$S/sa.key"
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 30 -subj /CN=localhost \
    -addext subjectAltName=IP:127.0.0.1,DNS:localhost -keyout "$S/tls.key" -out "$S/tls.crt" 2>/dev/null
  # A CA with no key identifiers, as older clusters have. It signs client.crt, and the certificate for the name old-ca.test.
  local key='-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 30 -config /dev/null' bare='-addext subjectKeyIdentifier=none -addext authorityKeyIdentifier=none'
  issue() { openssl req -x509 $key $bare -keyout "$S/$1.key" -out "$S/$1.crt" "${@:2}" 2>/dev/null; }
  issue ca -subj /CN=ca -addext basicConstraints=critical,CA:TRUE
  issue old-ca -subj /CN=apiserver -addext subjectAltName=DNS:old-ca.test -CA "$S/ca.crt" -CAkey "$S/ca.key"
  issue client -subj /CN=certified -addext extendedKeyUsage=clientAuth -CA "$S/ca.crt" -CAkey "$S/ca.key"
  openssl rand -hex 24 >"$S/token"
  echo "$(cat "$S/token"),admin,admin,system:masters" >"$S/tokens.csv"
  local client=http://127.0.0.1:$((P + 1)) peer=http://127.0.0.1:$((P + 2)) api=https://127.0.0.1:$P
  spawn etcd "$PREFIX/bin/etcd" --data-dir "$S/etcd" --listen-client-urls $client --advertise-client-urls $client \
    --listen-peer-urls $peer --initial-advertise-peer-urls $peer --initial-cluster default=$peer
  wait_for etcd $client/health
  # ServiceAccount admission and the not-ready taint on new nodes need controllers that never run here, so they are off.
  spawn apiserver "$PREFIX/bin/kube-apiserver" --etcd-servers=$client --bind-address=127.0.0.1 --secure-port=$P \
    --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/24 \
    --tls-cert-file="$S/tls.crt" --tls-private-key-file="$S/tls.key" --cert-dir="$S/certs" \
    --tls-sni-cert-key="$S/old-ca.crt,$S/old-ca.key:old-ca.test" --client-ca-file="$S/ca.crt" \
    --token-auth-file="$S/tokens.csv" --authorization-mode=RBAC --service-account-issuer=$api \
    --service-account-key-file="$S/sa.key" --service-account-signing-key-file="$S/sa.key" \
    --disable-admission-plugins=ServiceAccount,TaintNodesByCondition "${GATES[@]}"
  cat >"$S/kubeconfig" <<EOF
{"apiVersion": "v1", "kind": "Config", "current-context": "test",
 "clusters": [{"name": "test", "cluster": {"server": "$api", "certificate-authority": "$S/tls.crt"}}],
 "users": [{"name": "admin", "user": {"token": "$(cat "$S/token")"}}],
 "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin", "namespace": "default"}}]}
EOF
  wait_for apiserver $api/readyz; wait_for apiserver $api/api/v1/namespaces/default
  printf 'export KUBECONFIG=%q KUBE_URL=%s KUBE_CA=%q KUBE_TOKEN_FILE=%q\n' "$S/kubeconfig" $api "$S/tls.crt" "$S/token" >"$S/env"
  trap - EXIT; echo "started: . $S/env"
}

start_scheduler() {
  alive apiserver || { echo "run start first" >&2; exit 1; }
  if alive scheduler; then return; fi
  cat >"$S/scheduler.yaml" <<EOF
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection: {leaderElect: false}
percentageOfNodesToScore: ${KUBE_SCORE_PERCENT:-0}
clientConnection: {kubeconfig: "$S/kubeconfig", qps: ${KUBE_QPS:-5000}, burst: ${KUBE_QPS:-5000}}
EOF
  [ -z "${KUBE_SCORING:-}" ] || cat >>"$S/scheduler.yaml" <<EOF
profiles:
  - pluginConfig:
      - name: NodeResourcesFit
        args:
          scoringStrategy:
            type: $KUBE_SCORING
            resources: [{name: cpu, weight: 1}, {name: memory, weight: 1}, {name: nvidia.com/gpu, weight: 5}]
EOF
  spawn scheduler "$PREFIX/bin/kube-scheduler" --config="$S/scheduler.yaml" --bind-address=127.0.0.1 --secure-port=$((P + 3)) \
    --tls-cert-file="$S/tls.crt" --tls-private-key-file="$S/tls.key" --authentication-skip-lookup \
    --authentication-kubeconfig="$S/kubeconfig" --authorization-kubeconfig="$S/kubeconfig" "${GATES[@]}"
  wait_for scheduler "https://127.0.0.1:$((P + 3))/readyz"
}

start_controllers() {
  alive apiserver || { echo "run start first" >&2; exit 1; }
  if alive controllers; then return; fi
  # No node lifecycle controller: with no kubelet it would taint every node and evict its pods.
  local names=(persistentvolume-binder persistentvolume-protection persistentvolumeclaim-protection ephemeral-volume
    resourceclaim deployment replicaset statefulset job disruption garbage-collector) list
  printf -v list '%s-controller,' "${names[@]}"
  # After a conflict the volume binder waits for its next full pass, which by default is 15 s away.
  spawn controllers "$PREFIX/bin/kube-controller-manager" --kubeconfig="$S/kubeconfig" --leader-elect=false \
    --controllers="${list%,}" --kube-api-qps="${KUBE_QPS:-5000}" --kube-api-burst="${KUBE_QPS:-5000}" \
    --pvclaimbinder-sync-period="${KUBE_VOLUME_SYNC:-2s}" --flex-volume-plugin-dir="$S/flex" --bind-address=127.0.0.1 --secure-port=$((P + 4)) \
    --tls-cert-file="$S/tls.crt" --tls-private-key-file="$S/tls.key" --authentication-skip-lookup \
    --authentication-kubeconfig="$S/kubeconfig" --authorization-kubeconfig="$S/kubeconfig" "${GATES[@]}"
  wait_for controllers "https://127.0.0.1:$((P + 4))/healthz"
}

install() {
  local verb=create
  [ ! -d "$PREFIX/conda-meta" ] || verb=install
  micromamba $verb -q -y -p "$PREFIX" --override-channels -c conda-forge \
    'kubernetes-server=1.34' 'kubernetes-client=1.34' kubernetes-helm etcd
}

case $CMD in
  found) found ;;
  install) found || install ;;
  start) start ;;
  start-scheduler) start_scheduler ;;
  stop-scheduler) end scheduler ;;
  start-controllers) start_controllers ;;
  stop) stop ;;
  *) echo "unknown command: $CMD" >&2; exit 2 ;;
esac
