#!/usr/bin/env bash
# Runs a command on the first of two hosts, which are network namespaces joined by `link0`; SECOND_HOST is a process on
# the other. There, `two_hosts.sh --mpirun N PROGRAM...` starts N ranks on each, under Open MPI.
# It ends with status 77 where they cannot be made. They have no name and no route out, and go with this script.
set -euo pipefail
script=$(readlink -f "${BASH_SOURCE[0]}")

case $1 in
  --agent)
    # Stands in for ssh, whose first argument is the host.
    exec nsenter --target "$SECOND_HOST" --net --uts sh -c "${*:3}" ;;
  --mpirun)
    OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 exec "${MPIRUN:-mpirun}" -n $((2 * $2)) \
      --host "10.77.0.1:$2,10.77.0.2:$2" --bind-to none --mca plm_rsh_agent "$script --agent" --mca pml ob1 \
      --mca btl self,vader,tcp --mca btl_tcp_if_include link0 --mca oob_tcp_if_include link0 \
      --mca mpi_yield_when_idle $(($2 > 1)) "${@:3}" ;;
  --inside) shift ;;
  *)
    isolate=(unshare --net --uts --pid --fork --kill-child --mount-proc)
    ((EUID == 0)) || isolate+=(--user --map-root-user)
    PATH=$PATH:/usr/sbin:/sbin
    { command -v nsenter && "${isolate[@]}" ip link add link0 type veth peer name link1; } > /dev/null 2>&1 || exit 77
    exec "${isolate[@]}" "$script" --inside "$@" ;;
esac

# Speaks once it has its namespaces.
exec 3< <(exec unshare --net --uts sh -c 'echo $$; exec sleep 600')
read -r SECOND_HOST <&3
export SECOND_HOST
ip link add link0 type veth peer name link0 netns "$SECOND_HOST"
for host in 1 2; do
  enter=()
  ((host == 1)) || enter=(nsenter --target "$SECOND_HOST" --net --uts)
  "${enter[@]}" sh -ec "hostname host$host; ip address add 10.77.0.$host/24 dev link0; ip link set link0 up; ip link set lo up"
done

"$@"
