#!/bin/sh
# Writes the configuration of wagid@NAME, unless it has one. Every directory is in the file and none in the
# unit, so that `wagid join --config FILE` and the other commands find the same node as the service.
set -eu
export LC_ALL=C
umask 022
name=${1-}
nodes=/etc/wagid/nodes

case "$name" in
"" | *[!a-z0-9-]* | -* | *-)
    echo "wagid: '$name' cannot name a node: use lower-case letters, digits and inner hyphens" >&2
    exit 2
    ;;
esac
[ ! -e "$nodes/$name/config.yaml" ] || exit 0

mkdir -p "$nodes/$name/manifests" "$nodes/$name/hooks" "$nodes/$name/devices"
exec 9<"$nodes"
flock 9 # Nodes that start together must not pick the same port.
port=10350
while grep -qsw "$port" /etc/wagid/config.yaml "$nodes"/*/config.yaml; do
    port=$((port + 1))
done

cat >"$nodes/$name/config.yaml.new" <<END
# Settings of wagid@$name. It takes the same keys as /etc/wagid/config.yaml, and does not read that file.
nodeName: $(uname -n | tr '[:upper:]' '[:lower:]')-$name
port: $port
manifestsDir: $nodes/$name/manifests
hooksDir: $nodes/$name/hooks
devicesDir: $nodes/$name/devices
dataDir: /var/lib/wagid-nodes/$name
kubeletDir: /var/lib/wagid-nodes/$name/kubelet
runDir: /run/wagid-nodes/$name
END
sync "$nodes/$name/config.yaml.new"
mv "$nodes/$name/config.yaml.new" "$nodes/$name/config.yaml"
