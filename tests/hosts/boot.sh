#!/bin/sh
# Usage: boot.sh NAME EMPTY_FOLDER SOFTWARE...
#
# This is the first process of a host, and network.py starts it in new namespaces. It gives the
# host an empty file system in memory, in which the SOFTWARE paths can be read but not written.
# It then waits for the end of its input. When it exits, the kernel kills the rest of the host.
set -eu
name=$1
root=$2
shift 2

mount -t tmpfs host "$root"
cd "$root"
mkdir dev etc proc sys tmp machine
for path in "$@"; do
    mkdir -p "$root$path"
    mount --bind -o ro "$path" "$root$path"
done
mount --rbind /dev dev
mount -t tmpfs host dev/shm
mount --rbind /sys sys
mount -t proc proc proc
cp /etc/passwd /etc/group /etc/ld.so.cache etc
echo "127.0.0.1 localhost $name" >etc/hosts
hostname "$name"

pivot_root . machine
umount --lazy /machine
echo ready
exec cat
