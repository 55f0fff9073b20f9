#!/bin/bash
# Private test hosts. One script under several names, all in the hosts' scratch directory:
#
#   test-hosts-boot COUNT LINKS SHM_SIZE COMMAND...   makes the hosts, and runs COMMAND on h0
#   test-hosts-rsh HOST WORD...                       the remote shell that MPI launchers use
#   test-hosts-link HOST LINK up|down                 plugs or pulls a cable
#
# "boot" is process 1 of fresh namespaces that hold the switches, so its end is the end of
# every host. Each host is a further set of namespaces, kept alive by a process that sleeps.
# No host has a route to anything but the others.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
scratch=${0%/*}

on_host() {
    local host=$1
    shift
    nsenter --net="$scratch/$host/ns/net" --uts="$scratch/$host/ns/uts" --ipc="$scratch/$host/ns/ipc" \
        --mount="$scratch/$host/ns/mnt" env --chdir="$PWD" TMPDIR="$scratch/$host/tmp" "$@"
}

# Runs as the first process of a host.
power_on() {
    local host=$1 shm_size=$2
    hostname "$host"
    mount -t tmpfs -o "mode=1777,size=$shm_size" shm /dev/shm
    mount -t sysfs sysfs /sys # or /sys/class/net would list the real machine's interfaces
    echo ready
    exec sleep infinity
}

add_host() {
    local index=$1 links=$2 shm_size=$3 host=h$1 link keeper
    mkdir -p "$scratch/$host/tmp"
    exec {console}< <(exec unshare --net --uts --ipc --mount "$scratch/test-hosts-power-on" "$host" "$shm_size")
    keeper=$!
    read -r -u "$console" _
    exec {console}<&-
    ln -s "/proc/$keeper/ns" "$scratch/$host/ns"

    for ((link = 0; link < links; link++)); do
        echo "link add $host-$link up master switch$link type veth peer name eth$link netns $keeper"
    done | ip -batch -
    {
        echo "link set lo up"
        for ((link = 0; link < links; link++)); do
            echo "address add 10.213.$link.$((index + 1))/24 dev eth$link"
            [[ ! -d /proc/sys/net/ipv6 ]] || echo "link set eth$link addrgenmode none"
            echo "link set eth$link up"
        done
    } | nsenter --target "$keeper" --net ip -batch -
}

# The kernel notices a new carrier up to a second late, and libfabric and UCX pass over
# an interface until then. Asking about an interface hurries it.
await_carrier() {
    local host=$1 links=$2 link
    for ((link = 0; link < links; link++)); do
        until [[ $(ip link show "$host-$link") == *"state UP"* &&
            $(nsenter --net="$scratch/$host/ns/net" ip link show "eth$link") == *"state UP"* ]]; do
            sleep 0.01
        done
    done
}

boot() {
    local count=$1 links=$2 shm_size=$3 i status=0
    shift 3
    touch "$scratch/switches"
    mount --bind /proc/1/ns/net "$scratch/switches"
    {
        echo "127.0.0.1 localhost"
        for ((i = 0; i < count; i++)); do echo "10.213.0.$((i + 1)) h$i"; done
    } >"$scratch/names"
    mount --bind "$scratch/names" /etc/hosts
    for ((i = 0; i < links; i++)); do echo "link add switch$i up type bridge"; done | ip -batch -
    for ((i = 0; i < count; i++)); do add_host "$i" "$links" "$shm_size"; done
    for ((i = 0; i < count; i++)); do await_carrier "h$i" "$links"; done

    local rsh=$scratch/test-hosts-rsh
    export PATH=$PATH:$scratch
    export OMPI_MCA_plm_rsh_agent=$rsh PRTE_MCA_plm_ssh_agent=$rsh
    export HYDRA_LAUNCHER=rsh HYDRA_LAUNCHER_EXEC=$rsh I_MPI_HYDRA_BOOTSTRAP=rsh I_MPI_HYDRA_BOOTSTRAP_EXEC=$rsh
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    on_host h0 "$@" || status=$?

    cat /proc/net/dev >"$scratch/traffic"
    for ((i = 0; i < count; i++)); do
        on_host "h$i" find /dev/shm "$scratch/h$i/tmp" -mindepth 1 ! -type d -printf "h$i:%p\n" || true
    done >"$scratch/files-left" 2>/dev/null
    return "$status"
}

case ${0##*/} in
test-hosts-boot) boot "$@" ;;
test-hosts-power-on) power_on "$@" ;;
test-hosts-link) nsenter --net="$scratch/switches" ip link set "$1-$2" "$3" ;;
test-hosts-rsh)
    while [[ $1 == -* ]]; do shift; done
    on_host "$1" sh -c "${*:2}"
    ;;
esac
